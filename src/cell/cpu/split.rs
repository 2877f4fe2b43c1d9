//! How threads share a step.

use std::ops::Range;

use super::threads::parallel;
use crate::cell::Shape;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Axis {
    /// Batch rows are independent, so threads never wait for each other, but each reads all the weights.
    Rows,
    /// Each thread reads only its own state columns' weights, but all wait for each other after every step.
    Columns,
}

#[derive(Debug, Clone, Copy)]
pub struct Split {
    pub axis: Axis,
    pub parts: usize,
}

impl Split {
    pub fn rows(self, part: usize, rows: usize) -> Range<usize> {
        rows * part / self.parts..rows * (part + 1) / self.parts
    }

    /// Whole vectors, but for the last.
    pub fn columns(self, part: usize, columns: usize, lanes: usize) -> Range<usize> {
        let vectors = self.rows(part, columns.div_ceil(lanes));
        vectors.start * lanes..columns.min(vectors.end * lanes)
    }

    /// A part's batch rows and state columns. It may have none.
    pub fn share(self, part: usize, shape: Shape, lanes: usize) -> (Range<usize>, Range<usize>) {
        match self.axis {
            Axis::Rows => (self.rows(part, shape.batch), 0..shape.state),
            Axis::Columns => (0..shape.batch, self.columns(part, shape.state, lanes)),
        }
    }

    /// Calls `step(time, part)`, with a barrier between steps only if threads share rows.
    pub fn through_time(self, steps: usize, step: impl Fn(usize, usize) + Sync) {
        match self.axis {
            Axis::Rows => parallel(self.parts, |part| (0..steps).for_each(|time| step(time, part))),
            Axis::Columns => (0..steps).for_each(|time| parallel(self.parts, |part| step(time, part))),
        }
    }
}
