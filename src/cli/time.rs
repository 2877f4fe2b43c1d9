//! `lltm-bench IMPL`.

use super::{
    cells::{BuiltIn, CellArgs, DEFAULT_SHAPE, ShapeArgs},
    modules::{ModuleArgs, Request},
    output, processes,
    save::Saver,
    timed::{Purpose, TimingArgs, require_right},
    tuned::TunedArgs,
};
use crate::{
    Error, Result,
    cell::op::Recipe,
    check::{Passes, Rigour, Trial},
    op::Implementation,
    report::{
        ClockKind, Record,
        statistics::{mean, minimum},
        summary,
    },
};

#[derive(clap::ValueEnum, Debug, Clone, Copy)]
pub enum Scale {
    S,
    Ms,
    Us,
}

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shape: ShapeArgs,
    /// The unit of the times
    #[arg(long, default_value = "us")]
    scale: Scale,
    #[command(flatten)]
    timing: TimingArgs,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    #[command(flatten)]
    tuned: TunedArgs,
}

pub fn run(built_in: BuiltIn, args: Args) -> Result<()> {
    let measure = |saver: &mut Saver| args.measure(built_in, saver);
    if args.timing.processes.worker {
        return processes::serve(measure);
    }
    let mut saver = args.timing.saver(args.cells.machine.seed, 1)?;
    let measured = args.timing.processes.gather(&mut saver, measure);
    // A full disk does not hide the figures.
    let printed = saver.records().first().map_or(Ok(()), |record| print(record, args.scale));
    measured.and(printed)
}

impl Args {
    fn measure(&self, built_in: BuiltIn, saver: &mut Saver) -> Result<()> {
        let (shape, dtype) = (self.shape.or(DEFAULT_SHAPE), self.timing.dtype);
        let (on_gpu, is_shape_given) = (built_in == BuiltIn::Cuda, self.shape.is_given());
        dtype.apply(on_gpu || self.cells.asks_for_gpu())?;
        let request = Request { on_gpu, shape, is_shape_given, dtype: dtype.chosen() };
        if let Some(user) = self.modules.start_alone(&self.cells, request)? {
            let timed = self.time(&user.module, || user.timing_trial(shape, dtype.dtype()), saver);
            return timed.inspect_err(|error| self.modules.hint_at_gpu(user.module.target(), error));
        }
        let cells =
            self.tuned.apply(&[self.cells.one(built_in)?], &self.cells, shape, dtype.dtype(), self.timing.clock);
        let recipe = Recipe::new(shape, dtype.dtype(), Rigour::Timing);
        self.time(&cells[0], || recipe.trial(self.cells.machine.seed, Passes::Both), saver)
    }

    fn time(&self, one: &dyn Implementation, trial: impl FnOnce() -> Result<Trial>, saver: &mut Saver) -> Result<()> {
        saver.add(self.timing.check_and_time(&[one], trial, Purpose::Alone)?)?;
        if self.timing.save.json.is_some() {
            self.timing.add_ceilings(&[one], saver)?;
        }
        require_right(saver.records())
    }
}

fn print(record: &Record, scale: Scale) -> Result<()> {
    require_right(std::slice::from_ref(record))?;
    if let Some(reason) = &record.skipped {
        return Err(Error::Invalid(reason.clone()));
    }
    if record.clock != ClockKind::Wall {
        output::note(format!("note: timed by the {} clock", record.clock.name()));
    }
    summary::empty_kernel_remark(record).into_iter().for_each(output::note);
    let (unit, per_second) = match scale {
        Scale::S => ("s", 1.0),
        Scale::Ms => ("ms", 1e3),
        Scale::Us => ("us", 1e6),
    };
    let [forward, backward] = ["forward", "backward"].map(|phase| {
        let samples = record.samples(phase);
        format!("{:.3}/{:.3} {unit}", minimum(samples) * per_second, mean(samples) * per_second)
    });
    let backward = record.phase("backward").map_or("no backward".into(), |_| format!("Backward {backward}"));
    output::line(format!("Forward: {forward} | {backward}{}", record.caveat()))
}
