//! Checks and times implementations at each shape.

use super::{
    BuiltIn, Choice, DEFAULT_SHAPE, Numbers, UserCode,
    pair::{Pair, has_kernels},
    tuned::with_winner,
    user::{Request, User},
};
use crate::{
    Result,
    cell::{Cell, Shape, cpu, op::Recipe},
    check::{Rigour, Trial},
    op::Implementation,
    runner::{Purpose, Saver, Timing, require_right},
    timing::measure_ceiling,
    worker::python::Entry,
};

pub struct Sweep {
    pub choice: Choice,
    pub code: UserCode,
    pub numbers: Numbers,
    pub timing: Timing<'static>,
    /// Whether the winners that `tune` stored replace the defaults.
    pub uses_winners: bool,
}

impl Sweep {
    /// The user's module if there is one, and otherwise a built-in implementation.
    pub fn one(&self, built_in: BuiltIn, shape: Option<Shape>, wants_ceiling: bool, saver: &mut Saver) -> Result<()> {
        let on_gpu = built_in == BuiltIn::Cuda;
        self.numbers.apply(on_gpu || self.choice.asks_for_gpu())?;
        let is_shape_given = shape.is_some();
        let shape = shape.unwrap_or(DEFAULT_SHAPE);
        let mut time = |one: &dyn Implementation, trial: &dyn Fn() -> Result<Trial>| {
            saver.add(self.timing.check_and_time(&[one], trial, Purpose::Alone)?)?;
            if wants_ceiling {
                self.add_ceilings(&[one], saver)?;
            }
            require_right(saver.records())
        };
        let request = Request { on_gpu, is_shape_given, dtype: self.numbers.chosen };
        if let Some(user) = self.code.start_alone(&self.choice, request)? {
            let timed = time(&user.module, &|| user.timing_trial(shape, self.numbers.dtype()));
            return timed.inspect_err(|error| self.code.hint_at_gpu(user.module.target(), error));
        }
        time(&self.tuned(&self.choice.one(built_in)?, shape), &|| self.trial(shape))
    }

    /// `second` in turns with the user's kernels or module, or else with ours.
    pub fn versus(&self, second: &Entry, shapes: &[Shape], saver: &mut Saver) -> Result<()> {
        self.numbers.apply(self.choice.asks_for_gpu() || has_kernels(second))?;
        let pair = Pair::start(second, &self.choice, &self.code, self.request(shapes))?;
        shapes.iter().try_for_each(|&shape| {
            let trial = || pair.trial(shape, self.numbers.dtype());
            let records = self.timing.check_and_time(&pair.both(), trial, Purpose::Versus)?;
            saver.add(pair.named(records))?;
            go_on(&pair.both(), saver)
        })
    }

    /// The built-in implementations and the user's, side by side.
    pub fn all(&self, shapes: &[Shape], saver: &mut Saver) -> Result<()> {
        self.numbers.apply(self.choice.asks_for_gpu())?;
        let user = match self.code.reference {
            Some(_) => self.code.start_alone(&self.choice, self.request(shapes)),
            None => self.code.start(&self.choice, self.request(shapes)),
        }?;
        if user.iter().flat_map(|user| &user.own_op).any(|op| op.is_random_in_training()) {
            self.code.observer.note("the reference is random in training mode, so both are timed in eval mode");
        }
        let swept = match &user {
            Some(user @ User { own_op: Some(op), module, .. }) => {
                self.contest(&[&op.baseline(), module], || user.timing_trial(shapes[0], self.numbers.dtype()), saver)
            }
            _ => {
                let cells = self.own_cells()?;
                let module = user.as_ref().map(|user| &user.module as &dyn Implementation);
                shapes.iter().try_for_each(|&shape| self.at_shape(shape, &cells, module, saver))
            }
        };
        let hint = |error: &_| user.iter().for_each(|user| self.code.hint_at_gpu(user.module.target(), error));
        swept.and_then(|()| require_right(saver.records())).inspect_err(hint)
    }

    fn request(&self, shapes: &[Shape]) -> Request {
        Request { on_gpu: false, is_shape_given: shapes != [DEFAULT_SHAPE], dtype: self.numbers.chosen }
    }

    fn trial(&self, shape: Shape) -> Result<Trial> {
        Recipe::new(shape, self.numbers.dtype(), Rigour::Timing)
            .trial(self.choice.machine.seed, self.code.timed_passes())
    }

    fn tuned(&self, cell: &Cell, shape: Shape) -> Cell {
        if !self.uses_winners {
            return cell.clone();
        }
        with_winner(cell, &self.choice, shape, self.numbers.dtype(), self.timing.clock)
    }

    fn add_ceilings(&self, all: &[&dyn Implementation], saver: &mut Saver) -> Result<()> {
        let measure = |device| measure_ceiling(device, self.numbers.dtype(), cpu::saturate_arithmetic);
        self.timing.add_ceilings(all, saver, measure)
    }

    fn own_cells(&self) -> Result<Vec<Cell>> {
        // Beside a module, our kernels are of interest only where they can be timed.
        if self.code.module.is_some() && !self.choice.machine.wants_gpu() && self.choice.kernel.is_none() {
            return Ok(vec![Cell::naive(tch::Device::Cpu), Cell::fused(tch::Device::Cpu, &self.choice.settings)?]);
        }
        let mut cells = self.choice.every(false)?;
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
        let cells: Vec<Cell> = cells.iter().map(|cell| self.tuned(cell, shape)).collect();
        let all: Vec<&dyn Implementation> = cells.iter().map(|cell| cell as _).chain(module).collect();
        self.contest(&all, || self.trial(shape), saver)
    }

    fn contest(
        &self,
        all: &[&dyn Implementation],
        trial: impl FnOnce() -> Result<Trial>,
        saver: &mut Saver,
    ) -> Result<()> {
        saver.add(self.timing.check_and_time(all, trial, Purpose::Table)?)?;
        self.add_ceilings(all, saver)?;
        go_on(all, saver)
    }
}

/// After a fault on a GPU, or a module's crash, no later shape could run.
fn go_on(all: &[&dyn Implementation], saver: &Saver) -> Result<()> {
    let is_lost = all.iter().any(|implementation| implementation.why_lost().is_some());
    if is_lost { require_right(saver.records()) } else { Ok(()) }
}
