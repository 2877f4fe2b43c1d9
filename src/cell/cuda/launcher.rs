//! One loaded kernel file. It fills the contract's structs with tensors' addresses, and launches.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    path::PathBuf,
    ptr,
};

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
        self, Function, Image, Module, Target, compile,
        emulator::{LltmExtent, embedded_file},
    },
    torch::View,
};

#[allow(dead_code, clippy::undocumented_unsafe_blocks, reason = "bindgen writes it")]
mod contract {
    include!(concat!(env!("OUT_DIR"), "/contract.rs"));
}
use contract::{LltmBackward, LltmForward, LltmGradient};

/// Kernels count the columns of a row in 32 bits.
const MOST_SIZE: usize = 1 << 28;
/// The emulator's time for one multiply-add, with a wide margin for checks and for wasteful kernels.
const EMULATED_SECONDS_PER_PRODUCT: f64 = 1e-6;
/// However short its sum, a gate may be given a whole warp.
const EMULATED_SECONDS_PER_GATE: f64 = 1e-4;

struct Kernel {
    launch: Launch,
    /// In f32 and in f64.
    functions: [Function; 2],
}

pub struct Launcher {
    target: Target,
    /// The emulator's library, in which faults are looked up.
    library: PathBuf,
    parameters: Vec<i64>,
    forward: Vec<Kernel>,
    backward: Vec<Kernel>,
}

impl Launcher {
    pub fn load(target: Target, source: &Source) -> Result<Self> {
        let mut library = PathBuf::new();
        let module = match (target, source.prebuilt) {
            (Target::Gpu(_), Some(prebuilt)) if !prebuilt.fatbin.is_empty() => {
                Module::load(target, Image::Bytes(prebuilt.fatbin))?
            }
            (Target::Gpu(_), _) => {
                let path = compile::cubin(source, target.architecture()?)?.path;
                Module::load(target, Image::Bytes(&std::fs::read(&path).map_err(|cause| Error::file(&path, cause))?))?
            }
            (Target::Emulator { checked, .. }, prebuilt) => {
                library = match prebuilt {
                    Some(prebuilt) => embedded_file(if checked { prebuilt.checked } else { prebuilt.unchecked })?,
                    None => compile::emulated(source, checked)?,
                };
                Module::load(target, Image::File(&library))?
            }
        };
        let kernel = |launch: &Launch| {
            let [single, double] = [Dtype::F32, Dtype::F64].map(|dtype| {
                let function = module.function(&launch.entry(dtype));
                function.map_err(|cause| Error::Invalid(format!("{}: {cause}", source.name())))
            });
            Ok(Kernel { launch: launch.clone(), functions: [single?, double?] })
        };
        let declared = &source.declarations;
        let forward = declared.forward.iter().map(kernel).collect::<Result<_>>()?;
        let backward = declared.backward.iter().map(kernel).collect::<Result<_>>()?;
        Ok(Self { target, library, parameters: declared.defaults(), forward, backward })
    }

    fn run(&self, kernels: &[Kernel], tensors: Addresses, wanted: [bool; 5], arguments: &impl Copy) -> Result<()> {
        let Addresses { shape, dtype, .. } = tensors;
        if shape.batch.max(shape.depth()) > MOST_SIZE {
            return Err(Error::Invalid(format!("{shape} is too large: B and S+F may be at most {MOST_SIZE} for CUDA")));
        }
        let mut emulator = None;
        if let Target::Emulator { time_limit, .. } = self.target {
            let gates = 3.0 * shape.batch as f64 * shape.state as f64;
            let allowance = gates * (EMULATED_SECONDS_PER_GATE + shape.depth() as f64 * EMULATED_SECONDS_PER_PRODUCT);
            emulator.insert(gpu::emulator()?).declare(&tensors.extents, time_limit + allowance);
        }
        let variables = variables(shape, dtype, wanted, &self.parameters);
        for Kernel { launch, functions } in kernels {
            let (config, function) = (launch.config(&variables)?, &functions[usize::from(dtype == Dtype::F64)]);
            if <[u32; 3]>::from(config.grid_dim).contains(&0) {
                continue;
            }
            // SAFETY: the one argument is the struct that the kernel was declared with. Its tensors are
            // alive, and libtorch reuses their memory only for later work on this same stream.
            unsafe { function.launch(config, arguments) }.map_err(|cause| {
                let fault = emulator.and_then(|emulator| emulator.fault(&self.library));
                Error::Failed(fault.unwrap_or_else(|| format!("launching {}: {cause}", launch.entry(dtype))))
            })?;
        }
        Ok(())
    }
}

