//! Cuts a failing case down to one that a person can read.

use std::time::{Duration, Instant};

use super::{Rigour, Trial};
use crate::{
    Error, Result,
    op::{Case, Dimensions, Implementation},
};

const BUDGET: Duration = Duration::from_secs(3);

/// The smallest corner of the trial's case found to fail too, or else the case itself.
pub fn shrink(trial: &Trial, implementation: &dyn Implementation) -> Result<Case> {
    let began = Instant::now();
    let op = &trial.op;
    let case = &trial.first.case;
    let fails = |dimensions: &Dimensions| {
        let rigour = if trial.rigour == Rigour::Timing { Rigour::Full } else { trial.rigour };
        let smaller = op.crop(case, dimensions).and_then(|case| Trial::new(op.clone(), case, rigour, trial.passes));
        matches!(smaller.and_then(|smaller| smaller.run(implementation)), Err(Error::Failed(_)))
    };
    let mut dimensions = case.dimensions.clone();
    // After a fault a GPU fails every call, and the smallest shape would be blamed for it.
    let may_go_on = || began.elapsed() < BUDGET && implementation.why_lost().is_none();
    while let Some(smaller) = op.smaller(&dimensions).into_iter().take_while(|_| may_go_on()).find(fails) {
        dimensions = smaller;
    }
    op.crop(case, &dimensions)
}
