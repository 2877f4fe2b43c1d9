//! Is it right? Comparison with f64 autograd, finite differences, and the suite of cases.

mod answers;
mod case;
mod compare;
mod differences;
mod failure;
mod guard;
mod reference;
mod shrink;
mod suite;
mod trial;

pub use answers::Answers;
pub use case::{Case, Random, Values, memory_needed};
pub use compare::{Agreement, compare, values};
pub use differences::{check_jacobian, check_projections, jacobian_is_affordable};
pub use failure::{Defect, Failure};
pub use reference::Reference;
pub use shrink::shrink;
pub use suite::{HUGE_SHAPES, Recipe, suite};
pub use trial::{Passes, Rigour, Trial, when};

use crate::{Error, Result, cell::Cell};

/// An implementation that has passed a trial. Timing takes nothing else.
pub struct Verified<'a> {
    cell: &'a Cell,
    trial: &'a Trial,
    error: f64,
}

impl<'a> Verified<'a> {
    pub fn new(cell: &'a Cell, trial: &'a Trial) -> Result<Self> {
        if trial.rigour < Rigour::Timing || trial.passes != Passes::Both {
            return Err(Error::Invalid("this trial is too weak to precede a timing".into()));
        }
        let agreements = match trial.first_failure(cell)? {
            Ok(agreements) => agreements,
            Err(failure) => return Err(Error::Failed(trial.blame_approximations(cell, failure)?.message)),
        };
        let error = agreements.iter().map(Agreement::relative_error).fold(0.0, f64::max);
        Ok(Self { cell, trial, error })
    }

    pub fn cell(&self) -> &'a Cell {
        self.cell
    }

    pub fn case(&self) -> &'a Case {
        &self.trial.first.case
    }

    /// The largest error over all tensors, each relative to its largest value.
    pub fn error(&self) -> f64 {
        self.error
    }

    /// Catches an implementation that stopped being right while it was timed.
    pub fn check_again(&self) -> Result<()> {
        self.trial.run(self.cell).map(drop).map_err(when("after timing"))
    }
}