/// Collects what a launch may touch, which the emulator needs to know.
struct Addresses {
    shape: Shape,
    dtype: Dtype,
    extents: Vec<LltmExtent>,
}

impl Addresses {
    fn new(call: &Call, shape: Shape) -> Self {
        Self { shape, dtype: call.problem.dtype, extents: Vec::with_capacity(13) }
    }

    fn view(&mut self, name: &'static CStr, tensor: &Tensor, writable: bool) -> Result<View> {
        let view = View::of(tensor)?;
        self.extents.push(LltmExtent {
            name: name.as_ptr(),
            start: view.data::<c_void>(),
            bytes: view.extent() as _,
            writable,
        });
        Ok(view)
    }

    fn input<'a>(&mut self, name: &'static CStr, tensor: impl Into<Option<&'a Tensor>>) -> Result<*const u8> {
        tensor.into().map_or(Ok(ptr::null()), |tensor| Ok(self.view(name, tensor, false)?.data::<u8>().cast_const()))
    }

    fn output<'a>(&mut self, name: &'static CStr, tensor: impl Into<Option<&'a Tensor>>) -> Result<*mut u8> {
        tensor.into().map_or(Ok(ptr::null_mut()), |tensor| Ok(self.view(name, tensor, true)?.data()))
    }

    fn gradient(&mut self, name: &'static CStr, tensor: Option<&Tensor>) -> Result<LltmGradient<u8>> {
        let Some(tensor) = tensor else { return Ok(LltmGradient::default()) };
        let view = self.view(name, tensor, false)?;
        let (row_stride, column_stride) = (view.strides()[0], view.strides()[1]);
        Ok(LltmGradient { data: view.data(), row_stride, column_stride, ..LltmGradient::default() })
    }
}

impl Step for Launcher {
    fn forward(&self, call: &Call, step: StepForward) -> Result<()> {
        let mut tensors = Addresses::new(call, step.shape);
        let arguments = LltmForward {
            input: tensors.input(c"input", step.input)?,
            weights: tensors.input(c"weights", step.weights)?,
            bias: tensors.input(c"bias", step.bias)?,
            old_h: tensors.input(c"old_h", step.old_h)?,
            old_cell: tensors.input(c"old_cell", step.old_cell)?,
            new_h: tensors.output(c"new_h", step.new_h)?,
            new_cell: tensors.output(c"new_cell", step.new_cell)?,
            saved: tensors.output(c"saved", step.saved)?,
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
            input: tensors.input(c"input", step.input)?,
            weights: tensors.input(c"weights", step.weights)?,
            old_h: tensors.input(c"old_h", step.old_h)?,
            saved: tensors.input(c"saved", step.saved)?,
            grad_h: tensors.gradient(c"grad_h", step.grad_h)?,
            grad_h_later: tensors.gradient(c"grad_h_later", step.grad_h_later)?,
            grad_cell: tensors.gradient(c"grad_cell", step.grad_cell)?,
            d_gates: tensors.output(c"d_gates", step.d_gates)?,
            d_input: tensors.output(c"d_input", gradients[0])?,
            d_weights: tensors.output(c"d_weights", gradients[1])?,
            d_bias: tensors.output(c"d_bias", gradients[2])?,
            d_old_h: tensors.output(c"d_old_h", gradients[3])?,
            d_old_cell: tensors.output(c"d_old_cell", gradients[4])?,
            batch: step.shape.batch as i32,
            features: step.shape.features as i32,
            state: step.shape.state as i32,
            ..LltmBackward::default()
        };
        self.run(&self.backward, tensors, gradients.map(|gradient| gradient.is_some()), &arguments)
    }
}
