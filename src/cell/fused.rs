//! What a fused implementation provides, and the preparation that all of them share.

use std::ops::Deref;

use tch::Tensor;

use super::{Dtype, GRADIENT_NAMES, Gradients, Inputs, Problem, Shape};
use crate::{
    Error, Result,
    torch::{self, View},
};

/// An explicit forward and backward. Tensors fit the call's problem, the batch is not empty, and
/// all but the incoming gradients are contiguous.
pub(super) trait Fused: Send + Sync {
    fn forward(&self, call: &Call, inputs: Inputs, save: bool) -> Result<Forward>;
    fn backward(&self, call: &Call, pass: Backward) -> Result<Gradients>;

    /// See [`Cell::check_addresses`](super::Cell::check_addresses).
    fn check_addresses(&self, _shape: Shape) -> Result<bool> {
        Ok(false)
    }
}

pub struct Forward {
    pub new_h: Tensor,
    pub new_cell: Tensor,
    /// Four values for each element of `new_h`, if backward is to follow.
    pub saved: Option<Tensor>,
}

#[derive(Clone, Copy)]
pub(super) struct Backward<'a> {
    pub input: &'a Tensor,
    pub weights: &'a Tensor,
    pub old_h: &'a Tensor,
    pub saved: &'a Tensor,
    /// Present for sequences of two steps or more.
    pub new_h: Option<&'a Tensor>,
    /// Absent for an output that was not used.
    pub grad_h: Option<&'a Tensor>,
    pub grad_cell: Option<&'a Tensor>,
    pub wanted: [bool; 5],
}

/// Where outputs come from. The checker supplies poisoned and guarded ones.
pub trait Allocator {
    /// A contiguous tensor with arbitrary contents.
    fn empty(&self, name: &'static str, sizes: &[usize], problem: &Problem) -> Result<Tensor>;
}

pub(super) struct Call<'a> {
    pub problem: Problem,
    pub allocator: Option<&'a dyn Allocator>,
}

impl Call<'_> {
    pub fn new(problem: Problem) -> Self {
        Self { problem, allocator: None }
    }

    pub fn empty(&self, name: &'static str, sizes: &[usize]) -> Result<Tensor> {
        match self.allocator {
            Some(allocator) => allocator.empty(name, sizes, &self.problem),
            None => torch::empty(sizes, self.problem.dtype.bytes(), self.problem.device),
        }
    }

    pub fn empty_outputs(&self, save: bool) -> Result<Forward> {
        let shape = self.problem.shape;
        Ok(Forward {
            new_h: self.empty("new_h", &shape.per_step(shape.state))?,
            new_cell: self.empty("new_cell", &[shape.batch, shape.state])?,
            saved: save.then(|| self.empty("saved", &shape.per_step(4 * shape.state))).transpose()?,
        })
    }

    pub fn empty_gradients(&self, wanted: [bool; 5]) -> Result<Gradients> {
        let mut sizes = self.problem.shape.input_sizes();
        if !self.problem.bias_is_row {
            sizes[2].remove(0);
        }
        let mut gradients = Gradients::default();
        for index in (0..5).filter(|&index| wanted[index]) {
            gradients[index] = Some(self.empty(GRADIENT_NAMES[index], &sizes[index])?);
        }
        Ok(gradients)
    }

    pub fn forward(&self, operation: &dyn Fused, inputs: Inputs, save: bool) -> Result<Forward> {
        if self.problem.shape.batch == 0 {
            return self.empty_outputs(save);
        }
        let [input, weights, bias, old_h, old_cell] = inputs.map(Dense::of);
        operation.forward(self, [&*input?, &*weights?, &*bias?, &*old_h?, &*old_cell?], save)
    }

    pub fn backward(&self, operation: &dyn Fused, pass: Backward) -> Result<Gradients> {
        let shape = self.problem.shape;
        if shape.batch == 0 {
            let mut gradients = self.empty_gradients(pass.wanted)?;
            gradients.iter_mut().flatten().try_for_each(|gradient| gradient.f_zero_().map(drop))?;
            return Ok(gradients);
        }
        self.problem.require_incoming([pass.grad_h, pass.grad_cell])?;
        let dtype = self.problem.dtype;
        let kept = |tensor, elements| Dense::holding(tensor, elements, dtype, self.problem.device);
        let new_h = pass.new_h.map(|new_h| kept(new_h, shape.rows() * shape.state)).transpose()?;
        let pass = Backward {
            input: &*kept(pass.input, shape.rows() * shape.features)?,
            weights: &*kept(pass.weights, 3 * shape.state * shape.depth())?,
            old_h: &*kept(pass.old_h, shape.batch * shape.state)?,
            saved: &*kept(pass.saved, shape.rows() * 4 * shape.state)?,
            new_h: new_h.as_deref(),
            ..pass
        };
        operation.backward(self, pass)
    }
}

/// A contiguous tensor, copied only if it was not one.
enum Dense<'a> {
    Same(&'a Tensor),
    Copy(Tensor),
}

impl<'a> Dense<'a> {
    fn of(tensor: &'a Tensor) -> Result<Self> {
        Self::viewed(tensor, &View::of(tensor)?)
    }

    fn viewed(tensor: &'a Tensor, view: &View) -> Result<Self> {
        Ok(if view.is_contiguous() { Self::Same(tensor) } else { Self::Copy(tensor.f_contiguous()?) })
    }

    /// `set_data` can swap a saved tensor unseen by autograd, and kernels must not then read past its end.
    fn holding(tensor: &'a Tensor, elements: usize, dtype: Dtype, device: tch::Device) -> Result<Self> {
        let view = View::of(tensor)?;
        view.require_usable("a saved tensor", tensor)?;
        if view.sizes().iter().product::<usize>() != elements
            || Dtype::of_view(&view) != dtype
            || view.device() != device
        {
            return Err(Error::Invalid("an input's size, dtype or device changed between forward and backward".into()));
        }
        Self::viewed(tensor, &view)
    }
}

impl Deref for Dense<'_> {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        match self {
            Self::Same(tensor) => tensor,
            Self::Copy(tensor) => tensor,
        }
    }
}
