//! Verdicts: on two result files record by record, or on two records that were timed in turns.

mod evidence;
mod pairing;
mod summary;
mod verdict;

use verdict::Drift;
pub use verdict::{Change, Doubt, Verdict};

use super::{Record, Results, summary::with_both_passes, text::significant};
use crate::Result;

/// The change in time that matters to `--versus`, as a fraction.
pub const VERSUS_THRESHOLD: f64 = 0.02;

#[derive(Debug, Clone, Copy)]
pub struct Thresholds {
    /// The change in time that matters, as a fraction.
    pub speed: f64,
    /// The factor by which the numerical error may grow.
    pub error: f64,
    /// Noise between processes, as a fraction, in place of the built-in allowances.
    pub noise: Option<f64>,
}

impl Default for Thresholds {
    fn default() -> Self {
        Self { speed: 0.10, error: 4.0, noise: None }
    }
}

#[derive(Debug)]
pub struct Timing<'a> {
    pub record: &'a Record,
    pub phase: String,
    pub change: Change,
}

#[derive(Debug, Default)]
pub struct Comparison<'a> {
    pub timings: Vec<Timing<'a>>,
    /// Records that became less accurate, or that fail now.
    pub faults: Vec<String>,
    /// What only one file has, or could not be compared for another reason.
    pub left_out: Vec<String>,
    /// How many of those are records or phases that the old file has measured, and the new one has not.
    pub missing: usize,
    pub warnings: Vec<String>,
}

pub fn compare<'a>(old: &'a Results, new: &'a Results, thresholds: &Thresholds) -> Result<Comparison<'a>> {
    let pairing = pairing::pair(&old.records, &new.records)?;
    let mut comparison = Comparison::default();
    let libtorch = |results: &Results| results.versions.get("libtorch").cloned().unwrap_or("unknown".into());
    comparison.warn_if_different("machines", &old.machine, &new.machine);
    comparison.warn_if_different("libtorch versions", libtorch(old), libtorch(new));
    comparison.warn_if_different("seeds", old.seed, new.seed);
    // Otherwise the very change that is being asked about would be taken for drift.
    let same_platform = old.machine == new.machine && libtorch(old) == libtorch(new);
    for (old, new) in pairing.pairs {
        comparison.warn_of_conditions(old, new);
        comparison.faults.extend(fault(old, new, thresholds.error));
        comparison.add_timings(old, new, evidence::drift([old, new]).filter(|_| same_platform), thresholds);
    }
    comparison.faults.extend(pairing.only_new.iter().filter_map(|record| failure(record)));
    let was_measured = |record: &&&Record| record.skipped.is_none() || record.numerical_error.is_some();
    comparison.missing += pairing.only_old.iter().filter(was_measured).count();
    for (side, records) in [("old", pairing.only_old), ("new", pairing.only_new)] {
        comparison.left_out.extend(records.iter().map(|record| format!("only in the {side} file: {}", record.label())));
    }
    Ok(comparison)
}

/// Each record that `--versus` timed, against the one before it.
pub fn in_turns(records: &[Record], threshold: f64) -> Comparison<'_> {
    let mut comparison = Comparison::default();
    for [first, second] in records.array_windows().filter(|[first, second]| second.versus.as_ref() == Some(&first.name))
    {
        let [old, new] = [first, second].map(with_both_passes);
        for phases in new.timed_phases().filter_map(|phase| Some([old.phase(&phase.name)?, phase])) {
            let change = evidence::in_turns([first, second], phases).weigh(threshold);
            comparison.timings.push(Timing { record: second, phase: phases[1].name.clone(), change });
        }
    }
    comparison
}

impl<'a> Comparison<'a> {
    pub fn count(&self, verdict: Verdict) -> usize {
        self.timings.iter().filter(|timing| timing.change.verdict == verdict).count()
    }

    pub fn regressions(&self) -> usize {
        self.count(Verdict::Slower) + self.faults.len()
    }

    /// Unclear phases that may well be regressions.
    pub fn suspects(&self) -> usize {
        self.timings.iter().filter(|timing| timing.change.looks_slower).count()
    }

    fn add_timings(&mut self, old: &Record, new: &'a Record, drift: Option<Drift>, thresholds: &Thresholds) {
        if new.failed.is_none() {
            self.missing += old.timed_phases().filter(|phase| new.samples(&phase.name).is_empty()).count();
        }
        if let Some(reason) = why_not_timed(old, "old").or_else(|| why_not_timed(new, "new")) {
            return self.left_out.push(format!("times not compared: {}: {reason}", new.label()));
        }
        for (side, record, other) in [("old", old, new), ("new", new, old)] {
            for phase in record.timed_phases().filter(|phase| other.samples(&phase.name).is_empty()) {
                self.left_out.push(format!("only in the {side} file: {} of {}", phase.name, record.label()));
            }
        }
        for phases in new.timed_phases().filter_map(|phase| Some([old.phase(&phase.name)?, phase])) {
            let change = evidence::apart([old, new], phases, drift, thresholds.noise).weigh(thresholds.speed);
            match (change.doubt, change.drift) {
                (Some(Doubt::Throttled), _) => {
                    self.warn(format!("the GPU was throttled while {} was timed, so it is unclear", new.label()));
                }
                (Some(Doubt::SharedCores), _) => self.warn(format!("the cores were shared at {}", new.size())),
                (Some(Doubt::Drift), Some(drift)) => self.warn(format!(
                    "at {}, fixed work took {} times as long in the new run, so the machine itself had changed",
                    new.size(),
                    significant(drift)
                )),
                _ => {}
            }
            self.timings.push(Timing { record: new, phase: phases[1].name.clone(), change });
        }
    }

    fn warn_of_conditions(&mut self, old: &Record, new: &Record) {
        let or_default = |text: &Option<String>| text.clone().unwrap_or("the default".into());
        self.warn_if_different("devices", &old.device, &new.device);
        self.warn_if_different("thread counts", old.threads, new.threads);
        self.warn_if_different("instruction sets", or_default(&old.instruction_set), or_default(&new.instruction_set));
        self.warn_if_different("configurations", or_default(&old.configuration), or_default(&new.configuration));
    }

    fn warn_if_different<T: PartialEq + std::fmt::Display>(&mut self, what: &str, old: T, new: T) {
        if old != new {
            self.warn(format!("the {what} differ: {old} against {new}"));
        }
    }

    fn warn(&mut self, warning: String) {
        if !self.warnings.contains(&warning) {
            self.warnings.push(warning);
        }
    }
}

fn why_not_timed(record: &Record, side: &str) -> Option<String> {
    match (&record.failed, &record.skipped) {
        (Some(cause), _) => Some(format!("failed in the {side} file: {cause}")),
        (_, Some(reason)) => Some(format!("skipped in the {side} file: {reason}")),
        _ if record.emulated => Some("emulated times say nothing about a GPU".into()),
        _ => (!record.is_timed()).then(|| format!("no samples in the {side} file")),
    }
}

fn failure(record: &Record) -> Option<String> {
    record.failed.as_ref().map(|cause| format!("fails now: {}: {cause}", record.label()))
}

fn fault(old: &Record, new: &Record, allowed_growth: f64) -> Option<String> {
    if old.failed.is_none() && new.failed.is_some() {
        return failure(new);
    }
    let before = old.numerical_error?;
    let after = new.numerical_error?;
    // An error below one rounding is luck, and no standard to hold the next run to.
    (after > allowed_growth * before.max(new.epsilon()))
        .then(|| format!("less accurate: {}: the error grew from {before:.1e} to {after:.1e}", new.label()))
}
