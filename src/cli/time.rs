//! `lltm-bench IMPL`.

use super::{
    cells::{BuiltIn, CellArgs, DEFAULT_SHAPE, ShapeArgs},
    modules::{ModuleArgs, Request},
    output,
    save::Saver,
    timed::{TimingArgs, require_right},
    tuned::TunedArgs,
};
use crate::{
    Error, Result,
    cell::op::Recipe,
    check::{Passes, Rigour, Trial},
    op::Implementation,
    report::{
        ClockKind,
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
    let seed = args.cells.machine.seed;
    let saver = Saver::new(args.timing.save.clone(), seed)?;
    let (shape, dtype) = (args.shape.or(DEFAULT_SHAPE), args.timing.dtype);
    let (on_gpu, is_shape_given) = (built_in == BuiltIn::Cuda, args.shape.is_given());
    dtype.apply(on_gpu || args.cells.asks_for_gpu())?;
    let request = Request { on_gpu, shape, is_shape_given, dtype: dtype.chosen() };
    if let Some(user) = args.modules.start_alone(&args.cells, request)? {
        let timed = time(&user.module, || user.timing_trial(shape, dtype.dtype()), &args, saver);
        return timed.inspect_err(|error| args.modules.hint_at_gpu(user.module.target(), error));
    }
    let cells = args.tuned.apply(&[args.cells.one(built_in)?], &args.cells, shape, dtype.dtype(), args.timing.clock);
    time(&cells[0], || Recipe::new(shape, dtype.dtype(), Rigour::Timing).trial(seed, Passes::Both), &args, saver)
}

fn time(
    implementation: &dyn Implementation,
    trial: impl FnOnce() -> Result<Trial>,
    args: &Args,
    mut saver: Saver,
) -> Result<()> {
    let records = args.timing.check_and_time(&[implementation], trial, true)?;
    let (unit, per_second) = match args.scale {
        Scale::S => ("s", 1.0),
        Scale::Ms => ("ms", 1e3),
        Scale::Us => ("us", 1e6),
    };
    let verdict = require_right(&records).and_then(|()| {
        if let Some(reason) = &records[0].skipped {
            return Err(Error::Invalid(reason.clone()));
        }
        if records[0].clock != ClockKind::Wall {
            output::note(format!("note: timed by the {} clock", records[0].clock.name()));
        }
        summary::empty_kernel_remark(&records[0]).into_iter().for_each(output::note);
        let [forward, backward] = ["forward", "backward"].map(|phase| {
            let samples = records[0].samples(phase);
            format!("{:.3}/{:.3} {unit}", minimum(samples) * per_second, mean(samples) * per_second)
        });
        let backward =
            if implementation.has_backward() { format!("Backward {backward}") } else { "no backward".into() };
        output::line(format!("Forward: {forward} | {backward}{}", records[0].caveat()))
    });
    saver.add(records)?;
    if args.timing.save.json.is_some() {
        args.timing.add_ceilings(&[implementation], &mut saver)?;
    }
    verdict
}
