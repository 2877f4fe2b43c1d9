//! What `IMPL` and `all` share: check, then time.

use std::sync::Once;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{
    cells::DtypeArgs,
    options::{positive, whole},
    output,
    save::{SaveArgs, Saver},
};
use crate::{
    Error, Result, bench,
    cell::cpu,
    check::{Trial, Verified},
    gpu::{self, Target, Throttle},
    memory,
    op::{Implementation, Mode},
    report::{ClockKind, Record},
    timing::{Runs, Sampling, measure_ceiling},
};

/// Samples of two phases for three implementations and a control, as numbers and as text to save.
const BYTES_PER_RUN: f64 = 400.0;
const MOST_ADAPTIVE_RUNS: usize = 100_000;

#[derive(clap::Args, Debug, Clone)]
pub struct TimingArgs {
    #[command(flatten)]
    pub dtype: DtypeArgs,
    /// Timed runs
    #[arg(short, long, value_name = "N", default_value_t = 100, value_parser = whole::<1>, allow_negative_numbers = true)]
    runs: usize,
    /// Sample until each median is known to within this many percent, in place of --runs
    #[arg(long, value_name = "PERCENT", value_parser = positive, conflicts_with = "runs")]
    precision: Option<f64>,
    /// With --precision, stop sampling a shape after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0, value_parser = positive, requires = "precision")]
    max_time: f64,
    /// Time the forward and backward calls themselves, with no loss and no autograd engine
    #[arg(long)]
    direct: bool,
    /// What times the runs. All but `wall` read a GPU's events, and leave out the cost of launching
    #[arg(long, default_value = "wall", value_parser = clock_kind())]
    pub clock: ClockKind,
    #[command(flatten)]
    pub save: SaveArgs,
}

pub fn clock_kind() -> impl TypedValueParser<Value = ClockKind> {
    let find = |name: String| ClockKind::ALL.into_iter().find(|kind| kind.name() == name).unwrap_or_default();
    PossibleValuesParser::new(ClockKind::ALL.map(ClockKind::name)).map(find)
}

impl TimingArgs {
    pub fn sampling(&self) -> Result<Sampling> {
        memory::require(&format!("--runs {}", self.runs), self.runs as f64 * BYTES_PER_RUN, memory::available())?;
        Ok(Sampling::new(self.precision.map_or(Runs::Exactly(self.runs), |percent| Runs::UntilTight {
            precision: percent / 100.0,
            seconds: self.max_time,
            most: MOST_ADAPTIVE_RUNS,
        })))
    }

    /// One record for each, in order. One that is wrong has no times, and kernels on the emulator have them only on
    /// request.
    pub fn check_and_time(
        &self,
        implementations: &[&dyn Implementation],
        trial: impl FnOnce() -> Result<Trial>,
        time_emulated: bool,
    ) -> Result<Vec<Record>> {
        let sampling = self.sampling()?;
        let mode = if self.direct { Mode::Direct } else { Mode::Autograd };
        // Each device has its own clock and its own control.
        let is_timed = |one: &dyn Implementation| {
            time_emulated || one.identity().is_module || !matches!(one.target(), Some(Target::Emulator { .. }))
        };
        let mut clocks = Vec::new();
        for &one in implementations.iter().filter(|&&one| is_timed(one)) {
            if clocks.iter().all(|(device, _)| *device != one.runs_on()) {
                clocks.push((one.runs_on(), bench::clock_for(one, self.clock)?));
                note_if_blind_to_throttling(one);
            }
        }
        let trial = trial()?;
        let describe = |&one| Record { clock: self.clock, ..bench::describe(one, &*trial.op, &trial.first.case, mode) };
        let mut records: Vec<Record> = implementations.iter().map(describe).collect();
        let mut passed = Vec::new();
        for (&one, record) in implementations.iter().zip(&mut records) {
            // A module that has crashed already is its own cause, and fails its check.
            if let Some(reason) = one.why_lost().filter(|_| !one.identity().is_module) {
                record.skipped = Some(reason);
                continue;
            }
            let clock = clocks.iter_mut().find(|(device, _)| is_timed(one) && *device == one.runs_on());
            let admitted = Verified::new(one, &trial).and_then(|verified| match clock {
                Some((_, clock)) => Ok((bench::obstacle(&verified, mode, &mut **clock)?, verified)),
                None => Ok((Some("verified on the emulator, which gives no GPU time".into()), verified)),
            });
            match admitted {
                Ok((None, verified)) => passed.push((verified, record)),
                Ok((Some(obstacle), verified)) => {
                    (record.numerical_error, record.skipped) = (Some(verified.error()), Some(obstacle))
                }
                Err(Error::Failed(cause)) => record.failed = Some(cause),
                Err(other) => return Err(other),
            }
        }
        for (device, mut clock) in clocks {
            let (group, places): (Vec<_>, Vec<_>) =
                passed.extract_if(.., |(found, _)| found.implementation().runs_on() == device).unzip();
            if let Some(reason) = group.first().and_then(|first| first.implementation().why_lost()) {
                places.into_iter().for_each(|record| record.skipped = Some(reason.clone()));
                continue;
            }
            let bar = output::progress_bar(self.runs, trial.first.case.dimensions.to_string());
            let timed = bench::time(&group, mode, &mut *clock, &sampling, &mut |progress| {
                bar.set_length(progress.runs_planned as u64);
                bar.set_position(progress.runs_done as u64);
            })?;
            places.into_iter().zip(timed).for_each(|(place, record)| *place = record);
        }
        Ok(records)
    }

    /// Measures and saves the ceilings of their devices, where there are times and no ceiling yet.
    pub fn add_ceilings(&self, implementations: &[&dyn Implementation], saver: &mut Saver) -> Result<()> {
        for one in implementations.iter().filter(|one| !one.identity().emulated && one.why_lost().is_none()) {
            let (results, device) = (saver.results(), gpu::device_name(one.runs_on()));
            let lacks_ceiling = |record: &Record| {
                let has_rates = record.timed_phases().any(|phase| phase.flops.is_some());
                record.device == device && !record.emulated && has_rates && results.ceiling(record).is_none()
            };
            if !results.records.iter().any(lacks_ceiling) {
                continue;
            }
            match measure_ceiling(one.runs_on(), self.dtype.dtype(), cpu::saturate_arithmetic) {
                Ok(ceiling) => saver.set_ceilings([results.ceilings.clone(), vec![ceiling]].concat())?,
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(cause) => output::note(format!("warning: the ceilings cannot be measured: {cause}")),
            }
        }
        Ok(())
    }
}

fn note_if_blind_to_throttling(one: &dyn Implementation) {
    static NOTED: Once = Once::new();
    if one.target().is_some_and(|target| Throttle::of(target).is_none()) {
        NOTED.call_once(|| output::note("note: NVML does not answer, so throttling will not be flagged"));
    }
}

/// Fails with the cause of each record that did.
pub fn require_right(records: &[Record]) -> Result<()> {
    let describe = |record: &Record| {
        Some(format!("{} at {} {}: {}", record.name, record.size(), record.dtype, record.failed.as_ref()?))
    };
    let failures: Vec<String> = records.iter().filter_map(describe).collect();
    if failures.is_empty() { Ok(()) } else { Err(Error::Failed(failures.join("\n"))) }
}
