//! The cell's tensors, their sizes, and what is wrong with a given set of them.

use std::fmt;

use tch::{Device, Kind, Tensor};

use crate::{Error, Result, torch::View};

pub const INPUT_NAMES: [&str; 5] = ["input", "weights", "bias", "old_h", "old_cell"];
pub const GRADIENT_NAMES: [&str; 5] = ["d_input", "d_weights", "d_bias", "d_old_h", "d_old_cell"];

/// In the order of [`INPUT_NAMES`].
pub type Inputs<'a> = [&'a Tensor; 5];

/// In the order of [`GRADIENT_NAMES`]; absent where not wanted.
pub type Gradients = [Option<Tensor>; 5];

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

    /// In the order of [`INPUT_NAMES`].
    pub fn input_sizes(self) -> [Vec<usize>; 5] {
        let (gates, state) = (3 * self.state, vec![self.batch, self.state]);
        [self.per_step(self.features), vec![gates, self.depth()], vec![1, gates], state.clone(), state]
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

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F64,
}

impl Dtype {
    pub(super) fn of_view(view: &View) -> Self {
        if view.element_bytes() == Self::F32.bytes() { Self::F32 } else { Self::F64 }
    }

    pub fn kind(self) -> Kind {
        if self == Self::F32 { Kind::Float } else { Kind::Double }
    }

    pub fn bytes(self) -> usize {
        self.kind().elt_size_in_bytes()
    }

    pub fn epsilon(self) -> f64 {
        if self == Self::F32 { f32::EPSILON.into() } else { f64::EPSILON }
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(if *self == Self::F32 { "f32" } else { "f64" })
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
    pub fn of(inputs: Inputs) -> Result<Self> {
        let mut views = [View::default(); 5];
        for ((view, tensor), name) in views.iter_mut().zip(inputs).zip(INPUT_NAMES) {
            *view = View::of(tensor)?;
            view.require_usable(name, tensor)?;
        }
        let [input, weights, bias, old_h, old_cell] = views.each_ref().map(View::sizes);
        let misshapen = |index: usize, expected: &str| wrong_shape(INPUT_NAMES[index], inputs[index], expected);
        let (steps, batch, features) = match *input {
            [batch, features] => (None, batch, features),
            [steps @ (1..), batch, features] => (Some(steps), batch, features),
            _ => return Err(misshapen(0, "[B, F], or [T, B, F] with at least one step")),
        };
        let state = match *old_h {
            [rows, state @ (1..)] if rows == batch => state,
            _ => return Err(misshapen(3, &format!("[{batch}, S] with S at least 1, as `input` has {batch} rows"))),
        };
        let (gates, depth) = (state.saturating_mul(3), state.saturating_add(features));
        if old_cell != old_h {
            return Err(misshapen(4, &format!("{old_h:?}, like `old_h`")));
        }
        if weights != [gates, depth] {
            return Err(misshapen(1, &format!("[{gates}, {depth}], which is [3S, S+F]")));
        }
        if bias != [gates] && bias != [1, gates] {
            return Err(misshapen(2, &format!("[1, {gates}] or [{gates}]")));
        }
        let problem = Self {
            shape: Shape { batch, features, state, steps },
            dtype: Dtype::of_view(&views[0]),
            device: views[0].device(),
            bias_is_row: bias.len() == 2,
            differentiable: views.iter().any(View::requires_grad),
        };
        views.iter().zip(INPUT_NAMES).try_for_each(|(view, name)| problem.require_alike(name, view))?;
        Ok(problem)
    }

    /// Checks `grad_h` and `grad_cell`.
    pub fn require_incoming(&self, incoming: [Option<&Tensor>; 2]) -> Result<()> {
        let expected = [self.shape.per_step(self.shape.state), vec![self.shape.batch, self.shape.state]];
        for ((tensor, name), sizes) in incoming.into_iter().zip(["grad_h", "grad_cell"]).zip(expected) {
            let Some(tensor) = tensor else { continue };
            let view = View::of(tensor)?;
            view.require_usable(name, tensor)?;
            if view.sizes() != sizes {
                return Err(wrong_shape(name, tensor, &format!("{sizes:?}")));
            }
            self.require_alike(name, &view)?;
        }
        Ok(())
    }

    fn require_alike(&self, name: &str, view: &View) -> Result<()> {
        let (dtype, device) = (Dtype::of_view(view), view.device());
        if dtype != self.dtype {
            return Err(Error::Invalid(format!("`{name}` is {dtype}; expected {}, like `input`", self.dtype)));
        }
        if device != self.device {
            return Err(Error::Invalid(format!("`{name}` is on {device:?}; expected {:?}, like `input`", self.device)));
        }
        Ok(())
    }
}

fn wrong_shape(name: &str, tensor: &Tensor, expected: &str) -> Error {
    Error::Invalid(format!("`{name}` has shape {:?}; expected {expected}", tensor.size()))
}
