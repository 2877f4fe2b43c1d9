//! One loaded kernel file. It fills the contract's structs with tensors' addresses, and launches.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use tch::{Device, Tensor};

use super::{
    Source,
    geometry::{Launch, variables},
};
use crate::{
    Error, Result,
    cell::{
        Call, Dtype, PerInput, Settings, Shape, misfit,
        stepwise::{Step, StepBackward, StepForward},
    },
    gpu::{
        Function, LaunchConfig, Module, Target,
        virtual_gpu::control::{Extent, ExtentContents},
    },
    torch::View,
};

#[allow(dead_code, clippy::undocumented_unsafe_blocks, reason = "bindgen writes it")]
pub(super) mod contract {
    include!(concat!(env!("OUT_DIR"), "/contract.rs"));
}
use contract::{LltmBackward, LltmForward, LltmGradient};

/// Kernels count the columns of a row in 32 bits.
const MOST_SIZE: usize = 1 << 28;
/// The emulator's time for one multiply-add, with a wide margin for checks and for wasteful kernels.
const EMULATED_SECONDS_PER_PRODUCT: f64 = 3e-6;
/// However short its sum, a gate may be given a whole warp.
const EMULATED_SECONDS_PER_GATE: f64 = 1e-4;

pub(super) struct Kernel {
    launch: Launch,
    single: Function,
    double: Function,
}

pub struct Launcher {
    pub(super) target: Target,
    /// The file's `LLTM_EMULATOR` branch runs in place of the one that a GPU gets.
    pub is_substitute: bool,
    /// Its kernels do no matrix products, and so never read `input`.
    is_pointwise: bool,
    parameters: Vec<i64>,
    pub(super) forward: Vec<Kernel>,
    pub(super) backward: Vec<Kernel>,
}

impl Launcher {
    pub fn load(target: Target, source: &Source) -> Result<Self> {
        let image = source.image(target)?;
        let in_file = |cause| match cause {
            Error::Invalid(cause) => Error::Invalid(format!("{}: {cause}", source.name())),
            other => other,
        };
        // SAFETY: the image is a compiler's whole output, with a zero added to PTX.
        let module = unsafe { Module::load(target, &image.bytes) }.map_err(in_file)?;
        let kernel = |launch: &Launch| {
            let function = |dtype| module.function(&launch.entry(dtype)).map_err(in_file);
            Ok(Kernel { launch: launch.clone(), single: function(Dtype::F32)?, double: function(Dtype::F64)? })
        };
        let declared = &source.declarations;
        let forward = declared.forward.iter().map(kernel).collect::<Result<_>>()?;
        let backward = declared.backward.iter().map(kernel).collect::<Result<_>>()?;
        Ok(Self {
            target,
            is_substitute: image.is_substitute,
            is_pointwise: false,
            parameters: declared.defaults(),
            forward,
            backward,
        })
    }

    /// The kernels of the library plan.
    pub fn load_pointwise(target: Target, settings: &Settings) -> Result<Self> {
        Ok(Self { is_pointwise: true, ..Self::load(target, &Source::pointwise().with(settings)?)? })
    }

    fn require_input(&self, input: Option<&Tensor>, shape: Shape) -> Result<()> {
        if input.is_some() || shape.features == 0 || self.is_pointwise { Ok(()) } else { Err(misfit("input")) }
    }

    /// None for an empty grid.
    pub(super) fn config(
        &self,
        kernel: &Kernel,
        shape: Shape,
        dtype: Dtype,
        wanted: PerInput<bool>,
    ) -> Result<Option<LaunchConfig>> {
        let config = kernel.launch.config(&variables(shape, dtype, wanted, &self.parameters))?;
        Ok((!<[u32; 3]>::from(config.grid_dim).contains(&0)).then_some(config))
    }

    /// # Safety
    /// `arguments` is the struct that `kernels` were declared with, for the shape and dtype of `tensors`. Its addresses
    /// come from `tensors`, whose tensors outlive this call.
    unsafe fn run(
        &self,
        kernels: &[Kernel],
        tensors: Addresses,
        wanted: PerInput<bool>,
        arguments: &impl Copy,
    ) -> Result<()> {
        let Addresses { shape, dtype, .. } = tensors;
        if shape.batch.max(shape.depth()) > MOST_SIZE {
            return Err(Error::Invalid(format!("{shape} is too large: B and S+F may be at most {MOST_SIZE} for CUDA")));
        }
        let gates = 3.0 * shape.batch as f64 * shape.state as f64;
        let allowance = gates * (EMULATED_SECONDS_PER_GATE + shape.depth() as f64 * EMULATED_SECONDS_PER_PRODUCT);
        // SAFETY: the extents are those of the step's tensors, which outlive this call.
        unsafe { self.target.declare(|| tensors.extents(), allowance) }?;
        for kernel in kernels {
            if let Some(config) = self.config(kernel, shape, dtype, wanted)? {
                // SAFETY: the caller vouches for the arguments, and libtorch reuses their tensors' memory only for
                // later work on this same stream.
                unsafe { kernel.function(dtype).launch(config, arguments) }?;
            }
        }
        Ok(())
    }
}

impl Kernel {
    pub(super) fn function(&self, dtype: Dtype) -> &Function {
        match dtype {
            Dtype::F32 => &self.single,
            Dtype::F64 => &self.double,
        }
    }
}

