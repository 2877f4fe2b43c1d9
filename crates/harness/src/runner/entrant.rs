//! How one implementation fares in an examination.

use std::collections::HashSet;

use tch::Kind;

use super::{Event, Policy, examination::Listener};
use crate::{
    Error, Result,
    check::{Agreement, Passed, Trial, shrink},
    op::{Defect, Dimensions, Fault, Implementation, Settings},
};

/// What an examination has found of one implementation.
#[derive(Debug, Clone, Default)]
pub struct Verdict {
    pub name: String,
    pub has_failed: bool,
    /// Those that it passed.
    pub cases: usize,
    /// As a share of the tolerance.
    pub largest_error: f64,
    pub is_emulated: bool,
    pub has_backward: bool,
    /// What its pass does not cover.
    pub caveats: Vec<String>,
}

pub struct Entrant<'a> {
    name: String,
    implementation: &'a dyn Implementation,
    /// All that a replay must be given.
    settings: Settings,
    cases: usize,
    largest_error: f64,
    defects: HashSet<Defect>,
    caveats: Vec<String>,
    /// Unknown until a module has met an f64 case.
    takes_f64: Option<bool>,
    /// Nothing more is put to it.
    is_done: bool,
}

impl<'a> Entrant<'a> {
    pub fn new(name: String, implementation: &'a dyn Implementation, settings: Settings) -> Self {
        Self {
            name,
            implementation,
            settings,
            cases: 0,
            largest_error: 0.0,
            defects: HashSet::new(),
            caveats: Vec::new(),
            takes_f64: None,
            is_done: false,
        }
    }

    pub fn has_failed(&self) -> bool {
        !self.defects.is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn has_kernels(&self) -> bool {
        self.implementation.identity().kernel_hash.is_some()
    }

    pub fn put(&mut self, trial: &Trial, label: &str, policy: Policy, tell: Listener) -> Result<()> {
        let is_f64 = trial.first.case.kind() == Kind::Double;
        if is_f64 && self.takes_f64 == Some(false) {
            return Ok(());
        }
        if !self.has_failed() {
            // The suite tries f64 unasked, after f32.
            let may_refuse = is_f64 && self.cases > 0 && policy.may_refuse_f64 && self.takes_f64.is_none();
            let outcome = trial.first_fault(self.implementation)?;
            self.takes_f64 = self.takes_f64.or(is_f64.then_some(true));
            match outcome {
                Ok(passed) => return self.note_pass(&passed, label, tell),
                Err(Fault { defect: Defect::Exception { .. }, message }) if may_refuse => {
                    self.takes_f64 = Some(false);
                    self.caveats.push(format!("It refuses f64: {}", message.lines().next().unwrap_or_default()));
                    return Ok(());
                }
                Err(fault) => self.report_first(fault, trial, label, policy, tell)?,
            }
        }
        if !self.is_done {
            trial.all_faults(self.implementation)?.into_iter().try_for_each(|fault| self.report(fault, label, tell))?;
        }
        let stopped = || Error::Failed(format!("{} failed the check, and its fault stopped the rest", self.name));
        self.implementation.why_lost().map_or(Ok(()), |_| Err(stopped()))
    }

    /// A few blocks of a shape that is too large to run whole.
    pub fn put_huge(&mut self, dimensions: &Dimensions, tell: Listener) -> Result<()> {
        match self.implementation.check_addresses(dimensions) {
            Ok(has_run) => self.cases += usize::from(has_run),
            Err(stop) => {
                let mut fault = stop.into_fault()?;
                fault.message += "\n  Tensors of this shape have over 2^31 elements, where a 32-bit index wraps.";
                self.report(fault, &format!("{dimensions}, of which a few blocks ran"), tell)?;
            }
        }
        Ok(())
    }

    fn note_pass(&mut self, passed: &Passed, label: &str, tell: Listener) -> Result<()> {
        if let Some(reason) = passed.why_not_judged() {
            // The first case has the values that the user chose, and the rest cannot stand in for it.
            if self.cases == 0 {
                tell(Event::NotJudged { name: &self.name, label, reason })?;
                return Err(Error::Invalid(format!("{} cannot be judged on these inputs", self.name)));
            }
            self.caveats.push(format!("It is not judged at {label}: {reason}"));
            return Ok(());
        }
        self.cases += 1;
        let vacuous = passed.agreements.iter().filter(|agreement| agreement.is_vacuous);
        let vacuous =
            vacuous.map(|Agreement { name, .. }| format!("`{name}` is not judged at {label}: zeros would pass"));
        for caveat in vacuous.chain(passed.refusals.iter().cloned()) {
            if !self.caveats.contains(&caveat) {
                self.caveats.push(caveat);
            }
        }
        for agreement in passed.judged() {
            self.largest_error = self.largest_error.max(agreement.error / agreement.tolerance);
            tell(Event::Agreed { name: &self.name, label, agreement })?;
        }
        Ok(())
    }

    fn report_first(&mut self, fault: Fault, trial: &Trial, label: &str, policy: Policy, tell: Listener) -> Result<()> {
        self.report(trial.blame_approximations(self.implementation, fault)?, label, tell)?;
        let case = &trial.first.case;
        let smallest =
            if self.is_done { trial.op.crop(case, &case.dimensions) } else { shrink(trial, self.implementation) };
        self.is_done |= policy.stops_at_first_failure || self.implementation.why_lost().is_some();
        tell(Event::Shrunk { smallest, settings: &self.settings })
    }

    /// Unless its defect has been reported.
    fn report(&mut self, fault: Fault, label: &str, tell: Listener) -> Result<()> {
        self.is_done |= fault.is_hang() || self.implementation.why_lost().is_some();
        if !self.defects.insert(fault.defect.clone()) {
            return Ok(());
        }
        tell(Event::Failed { name: &self.name, label, fault: &fault, earlier: self.defects.len() - 1 })
    }

    pub fn verdict(&self) -> Verdict {
        let identity = self.implementation.identity();
        Verdict {
            name: self.name.clone(),
            has_failed: self.has_failed(),
            cases: self.cases,
            largest_error: self.largest_error,
            is_emulated: identity.emulated,
            has_backward: self.implementation.has_backward(),
            caveats: self.caveats.clone(),
        }
    }
}
