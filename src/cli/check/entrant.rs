//! How one implementation fares in `check`.

use std::collections::HashSet;

use super::Args;
use crate::{
    Error, Result,
    cell::{Cell, Settings, Shape},
    check::{Agreement, Defect, Failure, Trial, shrink},
    cli::output,
    gpu,
};

pub struct Entrant {
    pub name: String,
    cell: Cell,
    /// All that a replay must be given.
    settings: Settings,
    cases: usize,
    largest_error: f64,
    defects: HashSet<Defect>,
    /// Nothing more is put to it.
    is_done: bool,
}

impl Entrant {
    pub fn new(cell: Cell, settings: Settings) -> Self {
        let name = cell.identity().name.clone();
        Self { name, cell, settings, cases: 0, largest_error: 0.0, defects: HashSet::new(), is_done: false }
    }

    pub fn has_failed(&self) -> bool {
        !self.defects.is_empty()
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn has_kernels(&self) -> bool {
        self.cell.identity().kernel_hash.is_some()
    }

    /// `is_first` says that no implementation has failed yet.
    pub fn put(&mut self, trial: &Trial, label: &str, args: &Args, is_first: bool) -> Result<()> {
        if !self.has_failed() {
            match trial.first_failure(&self.cell)? {
                Ok(agreements) => return self.note_agreements(&agreements, label, args.verbose),
                Err(failure) => self.report_first(failure, trial, label, args, is_first)?,
            }
        }
        if !self.is_done {
            trial.all_failures(&self.cell)?.into_iter().try_for_each(|failure| self.report(failure, label))?;
        }
        self.require_sound_device()
    }

    /// A few blocks of a shape that is too large to run whole.
    pub fn put_huge(&mut self, shape: Shape) -> Result<()> {
        match self.cell.check_addresses(shape) {
            Ok(has_run) => self.cases += usize::from(has_run),
            Err(error) => {
                let mut failure = Failure::of_launch(error)?;
                failure.message += "\n  Tensors of this shape have over 2^31 elements, where a 32-bit index wraps.";
                self.report(failure, &format!("{shape} f32, of which a few blocks ran"))?;
            }
        }
        Ok(())
    }

    fn note_agreements(&mut self, agreements: &[Agreement], label: &str, is_verbose: bool) -> Result<()> {
        self.cases += 1;
        for Agreement { name: tensor, error, tolerance, .. } in agreements {
            self.largest_error = self.largest_error.max(error / tolerance);
            if is_verbose {
                output::line(format!(
                    "{:<4} {label}: {tensor:<10} error {error:.1e}, tolerance {tolerance:.1e}",
                    self.name
                ))?;
            }
        }
        Ok(())
    }

    fn report_first(
        &mut self,
        failure: Failure,
        trial: &Trial,
        label: &str,
        args: &Args,
        is_first: bool,
    ) -> Result<()> {
        self.report(trial.blame_approximations(&self.cell, failure)?, label)?;
        let case = &trial.first.case;
        let smallest = if self.is_done { case.cropped(case.shape) } else { shrink(trial, &self.cell) };
        self.is_done |= args.one_failure;
        let replay = smallest.and_then(|case| args.save_replay(&case, &self.settings, is_first));
        output::line(replay.unwrap_or_else(|cause| format!("  the failing inputs were not saved: {cause}")))
    }

    /// Unless its defect has been reported.
    fn report(&mut self, failure: Failure, label: &str) -> Result<()> {
        self.is_done |= failure.is_hang() || gpu::known_fault(self.cell.device()).is_some();
        let Failure { defect, message } = failure;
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

    fn require_sound_device(&self) -> Result<()> {
        let stopped = || Error::Failed(format!("{} failed the check, and its fault stopped the rest", self.name));
        gpu::known_fault(self.cell.device()).map_or(Ok(()), |_| Err(stopped()))
    }

    pub fn print_pass(&self) -> Result<()> {
        let (Self { name, cases, largest_error, .. }, identity) = (self, self.cell.identity());
        let (plural, place) =
            (if *cases == 1 { "" } else { "s" }, if identity.emulated { " on the emulator" } else { "" });
        output::line(format!(
            "{name}: Ok ({cases} case{plural}{place}, at most {:.1}% of the tolerance)",
            100.0 * largest_error
        ))?;
        if identity.is_substitute {
            output::line("  Only its LLTM_EMULATOR substitute ran. The branch that a GPU gets was not checked.")?;
        }
        Ok(())
    }
}
