//! What is timed of a cell: a forward and a backward phase.

use tch::{Kind, Tensor};

use super::{implementation::named_answers, incoming, inputs, leaves};
use crate::{
    Error, Result,
    cell::{Cell, PerInput},
    gpu,
    op::{Feed, Mode, NamedTensors, TimedCalls, Timetable},
    timing::Stopwatch,
    torch,
};

pub struct CellCalls<'a> {
    cell: &'a Cell,
    mode: Mode,
    leaves: NamedTensors,
    sets: Vec<NamedTensors>,
    scaled: Vec<String>,
    grad_h: Tensor,
    grad_cell: Tensor,
}

/// Of the last pass of a run.
struct Results {
    outputs: (Tensor, Tensor),
    /// Absent where backward leaves them in the leaves, or does not run.
    gradients: Option<[Option<Tensor>; 5]>,
}

impl<'a> CellCalls<'a> {
    pub fn new(cell: &'a Cell, Timetable { case, sets, scaled, mode }: &Timetable) -> Result<Self> {
        let [Some(grad_h), Some(grad_cell)] = incoming(&case.incoming) else {
            return Err(Error::Invalid("a timed case needs both incoming gradients".into()));
        };
        let on_device = |set: &NamedTensors| set.map(|_, tensor| Ok(tensor.f_to_device(cell.device)?));
        Ok(Self {
            cell,
            mode: if cell.has_backward() { *mode } else { Mode::NoGrad },
            leaves: leaves(case, cell.device)?,
            sets: sets.iter().map(on_device).collect::<Result<_>>()?,
            scaled: scaled.iter().map(|&name| name.into()).collect(),
            grad_h: grad_h.f_to_device(cell.device)?,
            grad_cell: grad_cell.f_to_device(cell.device)?,
        })
    }

    fn feed(&mut self, feed: Feed) -> Result<()> {
        let _untracked = tch::no_grad_guard();
        let (set, factor) = match feed {
            Feed::Scaled(factor) => (0, Some(factor)),
            Feed::Known { set, .. } => (set, None),
        };
        for (name, values) in self.sets[set].iter() {
            let mut leaf = self.leaves[name].shallow_clone();
            leaf.f_copy_(values)?;
            if let Some(factor) = factor.filter(|_| self.scaled.iter().any(|scaled| scaled == name)) {
                drop(leaf.f_mul_scalar_(factor)?);
            }
        }
        Ok(())
    }

    fn clear_gradients(&self) {
        self.leaves.iter().for_each(|(_, leaf)| torch::clear_grad(&mut leaf.shallow_clone()));
    }

    fn run_passes(&self, watch: &mut Stopwatch) -> Result<Option<Results>> {
        let Self { cell, grad_h, grad_cell, .. } = self;
        let inputs = inputs(&self.leaves);
        if !self.mode.has_backward() {
            let _untracked = tch::no_grad_guard();
            let outputs = watch.time_passes("forward", |_| cell.forward(inputs))?.pop();
            return Ok(outputs.map(|outputs| Results { outputs, gradients: None }));
        }
        if let Some(direct) = cell.direct(None).filter(|_| self.mode == Mode::Direct) {
            let mut forwards = watch.time_passes("forward", |_| direct.forward(inputs, true))?;
            let incoming = [Some(grad_h), Some(grad_cell)];
            let backward = |pass: usize| direct.backward(inputs, &forwards[pass], incoming, PerInput::all(true));
            let gradients = watch.time_passes("backward", backward)?.pop().map(PerInput::into_array);
            return Ok(forwards.pop().map(|last| Results { outputs: (last.new_h, last.new_cell), gradients }));
        }
        self.clear_gradients();
        let mut outputs = watch.time_passes("forward", |_| cell.forward(inputs))?;
        if self.mode == Mode::Direct {
            let backward = |pass: usize| {
                let (new_h, new_cell) = &outputs[pass];
                torch::grad(&[(new_h, grad_h), (new_cell, grad_cell)], &inputs.into_array(), false)
            };
            let gradients = watch.time_passes("backward", backward)?.pop().and_then(|last| last.try_into().ok());
            return Ok(outputs.pop().map(|outputs| Results { outputs, gradients }));
        }
        let backward = |pass: usize| {
            if pass > 0 {
                // Only a GPU's events time several passes, and they do not see this work of the host.
                self.clear_gradients();
            }
            let (new_h, new_cell) = &outputs[pass];
            Ok(new_h.f_sum(None::<Kind>)?.f_add(&new_cell.f_sum(None::<Kind>)?)?.f_backward()?)
        };
        watch.time_passes("backward", backward)?;
        Ok(outputs.pop().map(|outputs| Results { outputs, gradients: None }))
    }
}

impl TimedCalls for CellCalls<'_> {
    fn run(&mut self, feeds: &mut dyn FnMut() -> Feed, watch: &mut Stopwatch) -> Result<Vec<(usize, NamedTensors)>> {
        let feed = feeds();
        let results = self.feed(feed).and_then(|()| self.run_passes(watch));
        let results = results.map_err(|error| gpu::blame_fault(self.cell.device, error))?;
        let (Feed::Known { set, .. }, Some(Results { outputs, gradients })) = (feed, results) else {
            return Ok(Vec::new());
        };
        let in_leaves = || inputs(&self.leaves).into_array().map(|leaf| Some(leaf.grad()).filter(Tensor::defined));
        Ok(vec![(set, named_answers(&outputs.0, &outputs.1, gradients.unwrap_or_else(in_leaves))?)])
    }
}
