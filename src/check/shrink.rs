//! Cuts a failing case down to one that a person can read.

use std::time::{Duration, Instant};

use super::{Case, Rigour, Trial};
use crate::{
    Error, Result,
    cell::{Cell, Shape},
};

const PATIENCE: Duration = Duration::from_secs(3);

/// The smallest corner of the trial's case found to fail too, or else the case itself.
pub fn shrink(trial: &Trial, cell: &Cell) -> Result<Case> {
    let began = Instant::now();
    let fails = |shape| {
        let rigour = if trial.rigour == Rigour::Timing { Rigour::Full } else { trial.rigour };
        let smaller = trial.first.case.cropped(shape).and_then(|case| Trial::new(case, rigour, trial.passes));
        matches!(smaller.and_then(|smaller| smaller.run(cell)), Err(Error::Failed(_)))
    };
    let mut shape = trial.first.case.shape;
    // After a fault a GPU fails every call, and the smallest shape would be blamed for it.
    let is_sound =
        || tch::Tensor::f_ones([1], (tch::Kind::Float, cell.device())).and_then(|one| one.f_double_value(&[0])).is_ok();
    while is_sound()
        && let Some(smaller) = neighbours(shape).take_while(|_| began.elapsed() < PATIENCE).find(|&shape| fails(shape))
    {
        shape = smaller;
    }
    trial.first.case.cropped(shape)
}

/// Smaller shapes, boldest first.
fn neighbours(shape: Shape) -> impl Iterator<Item = Shape> {
    let cuts: [fn(usize) -> usize; 3] =
        [|size| size.min(1), |size| size.div_ceil(2), |size| size - usize::from(size > 1)];
    let along_each_axis = move |cut: fn(usize) -> usize| {
        [
            shape.over(shape.steps.map(cut).filter(|&steps| steps > 1)),
            Shape { batch: cut(shape.batch), ..shape },
            Shape { features: cut(shape.features), ..shape },
            Shape { state: cut(shape.state), ..shape },
        ]
    };
    cuts.into_iter().flat_map(along_each_axis).filter(move |&smaller| smaller != shape)
}
