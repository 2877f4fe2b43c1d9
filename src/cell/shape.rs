//! The cell's tensors, their sizes, and what is wrong with a given set of them.

use std::fmt;

use tch::{Device, Tensor};

use super::Packing;
use crate::{Error, Result, op::Dtype, torch::View};

/// One value for each of the cell's inputs: its tensor, its gradient, its sizes, or whether its gradient is wanted.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct PerInput<T> {
    pub input: T,
    pub weights: T,
    pub bias: T,
    pub old_h: T,
    pub old_cell: T,
}

impl PerInput<&'static str> {
    pub const NAMES: Self =
        Self { input: "input", weights: "weights", bias: "bias", old_h: "old_h", old_cell: "old_cell" };
    pub const GRADIENT_NAMES: Self =
        Self { input: "d_input", weights: "d_weights", bias: "d_bias", old_h: "d_old_h", old_cell: "d_old_cell" };
}

impl<T: Copy> PerInput<T> {
    pub const fn all(value: T) -> Self {
        Self { input: value, weights: value, bias: value, old_h: value, old_cell: value }
    }
}

/// Every method visits the fields in the order of their declaration, which is that of the cell's arguments.
impl<T> PerInput<T> {
    pub fn map<U>(self, mut convert: impl FnMut(T) -> U) -> PerInput<U> {
        PerInput {
            input: convert(self.input),
            weights: convert(self.weights),
            bias: convert(self.bias),
            old_h: convert(self.old_h),
            old_cell: convert(self.old_cell),
        }
    }

    /// Stops at the first error.
    pub fn try_map<U>(self, mut convert: impl FnMut(T) -> Result<U>) -> Result<PerInput<U>> {
        Ok(PerInput {
            input: convert(self.input)?,
            weights: convert(self.weights)?,
            bias: convert(self.bias)?,
            old_h: convert(self.old_h)?,
            old_cell: convert(self.old_cell)?,
        })
    }

    pub fn zip<U>(self, other: PerInput<U>) -> PerInput<(T, U)> {
        PerInput {
            input: (self.input, other.input),
            weights: (self.weights, other.weights),
            bias: (self.bias, other.bias),
            old_h: (self.old_h, other.old_h),
            old_cell: (self.old_cell, other.old_cell),
        }
    }

    pub fn each_ref(&self) -> PerInput<&T> {
        let Self { input, weights, bias, old_h, old_cell } = self;
        PerInput { input, weights, bias, old_h, old_cell }
    }

    pub fn into_array(self) -> [T; 5] {
        [self.input, self.weights, self.bias, self.old_h, self.old_cell]
    }
}

impl<T> From<[T; 5]> for PerInput<T> {
    fn from([input, weights, bias, old_h, old_cell]: [T; 5]) -> Self {
        Self { input, weights, bias, old_h, old_cell }
    }
}

impl<T> IntoIterator for PerInput<T> {
    type Item = T;
    type IntoIter = std::array::IntoIter<T, 5>;

    fn into_iter(self) -> Self::IntoIter {
        self.into_array().into_iter()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Shape {
    pub batch: usize,
    pub features: usize,
    pub state: usize,
    /// Absent for one step, whose tensors have no time axis.
    pub steps: Option<usize>,
}

impl Shape {
    pub const fn new(batch: usize, features: usize, state: usize) -> Self {
        Self { batch, features, state, steps: None }
    }

    pub const fn over(self, steps: Option<usize>) -> Self {
        Self { steps, ..self }
    }

    pub fn step_count(self) -> usize {
        self.steps.unwrap_or(1)
    }

    /// Of a step within a sequence, whose input has been projected.
    pub fn of_recurrence(self) -> Self {
        Self::new(self.batch, 0, self.state)
    }

    /// Batch rows over all steps.
    pub fn rows(self) -> usize {
        self.step_count() * self.batch
    }

    /// The length of a row of the weights.
    pub fn depth(self) -> usize {
        self.state + self.features
    }

    /// The multiply-adds in the matrix products of forward and backward together.
    pub fn products(self) -> f64 {
        9.0 * self.rows() as f64 * self.state as f64 * self.depth() as f64
    }

    /// The sizes of a tensor with `width` values for each row of each step.
    pub fn per_step(self, width: usize) -> Vec<usize> {
        self.steps.into_iter().chain([self.batch, width]).collect()
    }

    /// The sizes of each input, with the bias as a row.
    pub fn sizes_per_input(self) -> PerInput<Vec<usize>> {
        PerInput {
            input: self.per_step(self.features),
            weights: vec![3 * self.state, self.depth()],
            bias: vec![1, 3 * self.state],
            old_h: vec![self.batch, self.state],
            old_cell: vec![self.batch, self.state],
        }
    }

    /// `BxFxS`.
    pub fn label(self) -> String {
        format!("{}x{}x{}", self.batch, self.features, self.state)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.label())?;
        self.steps.map_or(Ok(()), |steps| write!(out, " over {steps} steps"))
    }
}

/// What five tensors that fit together have in common.
#[derive(Debug, Clone, Copy)]
pub struct Problem {
    pub shape: Shape,
    pub dtype: Dtype,
    pub device: Device,
    /// The bias is `[1, 3S]`, not `[3S]`.
    pub bias_is_row: bool,
    /// Some input requires a gradient.
    pub differentiable: bool,
}

impl Problem {
    pub fn of<'a>(inputs: impl Into<PerInput<&'a Tensor>>) -> Result<Self> {
        Self::packed_as(inputs.into(), None)
    }

