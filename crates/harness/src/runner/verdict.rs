//! What an examination has found of one implementation.

use tch::Kind;

use crate::{
    Error, Result,
    op::{Case, Dimensions, Fault},
};

#[derive(Debug, Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Ok,
    Failed,
    #[serde(rename = "not judged")]
    NotJudged,
    /// Only of a case: the implementation raised an exception where it may.
    Refused,
}

#[derive(Debug, Clone)]
pub struct Verdict {
    pub name: String,
    /// One for each defect.
    pub failures: Vec<Failure>,
    /// Its fault has ended its device or its process.
    pub has_stopped_the_rest: bool,
    pub why_not_judged: Option<String>,
    pub cases: Vec<CaseReport>,
    /// As a share of the tolerance.
    pub largest_error: f64,
    pub is_emulated: bool,
    pub has_backward: bool,
    /// The user's own kernels that ran, where that can be known.
    pub kernels: Option<Vec<String>>,
    /// What its pass does not cover.
    pub caveats: Vec<String>,
}

impl Verdict {
    pub fn outcome(&self) -> Outcome {
        match self.why_not_judged {
            _ if self.has_failed() => Outcome::Failed,
            Some(_) => Outcome::NotJudged,
            None => Outcome::Ok,
        }
    }

    pub fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn cases_passed(&self) -> usize {
        self.cases.iter().filter(|case| case.outcome == Outcome::Ok).count()
    }
}

#[derive(Debug, Clone)]
pub struct Failure {
    /// Of the first case that showed it.
    pub label: String,
    pub fault: Fault,
    /// How many calls showed it.
    pub count: usize,
}

#[derive(Debug, Clone)]
pub struct CaseReport {
    pub label: String,
    pub dimensions: Dimensions,
    /// Absent where only addresses were checked.
    pub kind: Option<Kind>,
    pub outcome: Outcome,
    /// Why it was refused, or not judged.
    pub reason: Option<String>,
}

impl CaseReport {
    pub(super) fn of(case: &Case, label: &str, outcome: Outcome, reason: Option<String>) -> Self {
        Self { label: label.into(), dimensions: case.dimensions.clone(), kind: Some(case.kind()), outcome, reason }
    }
}

/// Notes, of which those that differ only in their case are merged.
#[derive(Default)]
pub(super) struct Caveats {
    general: Vec<String>,
    of_cases: Vec<CaseCaveat>,
}

struct CaseCaveat {
    opening: String,
    labels: Vec<String>,
    cause: String,
}

impl Caveats {
    pub fn add(&mut self, text: String) {
        if !self.general.contains(&text) {
            self.general.push(text);
        }
    }

    pub fn add_at(&mut self, opening: &str, label: &str, cause: &str) {
        match self.of_cases.iter_mut().find(|caveat| caveat.opening == opening && caveat.cause == cause) {
            Some(caveat) => caveat.labels.push(label.into()),
            None => self.of_cases.push(CaseCaveat {
                opening: opening.into(),
                labels: vec![label.into()],
                cause: cause.into(),
            }),
        }
    }

    pub fn lines(&self) -> impl Iterator<Item = String> {
        let line = |CaseCaveat { opening, labels, cause }: &CaseCaveat| {
            // A label is sizes and a dtype, and then perhaps a comma and a variation.
            let sizes = labels[0].split(", ").next().unwrap_or_default();
            let others = labels[1..].iter().map(|label| label.strip_prefix(&format!("{sizes}, ")).unwrap_or(label));
            format!("{opening} {}: {cause}", [&*labels[0]].into_iter().chain(others).collect::<Vec<_>>().join("; "))
        };
        self.general.iter().cloned().chain(self.of_cases.iter().map(line))
    }
}

/// Fails with the name of each that did, or else of each that is not judged.
pub fn require_passed(verdicts: &[Verdict]) -> Result<()> {
    let named = |outcome| {
        let chosen = verdicts.iter().filter(|verdict| verdict.outcome() == outcome);
        Some(chosen.map(|verdict| &*verdict.name).collect::<Vec<_>>().join(" and ")).filter(|names| !names.is_empty())
    };
    let has_stopped = verdicts.iter().any(|verdict| verdict.has_stopped_the_rest);
    let sequel = if has_stopped { ", and its fault stopped the rest" } else { "" };
    match (named(Outcome::Failed), named(Outcome::NotJudged)) {
        (Some(names), _) => Err(Error::Failed(format!("{names} failed the check{sequel}"))),
        (None, Some(names)) => Err(Error::NotJudged(format!("{names} cannot be judged"))),
        (None, None) => Ok(()),
    }
}
