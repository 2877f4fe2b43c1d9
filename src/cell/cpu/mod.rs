//! `cpp` on the CPU: SIMD kernels with one generic body for every instruction set. They sum in f32 or f64.
#![allow(unsafe_code)]

mod backward;
mod forward;
mod kernels;
mod peak;
mod plan;
mod pointwise;
mod settings;
mod split;
mod tensors;
#[cfg(test)]
mod tests;
mod threads;

use kernels::simd::{InstructionSet, Simd, with_simd};
use plan::Planner;
use pointwise::Pointwise;
use settings::PassSettings;
pub use settings::{instruction_sets, parameters, settable};
use tch::Tensor;
use tensors::Element;

use super::{
    Backward, Call, Dtype, Forward, Fused, PerInput, Settings,
    stepwise::{self, WithLibrary},
};
use crate::Result;

/// Keeps every thread's multiply-add units full for about a millisecond, and returns the operations done.
pub fn saturate_arithmetic(dtype: Dtype) -> f64 {
    with_simd!(InstructionSet::available()[0].1, |simd| match dtype {
        Dtype::F32 | Dtype::F16 | Dtype::Bf16 => peak::run::<f32, _>(simd),
        Dtype::F64 => peak::run::<f64, _>(simd),
    })
}

pub(super) struct Kernels {
    set: (&'static str, InstructionSet),
    forward: PassSettings,
    backward: PassSettings,
}

impl Kernels {
    pub fn new(settings: &Settings) -> Result<Self> {
        settings.require_known(&settable())?;
        let sets: Vec<_> = InstructionSet::available().into_iter().map(|set| (set.0, set)).collect();
        Ok(Self {
            set: settings.choice("ISA", &sets)?,
            forward: PassSettings::forward(settings)?,
            backward: PassSettings::backward(settings)?,
        })
    }

    pub fn instruction_set(&self) -> &'static str {
        self.set.0
    }

    fn forward_as<T: Element, S: Simd>(
        &self,
        simd: S,
        call: &Call,
        inputs: PerInput<&Tensor>,
        save: bool,
    ) -> Result<Forward> {
        let plan = Planner::new::<T, S>(call.problem.shape, self.forward.forced).forward();
        let pointwise = Pointwise::<T, S>::new(simd, plan.split);
        if self.forward.plan.uses_library(call.problem) {
            stepwise::forward(&WithLibrary(&pointwise), call, inputs, save)
        } else {
            forward::run::<T, S>(simd, plan, call, inputs, save)
        }
    }

    fn backward_as<T: Element, S: Simd>(
        &self,
        simd: S,
        call: &Call,
        pass: Backward,
    ) -> Result<PerInput<Option<Tensor>>> {
        let plan = Planner::new::<T, S>(call.problem.shape, self.backward.forced).backward();
        let pointwise = Pointwise::<T, S>::new(simd, plan.split);
        if self.backward.plan.uses_library(call.problem) {
            stepwise::backward(&WithLibrary(&pointwise), call, pass)
        } else {
            backward::run::<T, S>(simd, plan, call, pass)
        }
    }
}

impl Fused for Kernels {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        with_simd!(self.set.1, |simd| match call.problem.dtype {
            Dtype::F32 | Dtype::F16 | Dtype::Bf16 => self.forward_as::<f32, _>(simd, call, inputs, save),
            Dtype::F64 => self.forward_as::<f64, _>(simd, call, inputs, save),
        })
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        with_simd!(self.set.1, |simd| match call.problem.dtype {
            Dtype::F32 | Dtype::F16 | Dtype::Bf16 => self.backward_as::<f32, _>(simd, call, pass),
            Dtype::F64 => self.backward_as::<f64, _>(simd, call, pass),
        })
    }
}
