//! `cpp` on the CPU: SIMD kernels with one generic body for every instruction set and both dtypes.
#![allow(unsafe_code)]

/// Compiles the body once for each instruction set, and runs it for one.
macro_rules! with_simd {
    ($set:expr, |$simd:ident| $body:expr) => {
        match $set {
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512($simd) => $body,
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2($simd) => $body,
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon($simd) => $body,
            InstructionSet::Scalar($simd) => $body,
        }
    };
}

mod backward;
mod batch_lanes;
mod dot;
mod forward;
mod gates;
mod maths;
mod panel;
mod peak;
mod plan;
mod pointwise;
mod product;
mod scratch;
mod simd;
mod transpose;

use std::marker::PhantomData;

use fearless_simd::{Fallback, Level, Simd};
use gates::Incoming;
pub use plan::parameters;
use plan::{Plan, Planner};
use pointwise::Pointwise;
use simd::{Matrix, Real, lanes};
use tch::Tensor;

use super::{
    Backward, Call, Dtype, Forward, Fused, Gradients, Inputs, Parameter, Settings,
    stepwise::{self, WithLibrary},
};
use crate::{Result, torch::View};

/// Each variant holds the proof that this CPU has it.
#[derive(Clone, Copy)]
enum InstructionSet {
    #[cfg(target_arch = "x86_64")]
    Avx512(fearless_simd::Avx512),
    #[cfg(target_arch = "x86_64")]
    Avx2(fearless_simd::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(fearless_simd::Neon),
    Scalar(Fallback),
}

impl InstructionSet {
    /// Widest first.
    fn available() -> Vec<(&'static str, Self)> {
        let level = Level::new();
        let sets = [
            #[cfg(target_arch = "x86_64")]
            level.as_avx512().map(|simd| ("avx512", Self::Avx512(simd))),
            #[cfg(target_arch = "x86_64")]
            level.as_avx2().map(|simd| ("avx2", Self::Avx2(simd))),
            #[cfg(target_arch = "aarch64")]
            level.as_neon().map(|simd| ("neon", Self::Neon(simd))),
            Some(("scalar", Self::Scalar(Fallback::new()))),
        ];
        sets.into_iter().flatten().collect()
    }
}

/// The values that the `ISA` setting can take on this CPU, widest first.
pub fn instruction_sets() -> Vec<&'static str> {
    InstructionSet::available().into_iter().map(|set| set.0).collect()
}

/// Keeps every thread's multiply-add units full for about a millisecond, and returns the operations done.
pub fn saturate_arithmetic(dtype: Dtype) -> f64 {
    with_simd!(InstructionSet::available()[0].1, |simd| match dtype {
        Dtype::F32 => peak::run::<f32, _>(simd),
        Dtype::F64 => peak::run::<f64, _>(simd),
    })
}

/// The tunable parameters, and `ISA`.
pub fn settable() -> Vec<Parameter> {
    [parameters(), vec![Parameter::new("ISA", instruction_sets())]].concat()
}

pub(super) struct Kernels {
    set: (&'static str, InstructionSet),
    forward: Planner,
    backward: Planner,
    blocking: product::Blocking,
}

impl Kernels {
    pub fn new(settings: &Settings) -> Result<Self> {
        settings.require_known(&settable())?;
        let sets: Vec<_> = InstructionSet::available().into_iter().map(|set| (set.0, set)).collect();
        Ok(Self {
            set: settings.choice("ISA", &sets)?,
            forward: Planner::new(settings, "FORWARD")?,
            backward: Planner::new(settings, "BACKWARD")?,
            blocking: plan::blocking(settings)?,
        })
    }

    pub fn instruction_set(&self) -> &'static str {
        self.set.0
    }

    fn forward_as<T: Real, S: Simd>(&self, simd: S, call: &Call, inputs: Inputs, save: bool) -> Result<Forward> {
        let split = self.forward.split(call.problem.shape, lanes::<T, S>());
        let pointwise = Pointwise::<T, S> { simd, split, dtype: PhantomData };
        match self.forward.forward_plan::<T, S>(call.problem.shape) {
            Plan::Library => stepwise::forward(&WithLibrary(&pointwise), call, inputs, save),
            plan => forward::run::<T, S>(simd, plan, split, call, inputs, save),
        }
    }

    fn backward_as<T: Real, S: Simd>(&self, simd: S, call: &Call, pass: Backward) -> Result<Gradients> {
        let split = self.backward.split(call.problem.shape, lanes::<T, S>());
        let pointwise = Pointwise::<T, S> { simd, split, dtype: PhantomData };
        match self.backward.backward_plan(call.problem.shape) {
            Plan::Library => stepwise::backward(&WithLibrary(&pointwise), call, pass),
            _ => backward::run::<T, S>(simd, split, self.blocking, call, pass),
        }
    }
}

impl Fused for Kernels {
    fn forward(&self, call: &Call, inputs: Inputs, save: bool) -> Result<Forward> {
        with_simd!(self.set.1, |simd| match call.problem.dtype {
            Dtype::F32 => self.forward_as::<f32, _>(simd, call, inputs, save),
            Dtype::F64 => self.forward_as::<f64, _>(simd, call, inputs, save),
        })
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<Gradients> {
        with_simd!(self.set.1, |simd| match call.problem.dtype {
            Dtype::F32 => self.backward_as::<f32, _>(simd, call, pass),
            Dtype::F64 => self.backward_as::<f64, _>(simd, call, pass),
        })
    }
}

fn matrix<T>(tensor: &Tensor, stride: usize) -> Result<Matrix<T>> {
    Ok(Matrix { start: View::of(tensor)?.data(), stride })
}

/// A gradient of rank 2 or 3, and its stride between steps.
fn incoming<T>(tensor: &Tensor) -> Result<(Incoming<T>, usize)> {
    let view = View::of(tensor)?;
    let stride = |from_end| view.strides().iter().rev().nth(from_end).map_or(0, |&stride| stride as usize);
    Ok((Incoming { rows: Matrix { start: view.data(), stride: stride(1) }, column_stride: stride(0) }, stride(2)))
}
