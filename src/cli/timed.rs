//! What `IMPL` and `all` share: check, then time.

use super::{
    cells::DtypeArgs,
    options::{positive, whole},
    output,
    save::SaveArgs,
};
use crate::{
    Error, Result,
    bench::{self, Mode},
    cell::{Cell, Shape},
    check::{Passes, Recipe, Rigour, Verified},
    memory,
    report::Record,
    timing::{Runs, Sampling, WallClock},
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
    #[command(flatten)]
    pub save: SaveArgs,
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

    /// One record for each cell, in order. One that is wrong has no times, and an emulated one has them only on request.
    pub fn check_and_time(&self, cells: &[Cell], shape: Shape, seed: u64, time_emulated: bool) -> Result<Vec<Record>> {
        let (sampling, dtype) = (self.sampling()?, self.dtype.dtype());
        let mode = if self.direct { Mode::Direct } else { Mode::Autograd };
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(seed, Passes::Both)?;
        let mut records: Vec<Record> = cells.iter().map(|cell| bench::describe(cell, shape, dtype, mode)).collect();
        let mut passed = Vec::new();
        for (cell, record) in cells.iter().zip(&mut records) {
            match Verified::new(cell, &trial) {
                Ok(verified) if record.emulated && !time_emulated => {
                    record.numerical_error = Some(verified.error());
                    record.skipped = Some("verified on the emulator, which gives no GPU time".into());
                }
                Ok(verified) => passed.push((verified, record)),
                Err(Error::Failed(cause)) => record.failed = Some(cause),
                Err(other) => return Err(other),
            }
        }
        // Each device has its own clock and its own control.
        while let Some(device) = passed.first().map(|(verified, _)| verified.cell().device()) {
            let (group, places): (Vec<_>, Vec<_>) =
                passed.extract_if(.., |(found, _)| found.cell().device() == device).unzip();
            let bar = output::progress_bar(self.runs, shape.to_string());
            let timed = bench::time(&group, mode, &mut WallClock::new(device), &sampling, &mut |progress| {
                bar.set_length(progress.runs_planned as u64);
                bar.set_position(progress.runs_done as u64);
            })?;
            places.into_iter().zip(timed).for_each(|(place, record)| *place = record);
        }
        Ok(records)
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
