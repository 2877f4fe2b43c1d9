//! A tensor, or one step of a sequence's tensor.

use tch::Tensor;

use super::misfit;
use crate::{Result, torch::View};

/// Kernels need only its address, so a step is not made a tensor until libtorch is to work on it.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    whole: &'a Tensor,
    step: Option<usize>,
}

impl<'a> From<&'a Tensor> for Slab<'a> {
    fn from(whole: &'a Tensor) -> Self {
        Self { whole, step: None }
    }
}

impl Slab<'_> {
    /// Of a `[T, B, N]` tensor.
    pub fn at(self, step: usize) -> Self {
        Self { step: Some(step), ..self }
    }

    pub fn view(self, name: &str) -> Result<View> {
        let whole = View::of(self.whole)?;
        self.step.map_or(Some(whole), |step| whole.step(step)).ok_or_else(|| misfit(name))
    }

    /// It shares the memory.
    pub fn tensor(self) -> Result<Tensor> {
        Ok(self.step.map_or_else(|| Ok(self.whole.shallow_clone()), |step| self.whole.f_select(0, step as i64))?)
    }

    pub fn tensor_if_any(slab: Option<Self>) -> Result<Option<Tensor>> {
        slab.map(Self::tensor).transpose()
    }
}
