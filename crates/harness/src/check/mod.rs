//! Is it right? Comparison with an op's reference, guarded memory, and finite differences.

mod compare;
mod differences;
mod guard;
mod reference;
mod shrink;
mod stage;
mod tolerance;
mod trial;

pub use compare::{Agreement, compare, largest_finite, values};
pub use differences::{check_jacobian, check_projections, jacobian_is_affordable};
pub use reference::Reference;
pub use shrink::shrink;
pub use tolerance::solve_by_perturbation;
pub use trial::{Passed, Passes, Rigour, Trial, when};

use crate::{
    Error, Result,
    op::{Case, Implementation, Mode, Op},
    timing::Workload,
};

/// An implementation that has passed a trial. Timing takes nothing else.
pub struct Verified<'a> {
    implementation: &'a dyn Implementation,
    trial: &'a Trial,
    error: f64,
}

impl<'a> Verified<'a> {
    pub fn new(implementation: &'a dyn Implementation, trial: &'a Trial) -> Result<Self> {
        if trial.rigour < Rigour::Timing || trial.passes != Passes::Both {
            return Err(Error::Invalid("this trial is too weak to precede a timing".into()));
        }
        let passed = match trial.first_fault(implementation)? {
            Ok(passed) => passed,
            Err(fault) => return Err(Error::Failed(trial.blame_approximations(implementation, fault)?.message)),
        };
        if let Some(reason) = passed.why_not_judged() {
            return Err(Error::Invalid(format!("{} is not judged, and so not timed: {reason}", trial.first.case)));
        }
        let error = passed.judged().map(Agreement::relative_error).fold(0.0, f64::max);
        Ok(Self { implementation, trial, error })
    }

    pub fn implementation(&self) -> &'a dyn Implementation {
        self.implementation
    }

    pub fn op(&self) -> &'a dyn Op {
        &*self.trial.op
    }

    pub fn case(&self) -> &'a Case {
        &self.trial.first.case
    }

    /// The largest error over all tensors, each relative to its largest value.
    pub fn error(&self) -> f64 {
        self.error
    }

    pub fn workload(&self, mode: Mode) -> Result<Box<dyn Workload + 'a>> {
        self.implementation.workload(self.case(), mode)
    }

    /// Catches an implementation that stopped being right while it was timed.
    pub fn check_again(&self) -> Result<()> {
        self.trial.run(self.implementation).map(drop).map_err(when("after timing"))
    }
}
