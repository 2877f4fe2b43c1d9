//! Chooses kernels, block sizes and a division of work from the shape, the vector width and the size of L2.

use std::sync::LazyLock;

use super::{
    kernels::{
        batch_lanes,
        gates::{GATES, SLOPES},
        gemm::Blocking,
        simd::{Real, Simd, lanes},
    },
    split::{Axis, Split},
};
use crate::{
    cell::{Dtype, Problem, Shape},
    torch,
};

/// The multiply-adds that a thread must get, to save more time than it takes to start it.
const WORK_PER_THREAD: usize = 200_000;
/// A load of a weight takes as long as this many multiply-adds.
const LOAD_WORK: usize = 4;
/// And the gate maths of an element.
const GATE_WORK: usize = 186;
/// The multiply-adds of a step from which libtorch's bf16 GEMM is the faster, counting at least 16 rows.
const LIBRARY_BF16_FROM: usize = 1 << 23;
/// With fewer batch rows the work is bound by memory, and the CPU's own prefetcher does better than ours.
const PREFETCH_FROM_BATCH: usize = 5;
/// How a block of B is cut.
#[derive(Clone, Copy)]
struct BlockSize {
    /// Of one row of A.
    kc_bytes: usize,
    sixteenths_of_l2: usize,
}

/// Where the next block is prefetched, it needs room too.
const fn block_sizes<S: Simd>() -> [BlockSize; 2] {
    if S::OUTRUNS_MEMORY {
        [BlockSize { kc_bytes: 2048, sixteenths_of_l2: 6 }, BlockSize { kc_bytes: 2048, sixteenths_of_l2: 8 }]
    } else {
        [BlockSize { kc_bytes: 1536, sixteenths_of_l2: 9 }, BlockSize { kc_bytes: 2048, sixteenths_of_l2: 10 }]
    }
}

const LANES_KC: usize = 512;
/// From this many rows, transposing the weights costs less than transposing the batch and its sums.
const PANELS_FROM_ROWS: usize = 200;
/// From this depth, [`Method::Dot`]'s sums across lanes cost less than lanes that are left empty.
const DOT_FROM_DEPTH: usize = 512;
/// The rows that each thread must get for a step to be split by rows.
const ROWS_PER_THREAD: usize = 32;
/// Weights of up to so many times the size of L2 are read about as fast by every thread as by one each.
const NEAR_L2S: usize = 3;
/// The rows that hide a thread's reading of that size of weights.
const ROWS_FOR_EACH_L2: usize = 6;
/// For systems that do not report it.
const USUAL_L2_BYTES: usize = 512 << 10;

static L2_BYTES: LazyLock<usize> = LazyLock::new(|| {
    // SAFETY: it only reads a number.
    let reported = unsafe { libc::sysconf(libc::_SC_LEVEL2_CACHE_SIZE) };
    if reported > 0 { (reported as usize).clamp(256 << 10, 2 << 20) } else { USUAL_L2_BYTES }
});

/// libtorch's bf16 GEMM has the CPU's dot-product instructions.
pub fn library_is_faster(Problem { shape, dtype, .. }: Problem) -> bool {
    let weights = GATES * shape.state * shape.depth();
    dtype == Dtype::Bf16 && has_bf16_products() && weights * shape.batch.max(16) >= LIBRARY_BF16_FROM
}

fn has_bf16_products() -> bool {
    #[cfg(target_arch = "x86_64")]
    return is_x86_feature_detected!("avx512bf16");
    #[cfg(not(target_arch = "x86_64"))]
    false
}

/// The kernel of one step forward.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Method {
    Dot,
    Lanes,
    Panels,
}

/// One pass's settings. What is absent is chosen here.
#[derive(Debug, Clone, Copy, Default)]
pub struct Forced {
    pub method: Option<Method>,
    pub axis: Option<Axis>,
    pub threads: Option<usize>,
    pub kc: Option<usize>,
    pub nc: Option<usize>,
}

#[derive(Debug, Clone, Copy)]
pub struct ForwardPlan {
    pub method: Method,
    pub split: Split,
    pub blocking: Blocking,
    /// Whether a sequence multiplies the input of all steps first, so that a step reads only the recurrent weights.
    pub projects: bool,
}

/// What each thread has of the backward pass.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Sharing {
    /// Batch rows, `chunk_rows` at a time, and a copy of the parameters' gradients to sum into.
    Rows { chunk_rows: usize },
    /// The rows of weights that it had in forward, and a copy of the inputs' gradients to sum into. It is for one step.
    Gates,
    /// A part of each gradient.
    Gradients,
}

#[derive(Debug, Clone, Copy)]
pub struct BackwardPlan {
    pub sharing: Sharing,
    pub split: Split,
    pub blocking: Blocking,
}

pub struct Planner {
    shape: Shape,
    forced: Forced,
    threads: usize,
    lanes: usize,
    /// The most batch rows in a micro-panel of [`Method::Lanes`].
    lanes_height: usize,
    element_bytes: usize,
    forward_block: BlockSize,
    backward_block: BlockSize,
    outruns_memory: bool,
    /// In elements, as is `weights`.
    l2: usize,
    weights: usize,
}

