//! One loaded kernel file. It fills the contract's structs with tensors' addresses, and launches.
#![allow(unsafe_code)]

use std::{ffi::c_void, ptr};

use tch::Tensor;

use super::{
    Source,
    geometry::{Launch, variables},
};
use crate::{
    Error, Result,
    cell::{
        Call, Dtype, Shape,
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
        let module = Module::load(target, &image.bytes).map_err(in_file)?;
        let kernel = |launch: &Launch| {
            let function = |dtype| module.function(&launch.entry(dtype)).map_err(in_file);
            Ok(Kernel { launch: launch.clone(), single: function(Dtype::F32)?, double: function(Dtype::F64)? })
        };
        let declared = &source.declarations;
        let forward = declared.forward.iter().map(kernel).collect::<Result<_>>()?;
        let backward = declared.backward.iter().map(kernel).collect::<Result<_>>()?;
        Ok(Self { target, is_substitute: image.is_substitute, parameters: declared.defaults(), forward, backward })
    }

    /// None for an empty grid.
    pub(super) fn config(
        &self,
        kernel: &Kernel,
        shape: Shape,
        dtype: Dtype,
        wanted: [bool; 5],
    ) -> Result<Option<LaunchConfig>> {
        let config = kernel.launch.config(&variables(shape, dtype, wanted, &self.parameters))?;
        Ok((!<[u32; 3]>::from(config.grid_dim).contains(&0)).then_some(config))
    }

    fn run(&self, kernels: &[Kernel], tensors: Addresses, wanted: [bool; 5], arguments: &impl Copy) -> Result<()> {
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
                // SAFETY: the arguments are the struct that the kernel was declared with. Its tensors are alive, and
                // libtorch reuses their memory only for later work on this same stream.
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

/// Collects what a launch may touch, which the emulator needs to know.
struct Addresses {
    shape: Shape,
    dtype: Dtype,
    tensors: Vec<(&'static str, View, ExtentContents)>,
}

impl Addresses {
    fn new(call: &Call, shape: Shape) -> Self {
        Self { shape, dtype: call.problem.dtype, tensors: Vec::with_capacity(13) }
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

    fn view(&mut self, name: &'static str, tensor: &Tensor, contents: ExtentContents) -> Result<View> {
        View::of(tensor).inspect(|&view| self.tensors.push((name, view, contents)))
    }

    fn input<'a>(&mut self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Result<*const u8> {
        let Some(tensor) = tensor.into() else { return Ok(ptr::null()) };
        Ok(self.view(name, tensor, ExtentContents::ReadOnly)?.data::<u8>().cast_const())
    }

    fn output<'a>(&mut self, name: &'static str, tensor: impl Into<Option<&'a Tensor>>) -> Result<*mut u8> {
        let Some(tensor) = tensor.into() else { return Ok(ptr::null_mut()) };
        Ok(self.view(name, tensor, ExtentContents::Uninitialised)?.data())
    }

    fn gradient(&mut self, name: &'static str, tensor: Option<&Tensor>) -> Result<LltmGradient<u8>> {
        let Some(tensor) = tensor else { return Ok(LltmGradient::default()) };
        let view = self.view(name, tensor, ExtentContents::ReadOnly)?;
        let (row_stride, column_stride) = (view.strides()[0], view.strides()[1]);
        Ok(LltmGradient { data: view.data(), row_stride, column_stride, ..LltmGradient::default() })
    }
}

impl Step for Launcher {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let mut tensors = Addresses::new(call, step.shape);
        let arguments = LltmForward {
            input: tensors.input("input", step.input)?,
            weights: tensors.input("weights", step.weights)?,
            bias: tensors.input("bias", step.bias)?,
            old_h: tensors.input("old_h", step.old_h)?,
            old_cell: tensors.input("old_cell", step.old_cell)?,
            new_h: tensors.output("new_h", step.new_h)?,
            new_cell: tensors.output("new_cell", step.new_cell)?,
            saved: tensors.output("saved", step.saved)?,
            bias_stride: if step.input.is_some() { 0 } else { 3 * step.shape.state as i64 },
            batch: step.shape.batch as i32,
            features: step.shape.features as i32,
            state: step.shape.state as i32,
            ..LltmForward::default()
        };
        self.run(&self.forward, tensors, [false; 5], &arguments)
    }

    fn backward(&self, call: &Call, step: StepBackward) -> Result<()> {
        let mut tensors = Addresses::new(call, step.shape);
        let mut gradients = step.gradients;
        gradients[0].take_if(|_| step.shape.features == 0);
        let arguments = LltmBackward {
            input: tensors.input("input", step.input)?,
            weights: tensors.input("weights", step.weights)?,
            old_h: tensors.input("old_h", step.old_h)?,
            saved: tensors.input("saved", step.saved)?,
            grad_h: tensors.gradient("grad_h", step.grad_h)?,
            grad_h_later: tensors.gradient("grad_h_later", step.grad_h_later)?,
            grad_cell: tensors.gradient("grad_cell", step.grad_cell)?,
            d_gates: tensors.output("d_gates", step.d_gates)?,
            d_input: tensors.output("d_input", gradients[0])?,
            d_weights: tensors.output("d_weights", gradients[1])?,
            d_bias: tensors.output("d_bias", gradients[2])?,
            d_old_h: tensors.output("d_old_h", gradients[3])?,
            d_old_cell: tensors.output("d_old_cell", gradients[4])?,
            batch: step.shape.batch as i32,
            features: step.shape.features as i32,
            state: step.shape.state as i32,
            ..LltmBackward::default()
        };
        self.run(&self.backward, tensors, gradients.map(|gradient| gradient.is_some()), &arguments)
    }
}
