//! A case with its true answers.

use std::cell::LazyCell;

use super::{
    Agreement, Passes,
    compare::{compare, resembles_tf32},
};
use crate::{
    Result,
    op::{Attempt, Case, Coverage, Expected, NamedTensors, Op, Part, Solution, Stop},
};

const TF32_HINT: &str = "\n  Errors of this size come from products in TF32, which `allow_tf32` turns on, and which \
                         Triton's `tl.dot` uses by default. If that is meant, add --tf32.";

pub struct Reference {
    pub case: Case,
    solution: Solution,
}

/// Whose answers are judged, and which of them.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    pub passes: Passes,
    /// The inputs whose gradients were asked for.
    pub wanted: &'a [&'a str],
    pub is_on_gpu: bool,
}

impl Reference {
    pub fn of(op: &dyn Op, case: Case) -> Result<Self> {
        Ok(Self { solution: op.solve(&case)?, case })
    }

    pub fn why_not_judged(&self) -> Option<&str> {
        if let Solution::NotJudged(reason) = &self.solution { Some(reason) } else { None }
    }

    pub fn expected(&self) -> &[Expected] {
        if let Solution::Answers(expected) = &self.solution { expected } else { &[] }
    }

    pub(super) fn without(mut self, is_left_out: impl Fn(&str) -> bool) -> Self {
        if let Solution::Answers(expected) = &mut self.solution {
            expected.retain(|answer| !is_left_out(&answer.name));
        }
        self
    }

    /// Each output, if `passes` has them, and the gradient of each of the `wanted` inputs.
    pub fn asked_for(&self, passes: Passes, wanted: &[&str]) -> impl Iterator<Item = &Expected> {
        self.expected().iter().filter(move |expected| match &expected.part {
            Part::Forward => passes != Passes::Backward,
            Part::Gradient(input) => passes != Passes::Forward && wanted.contains(&input.as_str()),
        })
    }

    /// A verdict on each answer that is [asked for](Self::asked_for).
    pub fn judge(&self, found: &NamedTensors, passes: Passes, wanted: &[&str]) -> Vec<Attempt<Agreement>> {
        self.asked_for(passes, wanted).map(|expected| compare(found.get(&expected.name), expected)).collect()
    }

    /// As [`judge`](Self::judge), but a wrong answer is no fault if the op's own implementation gives the same one.
    /// `own` makes the same call on that.
    pub(super) fn judge_beside(
        &self,
        found: &NamedTensors,
        scope: Scope,
        own: impl FnOnce() -> Option<NamedTensors>,
    ) -> Vec<Attempt<Agreement>> {
        let own = LazyCell::new(own);
        let verdict = |expected: &Expected| {
            let found = found.get(&expected.name);
            let mut fault = match compare(found, expected) {
                Err(Stop::Fault(fault)) => fault,
                other => return other,
            };
            let own = own.as_ref().and_then(|own| own.get(&expected.name));
            if let Some(own) = own.filter(|own| compare(Some(own), expected).is_err()) {
                let as_own = Expected { coverage: Coverage::SharedWithReference, ..expected.with_values(own) };
                if let Ok(agreement) = compare(found, &as_own) {
                    return Ok(agreement);
                }
            }
            if scope.is_on_gpu && found.map_or(Ok(false), |found| resembles_tf32(found, expected))? {
                fault.message += TF32_HINT;
            }
            Err(fault.into())
        };
        self.asked_for(scope.passes, scope.wanted).map(verdict).collect()
    }
}
