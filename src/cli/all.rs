//! `lltm-bench all`.

use super::{
    cells::{CellArgs, ShapeListArgs},
    output::{self, TableArgs},
    save::Saver,
    timed::{TimingArgs, require_right},
    tuned::TunedArgs,
};
use crate::{Result, bench, cell::Cell, report::summary};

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
    let mut cells = args.cells.every(false)?;
    // A speed-up is over `py` on the same device.
    if let [py, _, cuda] = &cells[..]
        && cuda.device() != py.device()
    {
        cells.insert(cells.len() - 1, Cell::naive(cuda.device()));
    }
    let swept = shapes.into_iter().try_for_each(|shape| {
        let cells = args.tuned.apply(&cells, &args.cells, shape, args.timing.dtype.dtype(), args.timing.clock);
        saver.add(args.timing.check_and_time(&cells, shape, seed, false)?)?;
        args.timing.add_ceilings(&cells, &mut saver)?;
        // After a fault on a GPU, no later shape could run.
        let is_lost = cells.iter().any(|cell| bench::lost_device(cell).is_some());
        if is_lost { require_right(saver.records()) } else { Ok(()) }
    });
    if !saver.records().is_empty() {
        args.table.print(&summary::table(saver.results()))?;
        output::line("")?;
        summary::remarks(saver.results()).iter().try_for_each(|remark| args.table.print_remark(remark))?;
    }
    swept.and_then(|()| require_right(saver.records()))
}
