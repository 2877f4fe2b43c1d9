//! What a fused implementation provides, and the preparation that all of them share.

use std::ops::Deref;

use tch::Tensor;

use super::{Dtype, Packing, PerInput, Problem, Shape, Timeline};
use crate::{
    Error, Result,
    op::Allocator,
    torch::{self, View},
};

/// An explicit forward and backward. [`Call`] passes tensors that fit its problem, with a batch that is not empty, and
/// all contiguous but the incoming gradients. Memory safety does not rest on that: an implementation checks each tensor
/// as it takes its address.
pub(super) trait Fused: Send + Sync {
    fn forward(&self, call: &Call, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward>;
    fn backward(&self, call: &Call, pass: Backward) -> Result<PerInput<Option<Tensor>>>;

    fn has_backward(&self) -> bool {
        true
    }

    fn dtypes(&self) -> Vec<Dtype> {
        Dtype::ALL.into()
    }

    /// See [`Cell::check_addresses`](super::Cell::check_addresses).
    fn check_addresses(&self, _shape: Shape) -> Result<bool> {
        Ok(false)
    }
}

pub struct Forward {
    pub new_h: Tensor,
    pub new_cell: Tensor,
    /// Four values for each element of `new_h`, in the dtype of sums, if backward is to follow.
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
    pub wanted: PerInput<bool>,
}

#[derive(Clone, Copy)]
pub(super) struct Call<'a> {
    pub problem: Problem,
    /// With one, tensors have no time axis, and `new_cell` is of each row's own last step.
    pub packing: Option<&'a Packing>,
    pub allocator: Option<&'a dyn Allocator>,
    /// Otherwise `d_old_h` and `d_input` may be views of one tensor.
    pub needs_dense_gradients: bool,
}

impl<'a> Call<'a> {
    pub fn new(problem: Problem) -> Self {
        Self { problem, packing: None, allocator: None, needs_dense_gradients: false }
    }

    pub fn timeline(&self) -> Timeline<'a> {
        self.packing.map_or(Timeline::of(self.problem.shape), Packing::timeline)
    }

    /// The sizes of a tensor with `width` values for each row of each step.
    pub fn per_step(&self, width: usize) -> Vec<usize> {
        if self.packing.is_some() { vec![self.timeline().rows(), width] } else { self.problem.shape.per_step(width) }
    }

    pub fn empty(&self, name: &'static str, sizes: &[usize]) -> Result<Tensor> {
        self.empty_of(self.problem.dtype, name, sizes)
    }

    /// In the dtype of sums.
    pub fn empty_wide(&self, name: &'static str, sizes: &[usize]) -> Result<Tensor> {
        self.empty_of(self.problem.dtype.of_sums(), name, sizes)
    }

    pub fn empty_of(&self, dtype: Dtype, name: &'static str, sizes: &[usize]) -> Result<Tensor> {
        let device = self.problem.device;
        let Some(allocator) = self.allocator else { return torch::empty(sizes, dtype.kind(), device) };
        let tensor = allocator.empty(name, sizes, dtype, device)?;
        let view = View::of(&tensor)?;
        if view.sizes() != sizes || !view.is_contiguous() || !view.has_elements_of(dtype.kind(), device) {
            return Err(Error::Invalid(format!(
                "the allocator's `{name}` must be a contiguous {dtype} tensor of shape {sizes:?} on {device:?}"
            )));
        }
        Ok(tensor)
    }

    pub fn empty_outputs(&self, save: bool) -> Result<Forward> {
        let shape = self.problem.shape;
        Ok(Forward {
            new_h: self.empty("new_h", &self.per_step(shape.state))?,
            new_cell: self.empty("new_cell", &[shape.batch, shape.state])?,
            saved: save.then(|| self.empty_wide("saved", &self.per_step(4 * shape.state))).transpose()?,
        })
    }

    pub fn empty_gradients(&self, wanted: PerInput<bool>) -> Result<PerInput<Option<Tensor>>> {
        let mut sizes = self.problem.shape.sizes_per_input();
        if self.packing.is_some() {
            sizes.input = self.per_step(self.problem.shape.features);
        }
        if !self.problem.bias_is_row {
            sizes.bias.remove(0);
        }
        let described = PerInput::GRADIENT_NAMES.zip(sizes.each_ref());
        wanted.zip(described).try_map(|(wanted, (name, sizes))| wanted.then(|| self.empty(name, sizes)).transpose())
    }

    pub fn forward(&self, operation: &dyn Fused, inputs: PerInput<&Tensor>, save: bool) -> Result<Forward> {
        if self.problem.shape.batch == 0 {
            return self.empty_outputs(save);
        }
        let dense = inputs.try_map(Dense::of)?;
        operation.forward(self, dense.each_ref().map(Dense::deref), save)
    }

    pub fn backward(&self, operation: &dyn Fused, pass: Backward) -> Result<PerInput<Option<Tensor>>> {
        let shape = self.problem.shape;
        if shape.batch == 0 {
            let zeroed = |mut gradient: Tensor| Ok(gradient.f_zero_()?);
            return self.empty_gradients(pass.wanted)?.try_map(|gradient| gradient.map(zeroed).transpose());
        }
        self.problem.require_incoming([pass.grad_h, pass.grad_cell], &self.per_step(shape.state))?;
        let dtype = self.problem.dtype;
        let rows = self.timeline().rows();
        let kept = |tensor, elements| Dense::holding(tensor, elements, dtype, self.problem.device);
        let new_h = pass.new_h.map(|new_h| kept(new_h, rows * shape.state)).transpose()?;
        let pass = Backward {
            input: &*kept(pass.input, rows * shape.features)?,
            weights: &*kept(pass.weights, 3 * shape.state * shape.depth())?,
            old_h: &*kept(pass.old_h, shape.batch * shape.state)?,
            saved: &*Dense::holding(pass.saved, rows * 4 * shape.state, dtype.of_sums(), self.problem.device)?,
            new_h: new_h.as_deref(),
            ..pass
        };
        operation.backward(self, pass)
    }
}

/// The error for a tensor that a kernel cannot be given.
#[cold]
pub(super) fn misfit(name: &str) -> Error {
    Error::Invalid(format!("`{name}` does not have the size, dtype, device or layout that the kernels need"))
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
        let view = View::of_usable("a saved tensor", tensor)?;
        if view.sizes().iter().product::<usize>() != elements
            || view.kind() != Some(dtype.kind())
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
