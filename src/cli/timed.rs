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
    Error, Result,
    bench::{self, Mode},
    cell::{Cell, Shape},
    check::{Passes, Recipe, Rigour, Verified},
    gpu::{self, Target, Throttle},
    memory,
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

    /// One record for each cell, in order. One that is wrong has no times, and one on the emulator has them only on request.
    pub fn check_and_time(&self, cells: &[Cell], shape: Shape, seed: u64, time_emulated: bool) -> Result<Vec<Record>> {
        let (sampling, dtype) = (self.sampling()?, self.dtype.dtype());
        let mode = if self.direct { Mode::Direct } else { Mode::Autograd };
        // Each device has its own clock and its own control.
        let is_timed = |cell: &Cell| time_emulated || !matches!(bench::target_of(cell), Some(Target::Emulator { .. }));
        let mut clocks = Vec::new();
        for cell in cells.iter().filter(|cell| is_timed(cell)) {
            if clocks.iter().all(|(device, _)| *device != cell.device()) {
                clocks.push((cell.device(), bench::clock_for(cell, self.clock)?));
                note_if_blind_to_throttling(cell);
            }
        }
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(seed, Passes::Both)?;
        let describe = |cell| Record { clock: self.clock, ..bench::describe(cell, shape, dtype, mode) };
        let mut records: Vec<Record> = cells.iter().map(describe).collect();
        let mut passed = Vec::new();
        for (cell, record) in cells.iter().zip(&mut records) {
            if let Some(reason) = bench::lost_device(cell) {
                record.skipped = Some(reason);
                continue;
            }
            let clock = clocks.iter_mut().find(|(device, _)| is_timed(cell) && *device == cell.device());
            let admitted = Verified::new(cell, &trial).and_then(|verified| match clock {
                Some((_, clock)) => Ok((bench::obstacle(&verified, mode, &mut **clock)?, verified)),
                None => Ok((Some("verified on the emulator, which gives no GPU time"), verified)),
            });
            match admitted {
                Ok((None, verified)) => passed.push((verified, record)),
                Ok((Some(obstacle), verified)) => {
                    (record.numerical_error, record.skipped) = (Some(verified.error()), Some(obstacle.into()))
                }
                Err(Error::Failed(cause)) => record.failed = Some(cause),
                Err(other) => return Err(other),
            }
        }
        for (device, mut clock) in clocks {
            let (group, places): (Vec<_>, Vec<_>) =
                passed.extract_if(.., |(found, _)| found.cell().device() == device).unzip();
            if let Some(reason) = group.first().and_then(|first| bench::lost_device(first.cell())) {
                places.into_iter().for_each(|record| record.skipped = Some(reason.clone()));
                continue;
            }
            let bar = output::progress_bar(self.runs, shape.to_string());
            let timed = bench::time(&group, mode, &mut *clock, &sampling, &mut |progress| {
                bar.set_length(progress.runs_planned as u64);
                bar.set_position(progress.runs_done as u64);
            })?;
            places.into_iter().zip(timed).for_each(|(place, record)| *place = record);
        }
        Ok(records)
    }

    /// Measures and saves the ceilings of the cells' devices, where there are times and no ceiling yet.
    pub fn add_ceilings(&self, cells: &[Cell], saver: &mut Saver) -> Result<()> {
        for cell in cells.iter().filter(|cell| !cell.identity().emulated && bench::lost_device(cell).is_none()) {
            let (results, device) = (saver.results(), gpu::device_name(cell.device()));
            let lacks_ceiling = |record: &Record| {
                record.device == device && !record.emulated && record.is_timed() && results.ceiling(record).is_none()
            };
            if !results.records.iter().any(lacks_ceiling) {
                continue;
            }
            match measure_ceiling(cell.device(), self.dtype.dtype()) {
                Ok(ceiling) => saver.set_ceilings([results.ceilings.clone(), vec![ceiling]].concat())?,
                Err(Error::Interrupted) => return Err(Error::Interrupted),
                Err(cause) => output::note(format!("warning: the ceilings cannot be measured: {cause}")),
            }
        }
        Ok(())
    }
}

fn note_if_blind_to_throttling(cell: &Cell) {
    static NOTED: Once = Once::new();
    if bench::target_of(cell).is_some_and(|target| Throttle::of(target).is_none()) {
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
