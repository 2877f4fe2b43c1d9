//! `lltm-bench all`.

use super::{
    cells::ShapeListArgs,
    output::{self, TableArgs},
    timed::SweepArgs,
    versus::VersusArgs,
};
use crate::{
    Result,
    report::summary,
    runner::{Saver, require_right},
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shapes: ShapeListArgs,
    #[command(flatten)]
    sweep: SweepArgs,
    #[command(flatten)]
    versus: VersusArgs,
    #[command(flatten)]
    table: TableArgs,
}

/// `py` on two devices, `cpp`, `cuda` and a module.
const MOST_RECORDS_PER_SHAPE: usize = 5;

pub fn run(args: Args) -> Result<()> {
    let shapes = args.shapes.shapes()?;
    let sweep = args.sweep.sweep();
    let measure = |saver: &mut Saver| match &args.versus.versus {
        Some(second) => sweep.versus(second, &shapes, saver),
        None => sweep.all(&shapes, saver),
    };
    let Some((saver, swept)) = args.sweep.measure(MOST_RECORDS_PER_SHAPE * shapes.len(), measure)? else {
        return Ok(());
    };
    if args.versus.versus.is_some() {
        args.versus.print(saver.results(), args.table)?;
    } else if !saver.records().is_empty() {
        args.table.print(&summary::table(saver.results()))?;
        output::line("")?;
        summary::remarks(saver.results()).iter().try_for_each(|remark| args.table.print_remark(remark))?;
    }
    swept.and_then(|()| require_right(saver.records()))
}