impl Planner {
    pub fn new<T: Real, S: Simd>(shape: Shape, forced: Forced) -> Self {
        let lanes = lanes::<T, S>();
        let weights = GATES * shape.state * shape.depth();
        let step_work = weights * shape.batch.max(LOAD_WORK) + GATE_WORK * shape.batch * shape.state.max(lanes);
        let work = if shape.batch > 1 { step_work * shape.step_count() } else { step_work };
        let threads = forced.threads.unwrap_or_else(|| (work / WORK_PER_THREAD).clamp(1, torch::threads()));
        let element_bytes = size_of::<T>();
        let lanes_height = batch_lanes::most_vectors::<S>() * lanes;
        let [forward_block, backward_block] = block_sizes::<S>();
        Self {
            shape,
            forced,
            threads,
            lanes,
            lanes_height,
            element_bytes,
            forward_block,
            backward_block,
            outruns_memory: S::OUTRUNS_MEMORY,
            l2: *L2_BYTES / element_bytes,
            weights,
        }
    }

    fn streams(&self) -> bool {
        let per_row = self.shape.depth() + (SLOPES + GATES) * self.shape.state;
        let elements = self.weights + self.shape.rows() * per_row;
        self.shape.batch >= PREFETCH_FROM_BATCH && elements > self.threads * self.l2
    }

    fn blocking(&self, kc: usize, block: usize) -> Blocking {
        let kc = self.forced.kc.unwrap_or(kc);
        let block_bytes = block * self.element_bytes;
        Blocking { kc, nc: self.forced.nc, block_bytes, streams: self.streams() }
    }

    fn blocking_of(&self, size: BlockSize) -> Blocking {
        self.blocking(size.kc_bytes / self.element_bytes, self.l2 * size.sixteenths_of_l2 / 16)
    }

    /// Whether the state's vectors divide among the threads better than the batch's rows.
    fn columns_divide(&self) -> bool {
        let vectors = self.shape.state.div_ceil(self.lanes);
        let largest_share = |count: usize| count.div_ceil(self.threads) as f32 / count as f32;
        largest_share(vectors) <= 1.15 * largest_share(self.shape.batch.div_ceil(4))
    }

    /// Whether reading all the weights from L3 at every step costs a thread less than waiting for the others would.
    fn rows_hide_the_weights(&self) -> bool {
        let sizes_of_l2 = self.weights.div_ceil(self.l2);
        !self.outruns_memory
            && sizes_of_l2 <= NEAR_L2S
            && self.shape.batch >= self.threads * ROWS_FOR_EACH_L2 * sizes_of_l2
    }

    pub fn forward(&self) -> ForwardPlan {
        let Self { shape, threads, lanes, l2, weights, .. } = *self;
        // By rows, each thread reads all the weights. That costs little if they are prefetched, near, or the lesser part.
        let reads_cheaply = self.outruns_memory || weights <= NEAR_L2S * l2 || shape.batch >= GATES * shape.state;
        let suits_rows = match shape.step_count() {
            1 => shape.batch >= threads * ROWS_PER_THREAD && reads_cheaply,
            _ => (weights <= l2 && shape.batch >= threads * 3) || self.rows_hide_the_weights(),
        };
        let by_rows = threads == 1 || suits_rows || !self.columns_divide();
        let axis = self.forced.axis.unwrap_or(if by_rows { Axis::Rows } else { Axis::Columns });
        let rows = if axis == Axis::Rows { shape.batch.div_ceil(threads) } else { shape.batch };
        let batch_fits = shape.depth() * rows.min(self.lanes_height) <= l2 * 5 / 8;
        let wastes_lanes = 7 * rows < 6 * rows.next_multiple_of(lanes);
        let method = self.forced.method.unwrap_or(match rows {
            _ if 4 * rows < 3 * lanes => Method::Dot,
            _ if wastes_lanes && shape.depth() >= DOT_FROM_DEPTH && weights <= threads * l2 => Method::Dot,
            _ if batch_fits && rows < shape.depth().min(PANELS_FROM_ROWS) => Method::Lanes,
            _ if batch_fits && rows < shape.depth() && !reads_cheaply => Method::Lanes,
            _ => Method::Panels,
        });
        let blocking = match method {
            Method::Lanes if shape.step_count() == 1 => self.blocking(LANES_KC, l2 / 2),
            _ => self.blocking_of(self.forward_block),
        };
        // It pays while a step has too few rows to hide its reading of the weights.
        let projects = shape.features > 0 && rows < if weights <= l2 / 2 { 6 } else { 32 };
        ForwardPlan { method, split: Split { axis, parts: threads }, blocking, projects }
    }

    pub fn backward(&self) -> BackwardPlan {
        let Self { shape, threads, lanes, l2, weights, .. } = *self;
        let is_sequence = shape.step_count() > 1;
        let batch_divides = threads == 1 || shape.batch >= 3 * threads || (is_sequence && !self.columns_divide());
        let suits_rows = (weights <= l2 / 2 && batch_divides && shape.rows() >= threads * ROWS_PER_THREAD)
            || (is_sequence && self.rows_hide_the_weights());
        let axis = self.forced.axis.unwrap_or(if suits_rows { Axis::Rows } else { Axis::Columns });
        let vectors = shape.state.div_ceil(lanes);
        // Its reduction is only worth it where each thread cannot keep all the weights.
        let suits_gates = !is_sequence && weights > l2 / 2 && shape.batch * shape.depth() <= l2 / 8;
        let (sharing, parts) = match axis {
            Axis::Rows => {
                let chunk_rows = (l2 / 8 / (GATES * shape.state + shape.depth())).clamp(32, 128);
                (Sharing::Rows { chunk_rows }, threads.min(shape.batch))
            }
            Axis::Columns if suits_gates && (2..=vectors).contains(&threads) && self.columns_divide() => {
                (Sharing::Gates, threads)
            }
            Axis::Columns => (Sharing::Gradients, threads),
        };
        let blocking = self.blocking_of(self.backward_block);
        BackwardPlan { sharing, split: Split { axis, parts }, blocking }
    }
}
