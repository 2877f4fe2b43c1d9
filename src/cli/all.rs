//! `lltm-bench all`.

use super::{
    cells::{CellArgs, ShapeListArgs},
    output::{self, TableArgs},
    save::Saver,
    timed::{TimingArgs, require_right},
    tuned::TunedArgs,
};
use crate::{Result, report::summary};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shapes: ShapeListArgs,
    #[command(flatten)]
    timing: TimingArgs,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    tuned: TunedArgs,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    let seed = args.cells.machine.seed;
    let mut saver = Saver::new(args.timing.save.clone(), seed)?;
    let shapes = args.shapes.shapes()?;
    let cells = args.cells.every(false)?;
    let swept = shapes.into_iter().try_for_each(|shape| {
        let cells = args.tuned.apply(&cells, &args.cells, shape, args.timing.dtype.dtype());
        saver.add(args.timing.check_and_time(&cells, shape, seed, false)?)?;
        args.timing.add_ceilings(&cells, &mut saver)
    });
    if !saver.records().is_empty() {
        args.table.print(&summary::table(saver.results()))?;
        output::line("")?;
        summary::remarks(saver.results()).iter().try_for_each(|remark| args.table.print_remark(remark))?;
    }
    swept.and_then(|()| require_right(saver.records()))
}
