//! How one implementation fares in `check`.

use std::collections::HashSet;

use tch::Kind;

use super::Args;
use crate::{
    Error, Result,
    cell::{Settings, Shape},
    check::{Agreement, Passed, Trial, shrink},
    cli::output,
    op::{Defect, Fault, Implementation},
};

pub struct Entrant<'a> {
    pub name: String,
    implementation: &'a dyn Implementation,
    /// All that a replay must be given.
    settings: Settings,
    cases: usize,
    largest_error: f64,
    defects: HashSet<Defect>,
    /// What its pass does not cover.
    caveats: Vec<String>,
    /// Unknown until a module has met an f64 case.
    takes_f64: Option<bool>,
    /// Nothing more is put to it.
    is_done: bool,
}

impl<'a> Entrant<'a> {
    pub fn new(implementation: &'a dyn Implementation, settings: Settings) -> Self {
        Self {
            name: implementation.identity().name.clone(),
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

    /// `is_first` says that no implementation has failed yet.
    pub fn put(&mut self, trial: &Trial, label: &str, args: &Args, is_first: bool) -> Result<()> {
        let is_f64 = trial.first.case.kind() == Kind::Double;
        if is_f64 && self.takes_f64 == Some(false) {
            return Ok(());
        }
        if !self.has_failed() {
            // The suite tries f64 unasked, after f32.
            let may_refuse = is_f64 && self.cases > 0 && args.dtype.chosen().is_none() && self.takes_f64.is_none();
            let outcome = trial.first_fault(self.implementation)?;
            self.takes_f64 = self.takes_f64.or(is_f64.then_some(true));
            match outcome {
                Ok(passed) => return self.note_pass(&passed, label, args.verbose),
                Err(Fault { defect: Defect::Exception { .. }, message }) if may_refuse => {
                    self.takes_f64 = Some(false);
                    self.caveats.push(format!("It refuses f64: {}", message.lines().next().unwrap_or_default()));
                    return Ok(());
                }
                Err(fault) => self.report_first(fault, trial, label, args, is_first)?,
            }
        }
        if !self.is_done {
            trial.all_faults(self.implementation)?.into_iter().try_for_each(|fault| self.report(fault, label))?;
        }
        let stopped = || Error::Failed(format!("{} failed the check, and its fault stopped the rest", self.name));
        self.implementation.why_lost().map_or(Ok(()), |_| Err(stopped()))
    }

    /// A few blocks of a shape that is too large to run whole.
    pub fn put_huge(&mut self, shape: Shape) -> Result<()> {
        match self.implementation.check_addresses(&shape.into()) {
            Ok(has_run) => self.cases += usize::from(has_run),
            Err(stop) => {
                let mut fault = stop.into_fault()?;
                fault.message += "\n  Tensors of this shape have over 2^31 elements, where a 32-bit index wraps.";
                self.report(fault, &format!("{shape}, of which a few blocks ran"))?;
            }
        }
        Ok(())
    }

    fn note_pass(&mut self, passed: &Passed, label: &str, is_verbose: bool) -> Result<()> {
        if let Some(reason) = passed.why_not_judged() {
            // The first case has the values that the user chose, and the rest cannot stand in for it.
            if self.cases == 0 {
                output::line(format!("{}: not judged at {label}: {reason}", self.name))?;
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
        for Agreement { name: tensor, error, tolerance, .. } in passed.judged() {
            self.largest_error = self.largest_error.max(error / tolerance);
            if is_verbose {
                let name = &self.name;
                output::line(format!("{name:<4} {label}: {tensor:<10} error {error:.1e}, tolerance {tolerance:.1e}"))?;
            }
        }
        Ok(())
    }

    fn report_first(&mut self, fault: Fault, trial: &Trial, label: &str, args: &Args, is_first: bool) -> Result<()> {
        self.report(trial.blame_approximations(self.implementation, fault)?, label)?;
        let case = &trial.first.case;
        let smallest =
            if self.is_done { trial.op.crop(case, &case.dimensions) } else { shrink(trial, self.implementation) };
        self.is_done |= args.one_failure || self.implementation.why_lost().is_some();
        let replay = smallest.and_then(|case| args.save_replay(&case, &self.settings, is_first));
        output::line(replay.unwrap_or_else(|cause| format!("  the failing inputs were not saved: {cause}")))
    }

    /// Unless its defect has been reported.
    fn report(&mut self, fault: Fault, label: &str) -> Result<()> {
        self.is_done |= fault.is_hang() || self.implementation.why_lost().is_some();
        let Fault { defect, message } = fault;
        if !self.defects.insert(defect) {
            return Ok(());
        }
        match self.defects.len() {
            1 => return output::line(format!("{}: FAILED at {label}: {message}", self.name)),
            2 => output::line(format!("{} has more failures, of which some may follow from others:", self.name))?,
            _ => {}
        }
        output::line(format!("- at {label}: {message}"))
    }

    pub fn print_pass(&self) -> Result<()> {
        let (Self { name, cases, largest_error, .. }, identity) = (self, self.implementation.identity());
        let (plural, place) =
            (if *cases == 1 { "" } else { "s" }, if identity.emulated { " on the emulator" } else { "" });
        let scope = if self.implementation.has_backward() { "" } else { ", forward only" };
        output::line(format!(
            "{name}: Ok{scope} ({cases} case{plural}{place}, at most {:.1}% of the tolerance)",
            100.0 * largest_error
        ))?;
        if !self.implementation.has_backward() {
            output::line("  It has no backward, so no gradient was checked.")?;
        }
        if identity.is_substitute {
            output::line("  Only its LLTM_EMULATOR substitute ran. The branch that a GPU gets was not checked.")?;
        }
        self.caveats.iter().try_for_each(|caveat| output::line(format!("  {caveat}")))
    }
}
