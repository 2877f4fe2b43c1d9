//! The LLTM cell: its equations, and its three implementations behind one type.

mod autograd;
pub mod cpu;
pub mod cuda;
mod fastest;
mod fused;
mod naive;
#[cfg(feature = "cli")]
pub mod op;
mod shape;
mod slab;
mod stepwise;
mod tensor_ops;
mod timeline;

use std::sync::Arc;

pub use fused::Forward;
use fused::{Backward, Call, Fused, misfit};
pub use shape::{PerInput, Problem, Shape};
use tch::{Device, Tensor};
use timeline::{Packing, Timeline};

pub use crate::op::{Dtype, Parameter, Settings};
use crate::{
    Error, Result,
    gpu::{self, Target},
    op::{Allocator, Identity},
    torch,
};

/// One implementation, ready to run on one device.
#[derive(Clone)]
pub struct Cell {
    /// Absent for the naive implementation.
    fused: Option<Arc<dyn Fused>>,
    device: Device,
    identity: Identity,
}

fn identity_on(device: Device, name: &str) -> Identity {
    Identity { name: name.into(), emulated: gpu::is_emulated(device), ..Identity::default() }
}

impl Cell {
    /// `py`.
    pub fn naive(device: Device) -> Self {
        Self { fused: None, device, identity: identity_on(device, "py") }
    }

    /// `cpp`: SIMD kernels on the CPU, and tensor ops on a GPU.
    pub fn fused(device: Device, settings: &Settings) -> Result<Self> {
        if device != Device::Cpu {
            settings.require_known(&[])?;
            return Ok(Self::tensor_ops(device));
        }
        let kernels = cpu::Kernels::new(settings)?;
        let instruction_set = Some(kernels.instruction_set());
        let identity =
            Identity { name: "cpp".into(), instruction_set, settings: settings.clone(), ..Identity::default() };
        Ok(Self { fused: Some(Arc::new(kernels)), device, identity })
    }

    /// What `cpp` is on a GPU, on any device.
    pub fn tensor_ops(device: Device) -> Self {
        let identity = identity_on(device, "cpp");
        Self { fused: Some(Arc::new(tensor_ops::TensorOps)), device, identity }
    }

    /// `cuda`: the built-in kernels or the user's, compiled if they need to be.
    pub fn cuda(target: Target, source: &cuda::Source, settings: &Settings) -> Result<Self> {
        let kernels = cuda::Kernels::load(target, source, settings)?;
        let identity = Identity {
            name: source.name(),
            emulated: target.device() == Device::Cpu || gpu::is_emulated(target.device()),
            kernel_hash: Some(
                kernels.fingerprint().map_or(source.hash(), |rest| gpu::compile::hash(&[&source.hash(), rest])),
            ),
            settings: settings.clone(),
            ..Identity::default()
        };
        Ok(Self { fused: Some(Arc::new(kernels)), device: target.device(), identity })
    }

    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Where its tensors must be. For the emulator, that is the CPU.
    pub fn device(&self) -> Device {
        self.device
    }

    /// A kernel file may be forward only.
    pub fn has_backward(&self) -> bool {
        self.fused.as_ref().is_none_or(|fused| fused.has_backward())
    }

    /// A kernel file may have only some.
    pub fn dtypes(&self) -> Vec<Dtype> {
        self.fused.as_ref().map_or(Dtype::ALL.into(), |fused| fused.dtypes())
    }

    /// `new_h` and `new_cell` of one step or a sequence, differentiable through autograd.
    pub fn forward<'a>(&self, inputs: impl Into<PerInput<&'a Tensor>>) -> Result<(Tensor, Tensor)> {
        let inputs = inputs.into();
        let problem = self.problem(inputs)?;
        match &self.fused {
            None => naive::forward(inputs, problem.dtype, naive::Arithmetic::LIBTORCH),
            Some(fused) if problem.differentiable && torch::grad_is_enabled() => {
                autograd::apply(fused.clone(), problem, inputs)
            }
            Some(fused) => {
                Call::new(problem).forward(&**fused, inputs, false).map(|found| (found.new_h, found.new_cell))
            }
        }
    }

    /// The two passes as plain calls, with no autograd engine. The naive implementation has none.
    pub fn direct<'a>(&'a self, allocator: Option<&'a dyn Allocator>) -> Option<Direct<'a>> {
        Some(Direct { cell: self, fused: self.fused.as_deref()?, allocator })
    }

    /// Runs a few blocks of a shape that is too large to hold, and fails if an access is out of bounds. Returns
    /// whether anything ran, which only CUDA kernels on the emulator can.
    pub fn check_addresses(&self, shape: Shape) -> Result<bool> {
        self.fused.as_ref().map_or(Ok(false), |fused| fused.check_addresses(shape))
    }

    fn problem(&self, inputs: PerInput<&Tensor>) -> Result<Problem> {
        let problem = Problem::of(inputs)?;
        if problem.device != self.device {
            return Err(Error::Invalid(format!("`input` is on {:?}; expected {:?}", problem.device, self.device)));
        }
        Ok(problem)
    }
}

pub struct Direct<'a> {
    cell: &'a Cell,
    fused: &'a dyn Fused,
    allocator: Option<&'a dyn Allocator>,
}

impl Direct<'_> {
    /// With `save`, the result can be passed to [`backward`](Self::backward).
    pub fn forward(&self, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        let _untracked = tch::no_grad_guard();
        self.call(inputs)?.forward(self.fused, inputs, save)
    }

    /// `incoming` is `grad_h` and `grad_cell`.
    pub fn backward(
        &self,
        inputs: PerInput<&Tensor>,
        forward: &Forward,
        incoming: [Option<&Tensor>; 2],
        wanted: PerInput<bool>,
    ) -> Result<PerInput<Option<Tensor>>> {
        let _untracked = tch::no_grad_guard();
        let call = self.call(inputs)?;
        let (PerInput { input, weights, old_h, .. }, [grad_h, grad_cell]) = (inputs, incoming);
        let saved =
            forward.saved.as_ref().ok_or_else(|| Error::Invalid("forward saved nothing for backward".into()))?;
        let new_h = (call.problem.shape.step_count() > 1).then_some(&forward.new_h);
        let pass = Backward { input, weights, old_h, saved, new_h, grad_h, grad_cell, wanted };
        call.backward(self.fused, pass)
    }

    fn call(&self, inputs: PerInput<&Tensor>) -> Result<Call<'_>> {
        Ok(Call { allocator: self.allocator, ..Call::new(self.cell.problem(inputs)?) })
    }
}
