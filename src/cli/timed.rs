//! What `IMPL` and `all` share: check, then time.

use std::sync::Once;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use tch::Device;

use super::{
    activity::announce,
    cells::DtypeArgs,
    options::{positive, whole},
    output,
    processes::ProcessArgs,
    save::{SaveArgs, Saver},
};
use crate::{
    Error, Result,
    bench::{self, Beside},
    cell::cpu,
    check::{Trial, Verified},
    gpu::{self, Target, Throttle},
    memory,
    op::{Implementation, Mode},
    report::{ClockKind, Record, text::printable},
    timing::{Runs, Sampling, measure_ceiling},
};

/// Samples of two phases for three implementations and the controls, as numbers and as text to save.
const BYTES_PER_RUN: f64 = 400.0;
const MOST_ADAPTIVE_RUNS: usize = 100_000;
const USUAL_RUNS: usize = 100;
const VERSUS_SECONDS: f64 = 2.0;
/// Two phases, a control, and a second control or an empty kernel.
const MOST_SAMPLES_PER_RUN: f64 = 4.0;

/// What the implementations are timed for.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    /// One that was asked for by name, even if it is emulated.
    Alone,
    Table,
    Versus,
}

#[derive(clap::Args, Debug, Clone)]
pub struct TimingArgs {
    #[command(flatten)]
    pub dtype: DtypeArgs,
    /// Timed runs in each process [default: 100, or with --versus as many as fit in 2 s]
    #[arg(short, long, value_name = "N", value_parser = whole::<1>, allow_negative_numbers = true)]
    runs: Option<usize>,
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
    pub processes: ProcessArgs,
    #[command(flatten)]
    pub save: SaveArgs,
}

pub fn clock_kind() -> impl TypedValueParser<Value = ClockKind> {
    let find = |name: String| ClockKind::ALL.into_iter().find(|kind| kind.name() == name).unwrap_or_default();
    PossibleValuesParser::new(ClockKind::ALL.map(ClockKind::name)).map(find)
}

impl TimingArgs {
    /// Refuses at once a run of up to so many records that could not be kept or saved.
    pub fn saver(&self, seed: u64, records: usize) -> Result<Saver> {
        let (saver, runs) = (Saver::new(self.save.clone(), seed)?, self.runs.unwrap_or(USUAL_RUNS));
        let all_runs = runs as f64 * self.processes.processes as f64;
        memory::require(&format!("--runs {runs}"), all_runs * BYTES_PER_RUN, memory::available())?;
        saver.require_room(records, records as f64 * all_runs * MOST_SAMPLES_PER_RUN).map(|()| saver)
    }

    fn sampling(&self, purpose: Purpose, has_cpu_times: bool) -> Sampling {
        // Only a saved time is compared with one from another moment. A GPU that rests lowers its clock.
        let is_spread = self.save.json.is_some() && purpose != Purpose::Versus && has_cpu_times;
        let until = |precision, seconds| Runs::UntilTight { precision, seconds, most: MOST_ADAPTIVE_RUNS };
        Sampling::new(match (self.precision, self.runs) {
            (Some(percent), _) => until(percent / 100.0, self.max_time),
            (None, None) if purpose == Purpose::Versus => until(0.0, VERSUS_SECONDS),
            (None, runs) if is_spread => Runs::Spread(runs.unwrap_or(USUAL_RUNS)),
            (None, runs) => Runs::Exactly(runs.unwrap_or(USUAL_RUNS)),
        })
    }

    /// One record for each, in order. One that is wrong has no times.
    pub fn check_and_time(
        &self,
        implementations: &[&dyn Implementation],
        trial: impl FnOnce() -> Result<Trial>,
        purpose: Purpose,
    ) -> Result<Vec<Record>> {
        let time_emulated = purpose == Purpose::Alone;
        let beside = if purpose == Purpose::Versus { Beside::Nothing } else { Beside::Control };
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
        let trial = announce("computing the true answers", trial)??;
        let describe = |&one| Record { clock: self.clock, ..bench::describe(one, &*trial.op, &trial.first.case, mode) };
        let mut records: Vec<Record> = implementations.iter().map(describe).collect();
        let mut passed = Vec::new();
        for (&one, record) in implementations.iter().zip(&mut records) {
            // A module that has crashed already is its own cause, and fails its check.
            if let Some(reason) = one.why_lost().filter(|_| !one.identity().is_module) {
                record.skipped = Some(reason);
                continue;
            }
            // The first process has checked it.
            if self.processes.worker && !is_timed(one) {
                continue;
            }
            let what = printable(&format!("checking {} at {}", record.name, trial.first.case));
            let clock = clocks.iter_mut().find(|(device, _)| is_timed(one) && *device == one.runs_on());
            let admitted = announce(&what, || Verified::new(one, &trial))?.and_then(|verified| match clock {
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
            let bar = output::progress_bar(self.runs.unwrap_or(USUAL_RUNS), trial.first.case.dimensions.to_string());
            let is_emulated = group.iter().all(|one| one.implementation().identity().emulated);
            let sampling = self.sampling(purpose, device == Device::Cpu && !is_emulated);
            let timed = bench::time(&group, mode, beside, &mut *clock, &sampling, &mut |progress| {
                bar.set_length(progress.runs_planned as u64);
                bar.set_position(progress.runs_done as u64);
            })?;
            places.into_iter().zip(timed).for_each(|(place, record)| *place = record);
        }
        Ok(records)
    }

    /// Measures and saves the ceilings of their devices, where there are times and no ceiling yet.
    pub fn add_ceilings(&self, implementations: &[&dyn Implementation], saver: &mut Saver) -> Result<()> {
        if self.processes.worker {
            return Ok(());
        }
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
