//! Which rows belong to each step, in a tensor that holds all steps.

use std::ops::Range;

use tch::{Device, Kind, Tensor};

use super::Shape;
use crate::{Error, Result};

/// Sequences of different lengths, as in PyTorch's `PackedSequence`: sorted longest first, and stored step after step
/// with no padding.
#[derive(Debug)]
pub(super) struct Packing {
    /// Each step's first row, and then the number of rows. No step is empty, or has more rows than the one before.
    starts: Vec<usize>,
}

impl Packing {
    /// `batch_sizes` has the number of rows of each step.
    pub fn new(batch_sizes: &Tensor) -> Result<Self> {
        let invalid = |fault: String| Error::Invalid(format!("`batch_sizes` {fault}"));
        let kind = batch_sizes.f_kind()?;
        let device = batch_sizes.device();
        let sizes = batch_sizes.size();
        if kind != Kind::Int64 || device != Device::Cpu || !matches!(sizes[..], [(1..)]) {
            return Err(invalid(format!(
                "is {kind:?} of shape {sizes:?} on {device:?}; expected Int64 of shape [T] on the CPU, with T at least 1"
            )));
        }
        let mut starts = vec![0];
        let mut start = 0usize;
        let mut most = i64::MAX;
        for (time, batch) in Vec::<i64>::try_from(batch_sizes)?.into_iter().enumerate() {
            if !(1..=most).contains(&batch) {
                return Err(invalid(format!("has {batch} at step {time}; expected positive sizes that never grow")));
            }
            (start, most) = (start.saturating_add(batch as usize), batch);
            starts.push(start);
        }
        Ok(Self { starts })
    }

    pub fn timeline(&self) -> Timeline<'_> {
        Timeline { batch: self.starts[1], steps: self.starts.len() - 1, starts: Some(&self.starts) }
    }
}

#[derive(Debug, Clone, Copy)]
pub(super) struct Timeline<'a> {
    pub batch: usize,
    pub steps: usize,
    /// Those of a [`Packing`]. Without them, every step has the whole batch.
    starts: Option<&'a [usize]>,
}

impl Timeline<'_> {
    pub fn of(shape: Shape) -> Self {
        Self { batch: shape.batch, steps: shape.step_count(), starts: None }
    }

    pub fn is_packed(self) -> bool {
        self.starts.is_some()
    }

    pub fn first_row(self, time: usize) -> usize {
        self.starts.map_or(time * self.batch, |starts| starts[time])
    }

    /// Over all steps.
    pub fn rows(self) -> usize {
        self.first_row(self.steps)
    }

    pub fn batch_at(self, time: usize) -> usize {
        self.first_row(time + 1) - self.first_row(time)
    }

    /// Those of some batch rows whose sequences have not ended before this step.
    pub fn running(self, rows: &Range<usize>, time: usize) -> Range<usize> {
        rows.start..rows.end.min(self.batch_at(time)).max(rows.start)
    }

    /// The number of steps of one batch row.
    pub fn length(self, row: usize) -> usize {
        (1..=self.steps).rfind(|&length| row < self.batch_at(length - 1)).unwrap_or(0)
    }
}
