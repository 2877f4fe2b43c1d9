//! Check, then time.

use std::sync::Once;

use tch::Device;

use super::{Observer, Saver, activity::announce};
use crate::{
    Error, Result,
    bench::{self, Beside},
    check::{Trial, Verified},
    gpu::{self, Target, Throttle},
    memory,
    op::{Implementation, Mode},
    report::{Ceiling, ClockKind, Record, text::printable},
    timing::{Runs, Sampling},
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

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum RunCount {
    /// 100, or for two implementations in turns as many as fit in 2 s.
    Usual,
    Exactly(usize),
    /// Until each median is known to within this share of itself, or the seconds are up.
    UntilTight {
        precision: f64,
        seconds: f64,
    },
}

/// When a fixed number of runs are made.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pacing {
    /// One straight after another.
    Burst,
    /// In stretches with rests between them, for times that will be compared with those of another moment. It applies
    /// on the CPU only, since a GPU that rests lowers its clock.
    Spread,
}

#[derive(Clone, Copy)]
pub struct Timing<'a> {
    pub runs: RunCount,
    pub pacing: Pacing,
    pub mode: Mode,
    pub clock: ClockKind,
    /// An earlier process has run the same, so this one only adds samples.
    pub is_repeat: bool,
    /// Only `compare` reads the controls. Their threads spin, which on shared cores takes time from the real work.
    pub has_controls: bool,
    pub observer: &'a dyn Observer,
}

impl Timing<'_> {
    /// Refuses at once a run of up to so many records, in so many processes, that could not be kept or saved.
    pub fn require_room(&self, saver: &Saver, records: usize, processes: usize) -> Result<()> {
        let runs = self.expected_runs();
        let all_runs = runs as f64 * processes as f64;
        memory::require(&format!("--runs {runs}"), all_runs * BYTES_PER_RUN, memory::available())?;
        saver.require_room(records, records as f64 * all_runs * MOST_SAMPLES_PER_RUN)
    }

    fn expected_runs(&self) -> usize {
        if let RunCount::Exactly(runs) = self.runs { runs } else { USUAL_RUNS }
    }

    fn sampling(&self, purpose: Purpose, has_cpu_times: bool) -> Sampling {
        static NOTED: Once = Once::new();
        let until = |precision, seconds| Runs::UntilTight { precision, seconds, most: MOST_ADAPTIVE_RUNS };
        Sampling::new(match self.runs {
            RunCount::UntilTight { precision, seconds } => until(precision, seconds),
            RunCount::Usual if purpose == Purpose::Versus => until(0.0, VERSUS_SECONDS),
            _ if self.pacing == Pacing::Spread && purpose != Purpose::Versus && has_cpu_times => {
                let text = "the runs are spread out with rests, which suits `compare`; --pacing burst is quicker";
                NOTED.call_once(|| self.observer.note(text));
                Runs::Spread(self.expected_runs())
            }
            _ => Runs::Exactly(self.expected_runs()),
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
        let beside = if self.has_controls && purpose != Purpose::Versus { Beside::Control } else { Beside::Nothing };
        let mode = self.mode;
        // Each device has its own clock and its own control.
        let is_timed = |one: &dyn Implementation| {
            time_emulated || one.abilities().has_own_process || !matches!(one.target(), Some(Target::Emulator { .. }))
        };
        let mut clocks = Vec::new();
        for &one in implementations.iter().filter(|&&one| is_timed(one)) {
            if clocks.iter().all(|(device, _)| *device != one.runs_on()) {
                clocks.push((one.runs_on(), bench::clock_for(one, self.clock)?));
                note_if_blind_to_throttling(one, self.observer);
            }
        }
        let trial = announce(self.observer, "computing the true answers", trial)??;
        let describe = |&one| Record { clock: self.clock, ..bench::describe(one, &*trial.op, &trial.first.case, mode) };
        let mut records: Vec<Record> = implementations.iter().map(describe).collect();
        let mut passed = Vec::new();
        for (&one, record) in implementations.iter().zip(&mut records) {
            // A module that has crashed already is its own cause, and fails its check.
            if let Some(reason) = one.why_lost().filter(|_| !one.abilities().has_own_process) {
                record.skipped = Some(reason);
                continue;
            }
            // The first process has checked it.
            if self.is_repeat && !is_timed(one) {
                continue;
            }
            let what = printable(&format!("checking {} at {}", record.name, trial.op.label(&trial.first.case)));
            let clock = clocks.iter_mut().find(|(device, _)| is_timed(one) && *device == one.runs_on());
            let admitted =
                announce(self.observer, &what, || Verified::new(one, &trial))?.and_then(|verified| match clock {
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
        // Only a forward that is to be differentiated pays for autograd, so all go without if one must.
        let is_fair = passed.iter().all(|(verified, _)| verified.has_backward());
        let mode = if mode.has_backward() && !is_fair { Mode::NoGrad } else { mode };
        for (device, mut clock) in clocks {
            let (group, places): (Vec<_>, Vec<_>) =
                passed.extract_if(.., |(found, _)| found.implementation().runs_on() == device).unzip();
            if let Some(reason) = group.first().and_then(|first| first.implementation().why_lost()) {
                places.into_iter().for_each(|record| record.skipped = Some(reason.clone()));
                continue;
            }
            let is_emulated = group.iter().all(|one| one.implementation().identity().emulated);
            let sampling = self.sampling(purpose, device == Device::Cpu && !is_emulated);
            let steps = self.observer.begin(&trial.first.case.dimensions.to_string(), self.expected_runs());
            let timed = bench::time(&group, mode, beside, &mut *clock, &sampling, &mut |progress| {
                steps.reach(progress.runs_done, progress.runs_planned);
            })?;
            places.into_iter().zip(timed).for_each(|(place, record)| *place = record);
        }
        Ok(records)
    }

    /// Measures and saves the ceilings of their devices, where there are times and no ceiling yet.
    pub fn add_ceilings(
        &self,
        implementations: &[&dyn Implementation],
        saver: &mut Saver,
        measure: impl Fn(Device) -> Result<Ceiling>,
    ) -> Result<()> {
        if self.is_repeat {
            return Ok(());
        }
        for one in implementations.iter().filter(|one| !one.identity().emulated && one.why_lost().is_none()) {
            let results = saver.results();
            let device = gpu::device_name(one.runs_on());
            let lacks_ceiling = |record: &Record| {
                let has_rates = record.timed_phases().any(|phase| phase.flops.is_some());
                record.device == device && !record.emulated && has_rates && results.ceiling(record).is_none()
            };
            if !results.records.iter().any(lacks_ceiling) {
                continue;
            }
            match measure(one.runs_on()) {
                Ok(ceiling) => saver.set_ceilings([results.ceilings.clone(), vec![ceiling]].concat())?,
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(cause) => self.observer.warn(&format!("the ceilings cannot be measured: {cause}")),
            }
        }
        Ok(())
    }
}

fn note_if_blind_to_throttling(one: &dyn Implementation, observer: &dyn Observer) {
    static NOTED: Once = Once::new();
    if one.target().is_some_and(|target| Throttle::of(target).is_none()) {
        NOTED.call_once(|| observer.note("NVML does not answer, so throttling will not be flagged"));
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
