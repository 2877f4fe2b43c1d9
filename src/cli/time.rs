//! `lltm-bench IMPL`.

use super::{cells::ShapeArgs, output, timed::SweepArgs};
use crate::{
    Error, Result,
    report::{
        ClockKind, Record,
        statistics::{mean, minimum},
        summary,
    },
    run::{BuiltIn, DEFAULT_SHAPE},
    runner::{Saver, require_right},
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
    sweep: SweepArgs,
}

pub fn run(built_in: BuiltIn, args: Args) -> Result<()> {
    let shape = args.shape.given(DEFAULT_SHAPE);
    let wants_ceiling = args.sweep.save.json.is_some();
    let measure = |saver: &mut Saver| args.sweep.sweep().one(built_in, shape, wants_ceiling, saver);
    let Some((saver, measured)) = args.sweep.measure(1, measure)? else { return Ok(()) };
    // A full disk does not hide the figures.
    let printed = saver.records().first().map_or(Ok(()), |record| print(record, args.scale));
    measured.and(printed)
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
