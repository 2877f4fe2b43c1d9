//! What is timed of a cell: a forward and a backward phase.

use tch::{Kind, Tensor};

use super::{incoming, inputs, leaves};
use crate::{
    Error, Result,
    cell::{Cell, PerInput},
    gpu,
    op::{Case, Mode, NamedTensors},
    timing::{Stopwatch, Workload},
    torch,
};

pub struct CellWorkload<'a> {
    cell: &'a Cell,
    mode: Mode,
    leaves: NamedTensors,
    parameters: [Tensor; 2],
    grad_h: Tensor,
    grad_cell: Tensor,
}

impl<'a> CellWorkload<'a> {
    pub fn new(cell: &'a Cell, case: &Case, mode: Mode) -> Result<Self> {
        let [Some(grad_h), Some(grad_cell)] = incoming(&case.incoming) else {
            return Err(Error::Invalid("a timed case needs both incoming gradients".into()));
        };
        let (grad_h, grad_cell) = (grad_h.f_to_device(cell.device)?, grad_cell.f_to_device(cell.device)?);
        let leaves = leaves(case, cell.device)?;
        let parameters = ["weights", "bias"].map(|name| leaves[name].shallow_clone());
        Ok(Self { cell, mode, leaves, parameters, grad_h, grad_cell })
    }

    fn run_passes(&mut self, watch: &mut Stopwatch) -> Result<()> {
        let Self { cell, grad_h, grad_cell, parameters, .. } = self;
        parameters.iter_mut().for_each(torch::clear_grad);
        let (inputs, grad_h, grad_cell) = (inputs(&self.leaves), &*grad_h, &*grad_cell);
        if !cell.has_backward() {
            let _untracked = tch::no_grad_guard();
            return watch.time_passes("forward", |_| cell.forward(inputs)).map(drop);
        }
        if let Some(direct) = cell.direct(None).filter(|_| self.mode == Mode::Direct) {
            let forwards = watch.time_passes("forward", |_| direct.forward(inputs, true))?;
            let incoming = [Some(grad_h), Some(grad_cell)];
            let backward = |pass: usize| direct.backward(inputs, &forwards[pass], incoming, PerInput::all(true));
            return watch.time_passes("backward", backward).map(drop);
        }
        let outputs = watch.time_passes("forward", |_| cell.forward(inputs))?;
        if self.mode == Mode::Direct {
            let backward = |pass: usize| {
                let (new_h, new_cell) = &outputs[pass];
                torch::grad(&[(new_h, grad_h), (new_cell, grad_cell)], &inputs.into_array(), false)
            };
            return watch.time_passes("backward", backward).map(drop);
        }
        let backward = |pass: usize| {
            if pass > 0 {
                // Only a GPU's events time several passes, and they do not see this work of the host.
                parameters.iter_mut().for_each(torch::clear_grad);
            }
            let (new_h, new_cell) = &outputs[pass];
            Ok(new_h.f_sum(None::<Kind>)?.f_add(&new_cell.f_sum(None::<Kind>)?)?.f_backward()?)
        };
        watch.time_passes("backward", backward).map(drop)
    }
}

impl Workload for CellWorkload<'_> {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        self.run_passes(watch).map_err(|error| gpu::blame_fault(self.cell.device, error))
    }
}
