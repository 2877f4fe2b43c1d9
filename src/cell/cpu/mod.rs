//! `cpp` on the CPU: SIMD kernels with one generic body for every instruction set, in f32 and f64.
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
mod gemm;
mod maths;
mod matrix;
mod panel;
mod peak;
mod plan;
mod pointwise;
mod scratch;
mod simd;
#[cfg(test)]
mod tests;
mod transpose;

use std::marker::PhantomData;

use fearless_simd::{Fallback, Level, Simd};
use gates::Incoming;
use matrix::Matrix;
pub use plan::parameters;
use plan::{Direction, Plan, Planner};
use pointwise::Pointwise;
use simd::{Real, lanes};
use tch::{Device, Tensor};

use super::{
    Backward, Call, Dtype, Forward, Fused, Parameter, PerInput, Settings, Shape, misfit,
    slab::Slab,
    stepwise::{self, WithLibrary},
    widened::Widened,
};
use crate::Result;

/// Each variant holds a token that can be made only on a CPU that has the instruction set.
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
        Dtype::F32 | Dtype::F16 | Dtype::Bf16 => peak::run::<f32, _>(simd),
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
    blocking: gemm::Blocking,
}

impl Kernels {
    pub fn new(settings: &Settings) -> Result<Self> {
        settings.require_known(&settable())?;
        let sets: Vec<_> = InstructionSet::available().into_iter().map(|set| (set.0, set)).collect();
        Ok(Self {
            set: settings.choice("ISA", &sets)?,
            forward: Planner::new(settings, Direction::Forward)?,
            backward: Planner::new(settings, Direction::Backward)?,
            blocking: plan::blocking(settings)?,
        })
    }

    pub fn instruction_set(&self) -> &'static str {
        self.set.0
    }

    fn forward_as<T: Real, S: Simd>(
        &self,
        simd: S,
        call: &Call,
        inputs: PerInput<&Tensor>,
        save: bool,
    ) -> Result<Forward> {
        let split = self.forward.split(call.problem.shape, lanes::<T, S>());
        let pointwise = Pointwise::<T, S> { simd, split, dtype: PhantomData };
        match self.forward.forward_plan::<T, S>(call.problem.shape) {
            Plan::Library => stepwise::forward(&WithLibrary(&pointwise), call, inputs, save),
            plan => forward::run::<T, S>(simd, plan, split, call, inputs, save),
        }
    }

    fn backward_as<T: Real, S: Simd>(&self, simd: S, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        let split = self.backward.split(call.problem.shape, lanes::<T, S>());
        let pointwise = Pointwise::<T, S> { simd, split, dtype: PhantomData };
        match self.backward.backward_plan(call.problem.shape) {
            Plan::Library => stepwise::backward(&WithLibrary(&pointwise), call, pass),
            _ => backward::run::<T, S>(simd, split, self.blocking, call, pass),
        }
    }
}

impl Fused for Kernels {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        with_simd!(self.set.1, |simd| match call.problem.dtype {
            Dtype::F32 => self.forward_as::<f32, _>(simd, call, inputs, save),
            Dtype::F64 => self.forward_as::<f64, _>(simd, call, inputs, save),
            Dtype::F16 | Dtype::Bf16 => Widened(self).forward(call, inputs, save),
        })
    }

    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        with_simd!(self.set.1, |simd| match call.problem.dtype {
            Dtype::F32 => self.backward_as::<f32, _>(simd, call, pass),
            Dtype::F64 => self.backward_as::<f64, _>(simd, call, pass),
            Dtype::F16 | Dtype::Bf16 => Widened(self).backward(call, pass),
        })
    }
}

/// A tensor's memory as a matrix. It fails unless the tensor is that many adjacent `T`s on the CPU.
fn dense<'a, T: Real>(name: &str, tensor: impl Into<Slab<'a>>, rows: usize, columns: usize) -> Result<Matrix<T>> {
    let (view, elements) = (tensor.into().view(name)?, rows.saturating_mul(columns));
    if !view.holds(elements, T::KIND, Device::Cpu) {
        return Err(misfit(name));
    }
    Ok(Matrix::new(view.data(), elements, columns))
}

fn dense_if_any<'a, T: Real>(
    name: &str,
    tensor: Option<impl Into<Slab<'a>>>,
    rows: usize,
    columns: usize,
) -> Result<Option<Matrix<T>>> {
    tensor.map(|tensor| dense(name, tensor, rows, columns)).transpose()
}

/// An output's gradient with any strides, and its stride between steps. It fails unless the tensor is `T`s on the CPU,
/// with the sizes that `new_h` has at this shape.
fn incoming<'a, T: Real>(name: &str, tensor: impl Into<Slab<'a>>, shape: Shape) -> Result<(Incoming<T>, usize)> {
    let view = tensor.into().view(name)?;
    let (steps, batch, state, row_stride, column_stride) = match (view.sizes(), view.strides()) {
        (&[batch, state], &[row, column]) => (None, batch, state, row, column),
        (&[steps, batch, state], &[_, row, column]) => (Some(steps), batch, state, row, column),
        _ => return Err(misfit(name)),
    };
    if (Shape { steps, batch, state, ..shape }) != shape || !view.has_elements_of(T::KIND, Device::Cpu) {
        return Err(misfit(name));
    }
    let rows = Matrix::new(view.data(), view.extent() / size_of::<T>(), row_stride as usize);
    let step_stride = if steps.is_some() { view.strides()[0] as usize } else { 0 };
    Ok((Incoming { rows, column_stride: column_stride as usize }, step_stride))
}

/// A `[B, S]` gradient.
fn incoming_step<'a, T: Real>(
    name: &str,
    tensor: Option<impl Into<Slab<'a>>>,
    shape: Shape,
) -> Result<Option<Incoming<T>>> {
    tensor.map(|tensor| incoming(name, tensor, shape.over(None)).map(|(gradient, _)| gradient)).transpose()
}
