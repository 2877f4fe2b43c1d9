//! Puts trial after trial to several implementations, and keeps going until each has passed or failed.

use super::entrant::{Entrant, Verdict};
use crate::{
    Error, Result,
    check::{Agreement, Trial},
    op::{Case, Dimensions, Fault, Implementation, Settings},
};

#[derive(Debug, Clone, Copy, Default)]
pub struct Policy {
    /// Leave an implementation at its first failure, and do not look for others.
    pub stops_at_first_failure: bool,
    /// f64 was not asked for, so an exception there is a refusal and no failure.
    pub may_refuse_f64: bool,
    /// Once CUDA kernels have failed, drop those that have none: the user is waiting to hear about the kernels.
    pub favours_kernels: bool,
}

/// What is found, as it is found. `label` names the case.
pub enum Event<'a> {
    Agreed {
        name: &'a str,
        label: &'a str,
        agreement: &'a Agreement,
    },
    /// It ends the examination.
    NotJudged {
        name: &'a str,
        label: &'a str,
        reason: &'a str,
    },
    /// With a new defect, after so many `earlier` ones.
    Failed {
        name: &'a str,
        label: &'a str,
        fault: &'a Fault,
        earlier: usize,
    },
    /// It follows an implementation's first failure, which this case repeats.
    Shrunk {
        smallest: Result<Case>,
        settings: &'a Settings,
    },
}

pub type Listener<'a> = &'a mut dyn FnMut(Event) -> Result<()>;

pub struct Examination<'a> {
    entrants: Vec<Entrant<'a>>,
    policy: Policy,
    listener: Listener<'a>,
}

impl<'a> Examination<'a> {
    pub fn new(policy: Policy, listener: Listener<'a>) -> Self {
        Self { entrants: Vec::new(), policy, listener }
    }

    /// `settings` is all that a replay must be given.
    pub fn enter(&mut self, name: String, implementation: &'a dyn Implementation, settings: Settings) {
        self.entrants.push(Entrant::new(name, implementation, settings));
    }

    /// Whether nothing is left to put a trial to.
    pub fn is_over(&self) -> bool {
        self.entrants.iter().all(Entrant::is_done)
    }

    pub fn put(&mut self, trial: &Trial, label: &str) -> Result<()> {
        for entrant in self.entrants.iter_mut().filter(|entrant| !entrant.is_done()) {
            entrant.put(trial, label, self.policy, self.listener)?;
        }
        let kernels_have_failed = self.entrants.iter().any(|entrant| entrant.has_kernels() && entrant.has_failed());
        if self.policy.favours_kernels && kernels_have_failed {
            self.entrants.retain(|entrant| entrant.has_kernels() || entrant.has_failed());
        }
        Ok(())
    }

    /// A few blocks of a problem that is too large to run whole.
    pub fn put_huge(&mut self, dimensions: &Dimensions) -> Result<()> {
        let mut left = self.entrants.iter_mut().filter(|entrant| !entrant.is_done());
        left.try_for_each(|entrant| entrant.put_huge(dimensions, self.listener))
    }

    pub fn verdicts(&self) -> Vec<Verdict> {
        self.entrants.iter().map(Entrant::verdict).collect()
    }
}

/// Fails with the name of each that did.
pub fn require_passed(verdicts: &[Verdict]) -> Result<()> {
    let failed: Vec<&str> =
        verdicts.iter().filter(|verdict| verdict.has_failed).map(|verdict| &*verdict.name).collect();
    if failed.is_empty() { Ok(()) } else { Err(Error::Failed(format!("{} failed the check", failed.join(" and ")))) }
}
