//! Is it right? Comparison with an op's reference, guarded memory, and finite differences.

mod audit;
mod compare;
mod differences;
mod guard;
mod ledger;
mod perturbation;
mod reference;
mod shrink;
mod stage;
pub mod tolerance;
mod trial;

pub use audit::Audited;
pub use compare::{Agreement, compare, largest_finite, values};
pub use differences::{check_jacobian, check_projections, jacobian_is_affordable};
pub use ledger::Ledger;
pub use perturbation::solve_by_perturbation;
pub use reference::Reference;
pub use shrink::shrink;
pub use trial::{Passed, Passes, Rigour, Trial, when};

use crate::{
    Error, Result,
    op::{Case, Implementation, Mode, Op},
    timing::Workload,
};

/// An implementation that has passed a trial. Timing takes nothing else.
#[derive(Clone, Copy)]
pub struct Verified<'a> {
    implementation: &'a dyn Implementation,
    trial: &'a Trial,
    error: f64,
}

impl<'a> Verified<'a> {
    pub fn new(implementation: &'a dyn Implementation, trial: &'a Trial) -> Result<Self> {
        if trial.rigour < Rigour::Timing || trial.passes == Passes::Backward {
            return Err(Error::Invalid("this trial is too weak to precede a timing".into()));
        }
        let passed = match trial.first_fault(implementation)? {
            Ok(passed) => passed,
            Err(fault) => return Err(Error::Failed(trial.explain(implementation, fault)?.message)),
        };
        if let Some(reason) = passed.why_not_judged() {
            let label = trial.op.label(&trial.first.case);
            return Err(Error::NotJudged(format!("{label} is not judged, and so not timed: {reason}")));
        }
        let error = passed.judged().map(|agreement| agreement.relative_error).fold(0.0, f64::max);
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

    /// Whether its backward has been checked, and so may be timed.
    pub fn has_backward(&self) -> bool {
        self.trial.passes == Passes::Both && self.implementation.has_backward()
    }

    /// Without a backward, it is forward alone in any mode.
    pub fn audited(&self, mode: Mode) -> Result<Audited<'a>> {
        let mode = if mode.has_backward() && !self.has_backward() { Mode::NoGrad } else { mode };
        Audited::new(self.implementation, self.trial.op.signature(), self.case(), self.trial.known_sets(mode)?, mode)
    }

    pub fn workload(&self, mode: Mode) -> Result<Box<dyn Workload + 'a>> {
        Ok(Box::new(self.audited(mode)?))
    }

    /// Catches an implementation that stopped being right while it was timed.
    pub fn check_again(&self) -> Result<()> {
        self.trial.run(self.implementation).map(drop).map_err(when("after timing"))
    }
}
