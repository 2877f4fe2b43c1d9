//! A tensor, or one step of a sequence's tensor, or some rows of either.

use tch::Tensor;

use super::{Timeline, misfit};
use crate::{Result, torch::View};

/// Kernels need only its address, so a step is not made a tensor until libtorch is to work on it.
#[derive(Clone, Copy)]
pub struct Slab<'a> {
    whole: &'a Tensor,
    step: Option<usize>,
    /// The first, and their number.
    rows: Option<(usize, usize)>,
}

impl<'a> From<&'a Tensor> for Slab<'a> {
    fn from(whole: &'a Tensor) -> Self {
        Self { whole, step: None, rows: None }
    }
}

impl Slab<'_> {
    /// Of a `[T, B, N]` tensor.
    pub fn at(self, step: usize) -> Self {
        Self { step: Some(step), ..self }
    }

    /// One step of a tensor that has all of a timeline's.
    pub(super) fn during(self, timeline: Timeline, time: usize) -> Self {
        if !timeline.is_packed() {
            return self.at(time);
        }
        Self { rows: Some((timeline.first_row(time), timeline.batch_at(time))), ..self }
    }

    pub fn first_rows(self, count: usize) -> Self {
        Self { rows: Some((self.rows.map_or(0, |(first, _)| first), count)), ..self }
    }

    pub fn view(self, name: &str) -> Result<View> {
        let whole = View::of(self.whole)?;
        let step = self.step.map_or(Some(whole), |step| whole.step(step));
        self.rows.map_or(step, |(first, count)| step?.rows(first, count)).ok_or_else(|| misfit(name))
    }

    /// It shares the memory.
    pub fn tensor(self) -> Result<Tensor> {
        let step =
            self.step.map_or_else(|| Ok(self.whole.shallow_clone()), |step| self.whole.f_select(0, step as i64))?;
        Ok(match self.rows {
            Some((first, count)) => step.f_narrow(0, first as i64, count as i64)?,
            None => step,
        })
    }

    pub fn tensor_if_any(slab: Option<Self>) -> Result<Option<Tensor>> {
        slab.map(Self::tensor).transpose()
    }
}
