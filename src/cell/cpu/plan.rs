//! Chooses a kernel and a division of work from the shape, where the settings do not.

use std::ops::Range;

use fearless_simd::Simd;

use super::{
    gemm::Blocking,
    simd::{Real, has_many_registers, lanes},
};
use crate::{
    Result,
    cell::{Parameter, Settings, Shape},
    torch,
};

/// The multiply-adds that a thread must get, to save more time than it takes to start it.
const WORK_PER_THREAD: usize = 100_000;
/// From this batch on, packing the weights into panels saves more time than it takes.
const PANELS_FROM_BATCH: usize = 32;
/// Below this batch, packing the batch is faster than packing the weights.
const LANES_BELOW_BATCH: usize = 128;
/// A panel of greater S+F does not fit in L2.
const MOST_PANEL_DEPTH: usize = 8192;
/// Weights up to this many elements fit in every thread's L2 at once.
const SHARED_WEIGHTS: usize = 1 << 17;
/// From this batch and this many weights on, libtorch's GEMMs are at least as fast as ours in backward.
const LIBRARY_FROM_BATCH: usize = 128;
const LIBRARY_FROM_WEIGHTS: usize = 1 << 21;
const DEFAULT_BLOCKING: Blocking = Blocking { kc: 128, nc: 768, pack_from_m: 32 };

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Plan {
    /// Our own kernels. For one step forward, that is one of the next three.
    Fused,
    Dot,
    Lanes,
    Panels,
    /// libtorch's GEMM, and our pointwise pass.
    Library,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Axis {
    /// Batch rows are independent, so threads never wait for each other, but each reads all the weights.
    Rows,
    /// Each thread reads only its own state columns' weights, but all wait for each other after every step.
    Columns,
}

const PLANS: [(&str, Option<Plan>); 6] = [
    ("auto", None),
    ("library", Some(Plan::Library)),
    ("fused", Some(Plan::Fused)),
    ("dot", Some(Plan::Dot)),
    ("lanes", Some(Plan::Lanes)),
    ("panels", Some(Plan::Panels)),
];
const BACKWARD_PLANS: &[(&str, Option<Plan>)] = PLANS.split_at(3).0;
const AXES: [(&str, Option<Axis>); 3] = [("auto", None), ("rows", Some(Axis::Rows)), ("columns", Some(Axis::Columns))];

/// What `tune cpp` searches.
pub fn parameters() -> Vec<Parameter> {
    let most = torch::threads();
    let threads = || ["auto".into()].into_iter().chain((0..=most.ilog2()).map(|power| (1 << power).to_string()));
    let axes = AXES.map(|axis| axis.0);
    vec![
        Parameter::new("FORWARD_PLAN", ["auto", "dot", "lanes", "panels", "library"]),
        Parameter::new("FORWARD_SPLIT", axes),
        Parameter::new("FORWARD_THREADS", threads()),
        Parameter::new("BACKWARD_PLAN", BACKWARD_PLANS.iter().map(|plan| plan.0)),
        Parameter::new("BACKWARD_SPLIT", axes),
        Parameter::new("BACKWARD_THREADS", threads()),
        Parameter::new("BACKWARD_DEPTH_BLOCK", [DEFAULT_BLOCKING.kc, 64, 256]),
        Parameter::new("BACKWARD_COLUMN_BLOCK", [DEFAULT_BLOCKING.nc, 192, 384]),
    ]
}

pub fn blocking(settings: &Settings) -> Result<Blocking> {
    let size =
        |name, default| Ok::<_, crate::Error>(settings.number(name, 1..=4096)?.map_or(default, |size| size as usize));
    let kc = size("BACKWARD_DEPTH_BLOCK", DEFAULT_BLOCKING.kc)?;
    Ok(Blocking { kc, nc: size("BACKWARD_COLUMN_BLOCK", DEFAULT_BLOCKING.nc)?, ..DEFAULT_BLOCKING })
}

fn is_large(shape: Shape) -> bool {
    shape.batch >= LIBRARY_FROM_BATCH && 3 * shape.state * shape.depth() >= LIBRARY_FROM_WEIGHTS
}

#[derive(Clone, Copy)]
pub enum Direction {
    Forward,
    Backward,
}

/// One pass's settings. What is absent is chosen by shape.
pub struct Planner {
    plan: Option<Plan>,
    axis: Option<Axis>,
    threads: Option<usize>,
}

impl Planner {
    pub fn new(settings: &Settings, direction: Direction) -> Result<Self> {
        let (pass, plans) = match direction {
            Direction::Forward => ("FORWARD", &PLANS[..]),
            Direction::Backward => ("BACKWARD", BACKWARD_PLANS),
        };
        Ok(Self {
            plan: settings.choice(&format!("{pass}_PLAN"), plans)?,
            axis: settings.choice(&format!("{pass}_SPLIT"), &AXES)?,
            threads: settings.number(&format!("{pass}_THREADS"), 1..=1024)?.map(|threads| threads as usize),
        })
    }

    pub fn forward_plan<T: Real, S: Simd>(&self, shape: Shape) -> Plan {
        let fits_a_panel = shape.depth() <= MOST_PANEL_DEPTH;
        // With 32 registers, `Dot` and `Panels` use larger tiles. `Lanes` does not, and so loses its lead.
        let suits_lanes = !has_many_registers::<S>() && (lanes::<T, S>()..LANES_BELOW_BATCH).contains(&shape.batch);
        match self.plan {
            None if is_large(shape) && !fits_a_panel => Plan::Library,
            None | Some(Plan::Fused) if suits_lanes && fits_a_panel => Plan::Lanes,
            None | Some(Plan::Fused) if shape.batch >= PANELS_FROM_BATCH && fits_a_panel => Plan::Panels,
            None | Some(Plan::Fused) => Plan::Dot,
            Some(plan) => plan,
        }
    }

    pub fn backward_plan(&self, shape: Shape) -> Plan {
        self.plan.unwrap_or(if is_large(shape) { Plan::Library } else { Plan::Fused })
    }

    pub fn split(&self, shape: Shape, lanes: usize) -> Split {
        let weights = 3 * shape.state * shape.depth();
        let threads =
            self.threads.unwrap_or_else(|| (shape.batch * weights / WORK_PER_THREAD).clamp(1, torch::threads()));
        let vectors = shape.state.div_ceil(lanes);
        let rows_suit_a_sequence = shape.step_count() > 1 && weights <= SHARED_WEIGHTS && shape.batch >= 4 * threads;
        let by_rows = threads == 1
            || rows_suit_a_sequence
            || (vectors < 2 * threads && shape.batch > vectors)
            || shape.batch >= weights;
        match self.axis.unwrap_or(if by_rows { Axis::Rows } else { Axis::Columns }) {
            Axis::Rows => Split { axis: Axis::Rows, parts: threads },
            Axis::Columns => Split { axis: Axis::Columns, parts: threads.min(vectors) },
        }
    }
}

/// A division of one step among threads. By columns, no part is empty.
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

    /// A part's batch rows and state columns.
    pub fn share(self, part: usize, shape: Shape, lanes: usize) -> (Range<usize>, Range<usize>) {
        match self.axis {
            Axis::Rows => (self.rows(part, shape.batch), 0..shape.state),
            Axis::Columns => (0..shape.batch, self.columns(part, shape.state, lanes)),
        }
    }

    /// Calls `step(time, part)`, with a barrier between steps only if threads share rows.
    pub fn through_time(self, times: impl Iterator<Item = usize> + Clone + Sync, step: impl Fn(usize, usize) + Sync) {
        match self.axis {
            Axis::Rows => torch::parallel(self.parts, |part| times.clone().for_each(|time| step(time, part))),
            Axis::Columns => times.for_each(|time| torch::parallel(self.parts, |part| step(time, part))),
        }
    }
}