/// Gives the addresses of a step's tensors, once it has checked that each is what the kernels take it for. It also
/// collects their extents, which the emulator needs.
struct Addresses {
    shape: Shape,
    dtype: Dtype,
    device: Device,
    tensors: Vec<(&'static str, View, ExtentContents)>,
}

impl Addresses {
    fn new(target: Target, call: &Call, shape: Shape) -> Self {
        Self { shape, dtype: call.problem.dtype, device: target.device(), tensors: Vec::with_capacity(13) }
    }

    fn extents(&self) -> Vec<Extent> {
        let extent = |&(name, view, contents): &(&str, View, _)| Extent {
            name: format!("`{name}`"),
            start: view.data::<c_void>() as u64,
            bytes: view.extent() as u64,
            contents,
        };
        self.tensors.iter().map(extent).collect()
    }

    /// Of a contiguous tensor of `elements`, or null for none.
    fn dense(
        &mut self,
        name: &'static str,
        tensor: Option<&Tensor>,
        elements: usize,
        contents: ExtentContents,
    ) -> Result<*mut u8> {
        let Some(tensor) = tensor else { return Ok(ptr::null_mut()) };
        let view = View::of(tensor)?;
        if !view.holds(elements, self.dtype.bytes(), self.device) {
            return Err(misfit(name));
        }
        self.tensors.push((name, view, contents));
        Ok(view.data())
    }

    fn input<'a>(
        &mut self,
        name: &'static str,
        tensor: impl Into<Option<&'a Tensor>>,
        elements: usize,
    ) -> Result<*const u8> {
        self.dense(name, tensor.into(), elements, ExtentContents::ReadOnly).map(<*mut u8>::cast_const)
    }

    fn output<'a>(
        &mut self,
        name: &'static str,
        tensor: impl Into<Option<&'a Tensor>>,
        elements: usize,
    ) -> Result<*mut u8> {
        self.dense(name, tensor.into(), elements, ExtentContents::Uninitialised)
    }

    /// `[B, S]`, with any strides.
    fn gradient(&mut self, name: &'static str, tensor: Option<&Tensor>) -> Result<LltmGradient<u8>> {
        let Some(tensor) = tensor else { return Ok(LltmGradient::default()) };
        let view = View::of(tensor)?;
        let fits = view.sizes() == [self.shape.batch, self.shape.state]
            && view.has_elements_of(self.dtype.bytes(), self.device);
        let (true, &[row_stride, column_stride]) = (fits, view.strides()) else { return Err(misfit(name)) };
        self.tensors.push((name, view, ExtentContents::ReadOnly));
        Ok(LltmGradient { data: view.data(), row_stride, column_stride, ..LltmGradient::default() })
    }
}

impl Step for Launcher {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        self.require_input(step.input, step.shape)?;
        let Shape { batch, features, state, .. } = step.shape;
        let (bias_rows, bias_stride) = if step.input.is_some() { (1, 0) } else { (batch, 3 * state) };
        let mut tensors = Addresses::new(self.target, call, step.shape);
        let arguments = LltmForward {
            input: tensors.input("input", step.input, batch * features)?,
            weights: tensors.input("weights", step.weights, 3 * state * step.shape.depth())?,
            bias: tensors.input("bias", step.bias, bias_rows * 3 * state)?,
            old_h: tensors.input("old_h", step.old_h, batch * state)?,
            old_cell: tensors.input("old_cell", step.old_cell, batch * state)?,
            new_h: tensors.output("new_h", step.new_h, batch * state)?,
            new_cell: tensors.output("new_cell", step.new_cell, batch * state)?,
            saved: tensors.output("saved", step.saved, batch * 4 * state)?,
            bias_stride: bias_stride as i64,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            ..LltmForward::default()
        };
        // SAFETY: forward kernels take this struct, and its addresses come from `tensors`.
        unsafe { self.run(&self.forward, tensors, PerInput::all(false), &arguments) }
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        self.require_input(step.input, step.shape)?;
        let Shape { batch, features, state, .. } = step.shape;
        let weight_count = 3 * state * step.shape.depth();
        let gradients = PerInput { input: step.gradients.input.filter(|_| features > 0), ..step.gradients };
        let mut tensors = Addresses::new(self.target, call, step.shape);
        let arguments = LltmBackward {
            input: tensors.input("input", step.input, batch * features)?,
            weights: tensors.input("weights", step.weights, weight_count)?,
            old_h: tensors.input("old_h", step.old_h, batch * state)?,
            saved: tensors.input("saved", step.saved, batch * 4 * state)?,
            grad_h: tensors.gradient("grad_h", step.grad_h)?,
            grad_h_later: tensors.gradient("grad_h_later", step.grad_h_later)?,
            grad_cell: tensors.gradient("grad_cell", step.grad_cell)?,
            d_gates: tensors.output("d_gates", step.d_gates, batch * 3 * state)?,
            d_input: tensors.output("d_input", gradients.input, batch * features)?,
            d_weights: tensors.output("d_weights", gradients.weights, weight_count)?,
            d_bias: tensors.output("d_bias", gradients.bias, 3 * state)?,
            d_old_h: tensors.output("d_old_h", gradients.old_h, batch * state)?,
            d_old_cell: tensors.output("d_old_cell", gradients.old_cell, batch * state)?,
            batch: batch as i32,
            features: features as i32,
            state: state as i32,
            ..LltmBackward::default()
        };
        // SAFETY: backward kernels take this struct, and its addresses come from `tensors`.
        unsafe { self.run(&self.backward, tensors, gradients.map(|gradient| gradient.is_some()), &arguments) }
    }
}
