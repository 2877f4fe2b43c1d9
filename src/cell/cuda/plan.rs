//! Whether a step is faster in one fused launch, or with cuBLAS's products.
//!
//! The bounds are where the two plans' estimates cross, by `profile --card NAME --plan PLAN`. `tune cuda` measures
//! both on a card.

use super::geometry::Direction;
use crate::{
    cell::{Dtype, Shape},
    gpu::Limits,
};

/// A thread of the fused backward sums over the whole batch alone.
const MOST_FUSED_BATCH: usize = 48;

/// The most multiply-adds of a fused step, in thousands for each multiprocessor.
struct Crossover {
    forward: usize,
    forward_in_16_bits: usize,
    backward: usize,
    backward_in_16_bits: usize,
}

const T4: Crossover = Crossover { forward: 145, forward_in_16_bits: 490, backward: 60, backward_in_16_bits: 40 };
const A100: Crossover = Crossover { forward: 210, forward_in_16_bits: 800, backward: 85, backward_in_16_bits: 38 };
const RTX_3090: Crossover = Crossover { forward: 75, forward_in_16_bits: 330, backward: 48, backward_in_16_bits: 40 };
const H100: Crossover = Crossover { forward: 220, forward_in_16_bits: 930, backward: 53, backward_in_16_bits: 58 };

pub fn is_library_faster(shape: Shape, dtype: Dtype, direction: Direction, limits: Limits) -> bool {
    let like = match limits.architecture {
        ..80 => T4,
        80 => A100,
        90..110 => H100,
        _ => RTX_3090,
    };
    let thousands = match (direction, dtype.is_16_bit()) {
        (Direction::Forward, false) => like.forward,
        (Direction::Forward, true) => like.forward_in_16_bits,
        (Direction::Backward, false) => like.backward,
        (Direction::Backward, true) => like.backward_in_16_bits,
    };
    let most = 1000 * thousands * limits.multiprocessors as usize;
    let multiply_adds = |step: Shape| (3 * step.state).saturating_mul(step.batch).saturating_mul(step.depth());
    match shape.steps {
        // Its steps have no input and no gradient of the weights, so a fused one saves one launch, and not two.
        Some(_) => multiply_adds(shape.of_recurrence()) > most / 2,
        None => multiply_adds(shape) > most || (direction == Direction::Backward && shape.batch > MOST_FUSED_BATCH),
    }
}
