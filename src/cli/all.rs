//! `lltm-bench all`.

use super::{
    cells::{CellArgs, ShapeListArgs},
    modules::{ModuleArgs, Request, User},
    output::{self, TableArgs},
    save::Saver,
    timed::{TimingArgs, require_right},
    tuned::TunedArgs,
};
use crate::{
    Result,
    cell::{Cell, Shape, op::Recipe},
    check::{Passes, Rigour, Trial},
    op::Implementation,
    report::summary,
};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    shapes: ShapeListArgs,
    #[command(flatten)]
    timing: TimingArgs,
    #[command(flatten)]
    cells: CellArgs,
    #[command(flatten)]
    modules: ModuleArgs,
    #[command(flatten)]
    tuned: TunedArgs,
    #[command(flatten)]
    table: TableArgs,
}

pub fn run(args: Args) -> Result<()> {
    let mut saver = Saver::new(args.timing.save.clone(), args.cells.machine.seed)?;
    let (shapes, dtype) = (args.shapes.shapes()?, args.timing.dtype);
    dtype.apply(args.cells.asks_for_gpu())?;
    let request =
        Request { on_gpu: false, shape: shapes[0], is_shape_given: args.shapes.is_given(), dtype: dtype.chosen() };
    let user = match args.modules.reference {
        Some(_) => args.modules.start_alone(&args.cells, request),
        None => args.modules.start(&args.cells, request),
    }?;
    let swept = match &user {
        Some(user @ User { own_op: Some(op), module, .. }) => {
            args.contest(&[&op.baseline(), module], || user.timing_trial(shapes[0], dtype.dtype()), &mut saver)
        }
        _ => {
            let cells = args.own_cells()?;
            let module = user.as_ref().map(|user| &user.module as &dyn Implementation);
            shapes.into_iter().try_for_each(|shape| args.at_shape(shape, &cells, module, &mut saver))
        }
    };
    if !saver.records().is_empty() {
        args.table.print(&summary::table(saver.results()))?;
        output::line("")?;
        summary::remarks(saver.results()).iter().try_for_each(|remark| args.table.print_remark(remark))?;
    }
    let hint = |error: &_| user.iter().for_each(|user| args.modules.hint_at_gpu(user.module.target(), error));
    swept.and_then(|()| require_right(saver.records())).inspect_err(hint)
}

impl Args {
    fn own_cells(&self) -> Result<Vec<Cell>> {
        // Beside a module, our kernels are of interest only where they can be timed.
        if self.modules.module.is_some() && !self.cells.machine.wants_gpu() && self.cells.kernel.is_none() {
            return Ok(vec![Cell::naive(tch::Device::Cpu), Cell::fused(tch::Device::Cpu, &self.cells.settings())?]);
        }
        let mut cells = self.cells.every(false)?;
        // A speed-up is over `py` on the same device.
        if let [py, _, cuda] = &cells[..]
            && cuda.device() != py.device()
        {
            cells.insert(cells.len() - 1, Cell::naive(cuda.device()));
        }
        Ok(cells)
    }

    fn at_shape(
        &self,
        shape: Shape,
        cells: &[Cell],
        module: Option<&dyn Implementation>,
        saver: &mut Saver,
    ) -> Result<()> {
        let dtype = self.timing.dtype.dtype();
        let cells = self.tuned.apply(cells, &self.cells, shape, dtype, self.timing.clock);
        let all: Vec<&dyn Implementation> = cells.iter().map(|cell| cell as _).chain(module).collect();
        self.contest(
            &all,
            || Recipe::new(shape, dtype, Rigour::Timing).trial(self.cells.machine.seed, Passes::Both),
            saver,
        )
    }

    fn contest(
        &self,
        all: &[&dyn Implementation],
        trial: impl FnOnce() -> Result<Trial>,
        saver: &mut Saver,
    ) -> Result<()> {
        saver.add(self.timing.check_and_time(all, trial, false)?)?;
        self.timing.add_ceilings(all, saver)?;
        // After a fault on a GPU, or a module's crash, no later shape could run.
        let is_lost = all.iter().any(|implementation| implementation.why_lost().is_some());
        if is_lost { require_right(saver.records()) } else { Ok(()) }
    }
}
