//! A case with its true answers.

use super::{Agreement, Passes, compare::compare};
use crate::{
    Result,
    op::{Attempt, Case, Expected, NamedTensors, Op, Part, Solution},
};

pub struct Reference {
    pub case: Case,
    solution: Solution,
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

    /// A verdict on each output, if `passes` has them, and on the gradient of each of the `wanted` inputs.
    pub fn judge(&self, found: &NamedTensors, passes: Passes, wanted: &[&str]) -> Vec<Attempt<Agreement>> {
        let is_judged = |expected: &&Expected| match &expected.part {
            Part::Forward => passes != Passes::Backward,
            Part::Gradient(input) => wanted.contains(&input.as_str()),
        };
        self.expected().iter().filter(is_judged).map(|expected| compare(found.get(&expected.name), expected)).collect()
    }
}