    /// With a packing, the shape is that of the same batch padded.
    pub(super) fn packed_as(inputs: PerInput<&Tensor>, packing: Option<&Packing>) -> Result<Self> {
        let named = PerInput::NAMES.zip(inputs);
        let views = named.try_map(|(name, tensor)| View::of_usable(name, tensor))?;
        let PerInput { input, weights, bias, old_h, old_cell } = views.each_ref().map(View::sizes);
        let misshapen = |(name, tensor), expected: &str| Err(wrong_shape(name, tensor, expected));
        let (steps, batch, features) = match (input, packing.map(Packing::timeline)) {
            (&[rows, features], Some(packed)) if rows == packed.rows() => (Some(packed.steps), packed.batch, features),
            (_, Some(packed)) => {
                return misshapen(named.input, &format!("[{}, F], as that is the sum of `batch_sizes`", packed.rows()));
            }
            (&[batch, features], None) => (None, batch, features),
            (&[steps @ (1..), batch, features], None) => (Some(steps), batch, features),
            _ => return misshapen(named.input, "[B, F], or [T, B, F] with at least one step"),
        };
        let state = match *old_h {
            [rows, state @ (1..)] if rows == batch => state,
            _ => {
                return misshapen(named.old_h, &format!("[{batch}, S] with S at least 1, as `input` has {batch} rows"));
            }
        };
        let gates = state.saturating_mul(3);
        let depth = state.saturating_add(features);
        if old_cell != old_h {
            return misshapen(named.old_cell, &format!("{old_h:?}, like `old_h`"));
        }
        if weights != [gates, depth] {
            return misshapen(named.weights, &format!("[{gates}, {depth}], which is [3S, S+F]"));
        }
        if bias != [gates] && bias != [1, gates] {
            return misshapen(named.bias, &format!("[1, {gates}] or [{gates}]"));
        }
        let problem = Self {
            shape: Shape { batch, features, state, steps },
            dtype: dtype_of(&views.input),
            device: views.input.device(),
            bias_is_row: bias.len() == 2,
            differentiable: views.each_ref().into_iter().any(View::requires_grad),
        };
        PerInput::NAMES.zip(views.each_ref()).try_map(|(name, view)| problem.require_alike(name, view))?;
        Ok(problem)
    }

    /// Checks the gradients of the two outputs, the first of which has `sizes_of_h`.
    pub fn require_incoming(&self, [grad_h, grad_cell]: [Option<&Tensor>; 2], sizes_of_h: &[usize]) -> Result<()> {
        let sizes_of_cell = [self.shape.batch, self.shape.state];
        for (name, tensor, sizes) in [("grad_h", grad_h, sizes_of_h), ("grad_cell", grad_cell, &sizes_of_cell)] {
            let Some(tensor) = tensor else { continue };
            let view = View::of_usable(name, tensor)?;
            if view.sizes() != sizes {
                return Err(wrong_shape(name, tensor, &format!("{sizes:?}")));
            }
            self.require_alike(name, &view)?;
        }
        Ok(())
    }

    fn require_alike(&self, name: &str, view: &View) -> Result<()> {
        let dtype = dtype_of(view);
        let device = view.device();
        if dtype != self.dtype {
            return Err(Error::Invalid(format!("`{name}` is {dtype}; expected {}, like `input`", self.dtype)));
        }
        if device != self.device {
            return Err(Error::Invalid(format!("`{name}` is on {device:?}; expected {:?}, like `input`", self.device)));
        }
        Ok(())
    }
}

/// Of a view from [`View::of_usable`].
fn dtype_of(view: &View) -> Dtype {
    view.kind().and_then(Dtype::of).expect("a usable tensor has one of the dtypes")
}

fn wrong_shape(name: &str, tensor: &Tensor, expected: &str) -> Error {
    Error::Invalid(format!("`{name}` has shape {:?}; expected {expected}", tensor.size()))
}
