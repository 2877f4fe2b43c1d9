//! How one implementation fares in an examination.

use tch::Kind;

use super::{
    Event, Policy,
    examination::Listener,
    verdict::{CaseReport, Caveats, Failure, Outcome, Verdict},
};
use crate::{
    Result,
    check::{Ledger, Passed, Trial, shrink},
    op::{Dimensions, Fault, Implementation, Settings},
};

/// What an exception in a trial means.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Exception {
    Fails,
    /// The sizes are not the user's, and the implementation need not take them.
    Refuses,
}

pub struct Entrant<'a> {
    name: String,
    implementation: &'a dyn Implementation,
    /// All that a replay must be given.
    settings: Settings,
    cases: Vec<CaseReport>,
    ledger: Ledger,
    largest_error: f64,
    failures: Vec<Failure>,
    caveats: Caveats,
    /// Why it cannot pass, though it has not failed.
    doubt: Option<String>,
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
            cases: Vec::new(),
            ledger: Ledger::default(),
            largest_error: 0.0,
            failures: Vec::new(),
            caveats: Caveats::default(),
            doubt: None,
            takes_f64: None,
            is_done: false,
        }
    }

    pub fn has_failed(&self) -> bool {
        !self.failures.is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn has_kernels(&self) -> bool {
        self.implementation.identity().kernel_hash.is_some()
    }

    /// Its name, if its fault has ended a device that the others need too.
    pub fn has_stopped_the_rest(&self) -> Option<&str> {
        (self.has_failed() && self.implementation.why_lost().is_some()).then_some(&self.name)
    }

    /// It ends its examination, and is not judged unless it has failed.
    pub fn give_up(&mut self, reason: String) {
        self.doubt.get_or_insert(reason);
        self.is_done = true;
    }

    /// Returns how it fared, unless the trial was not for it.
    pub fn put(
        &mut self,
        trial: &Trial,
        label: &str,
        exception: Exception,
        policy: Policy,
        tell: Listener,
    ) -> Result<Option<Outcome>> {
        let is_f64 = trial.first.case.kind() == Kind::Double;
        if is_f64 && self.takes_f64 == Some(false) {
            return Ok(None);
        }
        let is_refusal = |fault: &Fault| exception == Exception::Refuses && fault.is_exception();
        let mut outcome = Outcome::Failed;
        let mut reason = None;
        if !self.has_failed() {
            // The suite tries f64 unasked, after f32.
            let may_refuse_f64 = is_f64 && !self.cases.is_empty() && policy.may_refuse_f64 && self.takes_f64.is_none();
            self.takes_f64 = self.takes_f64.or(is_f64.then_some(true));
            match trial.first_fault(self.implementation)? {
                Ok(Passed { unsolved: Some(cause), .. }) => {
                    self.note_unjudged("It is not judged at", label, &cause, &cause);
                    (outcome, reason) = (Outcome::NotJudged, Some(cause));
                }
                Ok(passed) => {
                    self.note_pass(passed, label, tell)?;
                    outcome = Outcome::Ok;
                }
                Err(fault) if may_refuse_f64 && fault.is_exception() => {
                    self.takes_f64 = Some(false);
                    self.caveats.add(format!("It refuses f64: {}", fault.first_line()));
                    (outcome, reason) = (Outcome::Refused, Some(fault.message));
                }
                Err(fault) if is_refusal(&fault) => {
                    let doubt = format!("it raises at these sizes: {}", fault.message);
                    self.note_unjudged("It refuses", label, fault.first_line(), &doubt);
                    (outcome, reason) = (Outcome::Refused, Some(fault.message));
                }
                Err(mut fault) => {
                    if exception == Exception::Refuses {
                        fault.message += "\n  If it is meant for the reference's own sizes alone, add --fixed-shape.";
                    }
                    self.report_first(fault, trial, label, policy, tell)?;
                }
            }
        } else if let Some(cause) = trial.first.why_not_judged() {
            (outcome, reason) = (Outcome::NotJudged, Some(cause.into()));
        } else {
            outcome = Outcome::Ok;
        }
        if self.has_failed() && !self.is_done {
            for fault in trial.all_faults(self.implementation)? {
                if is_refusal(&fault) {
                    (outcome, reason) = (Outcome::Refused, Some(fault.message));
                } else {
                    outcome = Outcome::Failed;
                    self.report(fault, label, tell)?;
                }
            }
        }
        self.cases.push(CaseReport::of(&trial.first.case, label, outcome, reason));
        Ok(Some(outcome))
    }

    /// A few blocks of a shape that is too large to run whole.
    pub fn put_huge(&mut self, dimensions: &Dimensions, tell: Listener) -> Result<()> {
        let label = format!("{dimensions}, of which a few blocks ran");
        let outcome = match self.implementation.check_addresses(dimensions) {
            Ok(false) => return Ok(()),
            Ok(true) => Outcome::Ok,
            Err(stop) => {
                let mut fault = stop.into_fault()?;
                fault.message += "\n  Tensors of this shape have over 2^31 elements, where a 32-bit index wraps.";
                self.report(fault, &label, tell)?;
                Outcome::Failed
            }
        };
        self.cases.push(CaseReport { label, dimensions: dimensions.clone(), kind: None, outcome, reason: None });
        Ok(())
    }

    fn note_unjudged(&mut self, opening: &str, label: &str, cause: &str, doubt: &str) {
        // The first case has the values that the user chose, and the rest cannot stand in for it.
        if self.cases.is_empty() {
            self.give_up(format!("at {label}, {doubt}"));
        } else {
            self.caveats.add_at(opening, label, cause);
        }
    }

    fn note_pass(&mut self, passed: Passed, label: &str, tell: Listener) -> Result<()> {
        self.ledger.add(&passed.ledger);
        for agreement in passed.judged() {
            self.largest_error = self.largest_error.max(agreement.share_of_tolerance());
            tell(Event::Agreed { name: &self.name, label, agreement })?;
        }
        passed.caveats.into_iter().for_each(|caveat| self.caveats.add(caveat));
        Ok(())
    }

    fn report_first(&mut self, fault: Fault, trial: &Trial, label: &str, policy: Policy, tell: Listener) -> Result<()> {
        self.report(trial.explain(self.implementation, fault)?, label, tell)?;
        let case = &trial.first.case;
        let smallest =
            if self.is_done { trial.op.crop(case, &case.dimensions) } else { shrink(trial, self.implementation) };
        self.is_done |= policy.stops_at_first_failure || self.implementation.why_lost().is_some();
        let label = smallest.as_ref().map(|case| trial.op.label(case)).unwrap_or_default();
        tell(Event::Shrunk { smallest, label: &label, settings: &self.settings })
    }

    /// Unless its defect has been reported.
    fn report(&mut self, fault: Fault, label: &str, tell: Listener) -> Result<()> {
        self.is_done |= fault.is_hang() || self.implementation.why_lost().is_some();
        if let Some(same) = self.failures.iter_mut().find(|failure| failure.fault.defect == fault.defect) {
            same.count += 1;
            return Ok(());
        }
        tell(Event::Failed { name: &self.name, label, fault: &fault, earlier: self.failures.len() })?;
        self.failures.push(Failure { label: label.into(), fault, count: 1 });
        Ok(())
    }

    pub fn verdict(&self) -> Verdict {
        let identity = self.implementation.identity();
        let why_not_judged = self.doubt.clone().or_else(|| self.ledger.why_not_judged());
        let zeros = self.ledger.zeros().filter(|_| why_not_judged.is_none());
        let zeros = zeros.map(|names| format!("The reference gives zeros for {names} in every case."));
        Verdict {
            name: self.name.clone(),
            failures: self.failures.clone(),
            has_stopped_the_rest: self.has_stopped_the_rest().is_some(),
            why_not_judged: why_not_judged.filter(|_| !self.has_failed()),
            cases: self.cases.clone(),
            largest_error: self.largest_error,
            is_emulated: identity.emulated,
            has_backward: self.implementation.has_backward(),
            kernels: self.implementation.kernels_run(),
            caveats: self.implementation.remarks().into_iter().chain(self.caveats.lines()).chain(zeros).collect(),
        }
    }
}
