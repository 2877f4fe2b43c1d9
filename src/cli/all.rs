//! `lltm-bench all`.

use super::{
    cells::{CellArgs, ShapeListArgs},
    modules::{ModuleArgs, Request, User},
    output::{self, TableArgs},
    processes,
    save::Saver,
    timed::{Purpose, TimingArgs, require_right},
    tuned::TunedArgs,
    versus::VersusArgs,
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
    versus: VersusArgs,
    #[command(flatten)]
    tuned: TunedArgs,
    #[command(flatten)]
    table: TableArgs,
}

/// `py` on two devices, `cpp`, `cuda` and a module.
const MOST_RECORDS_PER_SHAPE: usize = 5;

pub fn run(args: Args) -> Result<()> {
    let shapes = args.shapes.shapes()?;
    let measure = |saver: &mut Saver| args.sweep(&shapes, saver);
    if args.timing.processes.worker {
        return processes::serve(measure);
    }
    let mut saver = args.timing.saver(args.cells.machine.seed, MOST_RECORDS_PER_SHAPE * shapes.len())?;
    let swept = args.timing.processes.gather(&mut saver, measure);
    if args.versus.versus.is_some() {
        args.versus.print(saver.results(), args.table)?;
    } else if !saver.records().is_empty() {
        args.table.print(&summary::table(saver.results()))?;
        output::line("")?;
        summary::remarks(saver.results()).iter().try_for_each(|remark| args.table.print_remark(remark))?;
    }
    swept.and_then(|()| require_right(saver.records()))
}

impl Args {
    fn sweep(&self, shapes: &[Shape], saver: &mut Saver) -> Result<()> {
        let dtype = self.timing.dtype;
        dtype.apply(self.cells.asks_for_gpu() || self.versus.has_kernels())?;
        let request =
            Request { on_gpu: false, shape: shapes[0], is_shape_given: self.shapes.is_given(), dtype: dtype.chosen() };
        if let Some(pair) = self.versus.start(&self.cells, &self.modules, request)? {
            return shapes.iter().try_for_each(|&shape| {
                let trial = || pair.trial(shape, dtype.dtype());
                let records = self.timing.check_and_time(&pair.both(), trial, Purpose::Versus)?;
                saver.add(pair.named(records))?;
                go_on(&pair.both(), saver)
            });
        }
        let user = match self.modules.reference {
            Some(_) => self.modules.start_alone(&self.cells, request),
            None => self.modules.start(&self.cells, request),
        }?;
        let swept = match &user {
            Some(user @ User { own_op: Some(op), module, .. }) => {
                self.contest(&[&op.baseline(), module], || user.timing_trial(shapes[0], dtype.dtype()), saver)
            }
            _ => {
                let cells = self.own_cells()?;
                let module = user.as_ref().map(|user| &user.module as &dyn Implementation);
                shapes.iter().try_for_each(|&shape| self.at_shape(shape, &cells, module, saver))
            }
        };
        let hint = |error: &_| user.iter().for_each(|user| self.modules.hint_at_gpu(user.module.target(), error));
        swept.and_then(|()| require_right(saver.records())).inspect_err(hint)
    }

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
        saver.add(self.timing.check_and_time(all, trial, Purpose::Table)?)?;
        self.timing.add_ceilings(all, saver)?;
        go_on(all, saver)
    }
}

/// After a fault on a GPU, or a module's crash, no later shape could run.
fn go_on(all: &[&dyn Implementation], saver: &Saver) -> Result<()> {
    let is_lost = all.iter().any(|implementation| implementation.why_lost().is_some());
    if is_lost { require_right(saver.records()) } else { Ok(()) }
}
