//! The flags of every command that times.

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::{
    cells::{CellArgs, DtypeArgs},
    modules::ModuleArgs,
    options::{positive, whole},
    output::Terminal,
    paths::OutputPath,
};
use crate::{
    Result,
    op::Mode,
    report::ClockKind,
    run::{Sweep, UserCode},
    runner::{Pacing, ResultFiles, RunCount, Saver, Timing, processes},
};

const MOST_PROCESSES: usize = 1000;

#[derive(clap::Args, Debug, Clone)]
pub struct SweepArgs {
    #[command(flatten)]
    dtype: DtypeArgs,
    /// Timed runs in each process [default: 100, or with --versus as many as fit in 2 s]
    #[arg(short, long, value_name = "N", value_parser = whole::<1>, allow_negative_numbers = true)]
    runs: Option<usize>,
    /// Sample until each median is known to within this many percent, in place of --runs
    #[arg(long, value_name = "PERCENT", value_parser = positive, conflicts_with = "runs")]
    precision: Option<f64>,
    /// With --precision, stop sampling a shape after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 10.0, value_parser = positive, requires = "precision")]
    max_time: f64,
    /// Make a CPU's runs one after another, or spread them out with rests [default: spread with --json, else burst]
    #[arg(long, value_parser = pacing(), conflicts_with = "precision")]
    pacing: Option<Pacing>,
    /// Time the forward and backward calls themselves, with no loss and no autograd engine
    #[arg(long)]
    direct: bool,
    /// Check and time forward alone: in eval mode, with gradients off, and with weights that are fixed before a module is built
    #[arg(long, conflicts_with = "direct")]
    inference: bool,
    /// What times the runs. All but `wall` read a GPU's events, and leave out the cost of launching
    #[arg(long, default_value = "wall", value_parser = clock_kind())]
    clock: ClockKind,
    #[command(flatten)]
    processes: ProcessArgs,
    #[command(flatten)]
    pub save: SaveArgs,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    /// Use the default settings, even where `tune` has stored better ones
    #[arg(long)]
    no_tuned: bool,
}

#[derive(clap::Args, Debug, Clone, Copy)]
pub struct ProcessArgs {
    /// Take the samples in this many fresh processes, one after another, so that a verdict knows how much they differ
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = process_count, allow_negative_numbers = true)]
    pub processes: usize,
    /// Be one of those, and report to the first.
    #[arg(long, hide = true)]
    pub worker: bool,
}

#[derive(clap::Args, Debug, Clone)]
pub struct SaveArgs {
    /// Save the results, with every sample, as JSON
    #[arg(long, value_name = "FILE")]
    pub json: Option<OutputPath>,
    /// Save the results as CSV
    #[arg(long, value_name = "FILE")]
    csv: Option<OutputPath>,
}

pub fn clock_kind() -> impl TypedValueParser<Value = ClockKind> {
    let find = |name: String| ClockKind::ALL.into_iter().find(|kind| kind.name() == name).unwrap_or_default();
    PossibleValuesParser::new(ClockKind::ALL.map(ClockKind::name)).map(find)
}

fn pacing() -> impl TypedValueParser<Value = Pacing> {
    PossibleValuesParser::new(["burst", "spread"])
        .map(|name| if name == "burst" { Pacing::Burst } else { Pacing::Spread })
}

pub fn process_count(text: &str) -> Result<usize, String> {
    let count = whole::<1>(text).ok().filter(|count| *count <= MOST_PROCESSES);
    count.ok_or_else(|| format!("expected a whole number from 1 to {MOST_PROCESSES}"))
}

impl SaveArgs {
    pub fn saver(&self, seed: u64) -> Saver<'static> {
        let files =
            ResultFiles { json: self.json.as_deref().map(Into::into), csv: self.csv.as_deref().map(Into::into) };
        Saver::new(files, seed, &Terminal)
    }
}

impl SweepArgs {
    pub fn sweep(&self) -> Sweep {
        Sweep {
            choice: self.cells.choice(),
            code: UserCode { is_inference: self.inference, ..self.modules.code() },
            numbers: self.dtype.numbers(),
            timing: self.timing(),
            uses_winners: !self.no_tuned,
        }
    }

    fn timing(&self) -> Timing<'static> {
        let runs = match (self.precision, self.runs) {
            (Some(percent), _) => RunCount::UntilTight { precision: percent / 100.0, seconds: self.max_time },
            (None, runs) => runs.map_or(RunCount::Usual, RunCount::Exactly),
        };
        // Only a saved time is compared with one from another moment.
        let is_saved = self.save.json.is_some();
        let usual_pacing = if is_saved { Pacing::Spread } else { Pacing::Burst };
        Timing {
            runs,
            pacing: self.pacing.unwrap_or(usual_pacing),
            mode: match (self.inference, self.direct) {
                (true, _) => Mode::Inference,
                (false, true) => Mode::Direct,
                (false, false) => Mode::Autograd,
            },
            clock: self.clock,
            is_repeat: self.processes.worker,
            has_controls: is_saved,
            observer: &Terminal,
        }
    }

    /// Up to so many records, from all processes, and how the run ended. A worker has nothing to show.
    pub fn measure(
        &self,
        records: usize,
        measure: impl FnOnce(&mut Saver) -> Result<()>,
    ) -> Result<Option<(Saver<'static>, Result<()>)>> {
        let ProcessArgs { processes: count, worker } = self.processes;
        if worker {
            return processes::serve(&Terminal, measure).map(|()| None);
        }
        let mut saver = self.save.saver(self.cells.machine.seed);
        self.timing().require_room(&saver, records, count)?;
        let outcome = processes::gather(count, &mut saver, &Terminal, measure);
        Ok(Some((saver, outcome)))
    }
}
