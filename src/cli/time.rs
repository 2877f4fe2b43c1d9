//! `lltm-bench IMPL`.

use super::{
    cells::{CellArgs, DEFAULT_SHAPE, Implementation, ShapeArgs},
    output,
    save::Saver,
    timed::{TimingArgs, require_right},
    tuned::TunedArgs,
};
use crate::{
    Error, Result,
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
    tuned: TunedArgs,
}

pub fn run(implementation: Implementation, args: Args) -> Result<()> {
    let seed = args.cells.machine.seed;
    let mut saver = Saver::new(args.timing.save.clone(), seed)?;
    let shape = args.shape.or(DEFAULT_SHAPE);
    let cells = args.tuned.apply(
        &[args.cells.one(implementation)?],
        &args.cells,
        shape,
        args.timing.dtype.dtype(),
        args.timing.clock,
    );
    let records = args.timing.check_and_time(&cells, shape, seed, true)?;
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
        output::line(format!("Forward: {forward} | Backward {backward}{}", records[0].caveat()))
    });
    saver.add(records)?;
    if args.timing.save.json.is_some() {
        args.timing.add_ceilings(&cells, &mut saver)?;
    }
    verdict
}
