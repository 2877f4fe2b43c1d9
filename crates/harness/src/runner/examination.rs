//! Puts trial after trial to several implementations, and keeps going until each has passed or failed.

use super::{Exception, Outcome, Verdict, entrant::Entrant};
use crate::{
    Result,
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
        label: &'a str,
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
        self.offer(trial, label, Exception::Fails).map(drop)
    }

    /// Returns how the last implementation that met the trial fared.
    pub fn offer(&mut self, trial: &Trial, label: &str, exception: Exception) -> Result<Option<Outcome>> {
        let mut outcome = None;
        for place in 0..self.entrants.len() {
            let entrant = &mut self.entrants[place];
            if entrant.is_done() {
                continue;
            }
            outcome = entrant.put(trial, label, exception, self.policy, self.listener)?;
            if let Some(name) = entrant.has_stopped_the_rest() {
                let reason = format!("a fault of {name} stopped the check");
                self.entrants.iter_mut().for_each(|entrant| entrant.give_up(reason.clone()));
            }
        }
        let kernels_have_failed = self.entrants.iter().any(|entrant| entrant.has_kernels() && entrant.has_failed());
        if self.policy.favours_kernels && kernels_have_failed {
            self.entrants.retain(|entrant| entrant.has_kernels() || entrant.has_failed());
        }
        Ok(outcome)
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
