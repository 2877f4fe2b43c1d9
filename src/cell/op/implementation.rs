//! A [`Cell`] as the thing under test.

use tch::{Device, Tensor};

use super::{OUTPUT_NAMES, incoming, inputs, workload::CellCalls};
use crate::{
    Result,
    cell::{Cell, Direct, PerInput},
    gpu::{self, Target},
    op::{
        Abilities, Attempt, Call, Dimensions, Identity, Implementation, NamedTensors, Route, TimedCalls, Timetable,
        gradient_name,
    },
    torch,
};

impl Implementation for Cell {
    fn identity(&self) -> &Identity {
        &self.identity
    }

    fn abilities(&self) -> Abilities {
        Abilities { has_direct_calls: true, ..Abilities::default() }
    }

    fn device(&self) -> Device {
        self.device
    }

    fn target(&self) -> Option<Target> {
        match self.device {
            Device::Cuda(index) => Some(Target::Gpu(index)),
            _ => self.identity.emulated.then(|| Target::emulator(false)),
        }
    }

    fn call(&self, call: &Call) -> Attempt<NamedTensors> {
        let direct = if let Route::Direct(allocator) = call.route { self.direct(Some(allocator)) } else { None };
        let answers = direct.map_or_else(
            || through_autograd(call, |inputs| self.forward(inputs)),
            |direct| self.directly(&direct, call),
        );
        let answers = answers.map_err(|error| gpu::blame_fault(self.device, error))?;
        gpu::synchronize(self.device)?;
        Ok(answers)
    }

    fn timed_calls(&self, timetable: &Timetable) -> Result<Box<dyn TimedCalls + '_>> {
        Ok(Box::new(CellCalls::new(self, timetable)?))
    }

    fn has_backward(&self) -> bool {
        self.has_backward()
    }

    fn check_addresses(&self, dimensions: &Dimensions) -> Attempt<bool> {
        Ok(self.check_addresses(dimensions.into())?)
    }
}

impl Cell {
    fn directly(&self, direct: &Direct, call: &Call) -> Result<NamedTensors> {
        let inputs = inputs(&call.case.inputs);
        let forward = direct.forward(inputs, !call.wanted.is_empty())?;
        // A fault is then known to be one pass's.
        gpu::synchronize(self.device)?;
        if call.wanted.is_empty() {
            return named_outputs(&forward.new_h, &forward.new_cell);
        }
        let wanted = PerInput::NAMES.map(|name| call.wanted.contains(&name));
        let gradients = direct.backward(inputs, &forward, incoming(&call.case.incoming), wanted)?;
        named_answers(&forward.new_h, &forward.new_cell, gradients.into_array())
    }
}

pub fn through_autograd(
    call: &Call,
    forward: impl FnOnce(PerInput<&Tensor>) -> Result<(Tensor, Tensor)>,
) -> Result<NamedTensors> {
    let leaf = |name: &str, tensor: &Tensor| Ok(tensor.f_detach()?.f_set_requires_grad(call.wanted.contains(&name))?);
    let leaves = call.case.inputs.map(leaf)?;
    let (new_h, new_cell) = forward(inputs(&leaves))?;
    let outputs = [&new_h, &new_cell].into_iter().zip(incoming(&call.case.incoming));
    let used: Vec<_> = outputs.filter_map(|(output, gradient)| Some((output, gradient?))).collect();
    let mut answers = named_outputs(&new_h, &new_cell)?;
    if !used.is_empty() && !call.wanted.is_empty() {
        let wanted: Vec<&Tensor> = call.wanted.iter().map(|name| &leaves[name]).collect();
        for (name, gradient) in call.wanted.iter().zip(torch::grad(&used, &wanted, false)?) {
            gradient.into_iter().for_each(|gradient| answers.insert(&gradient_name(name), gradient));
        }
    }
    Ok(answers)
}

fn named_outputs(new_h: &Tensor, new_cell: &Tensor) -> Result<NamedTensors> {
    Ok(OUTPUT_NAMES.into_iter().zip([new_h.f_detach()?, new_cell.f_detach()?]).collect())
}

/// `gradients` are in the order of the inputs.
pub fn named_answers(new_h: &Tensor, new_cell: &Tensor, gradients: [Option<Tensor>; 5]) -> Result<NamedTensors> {
    let mut answers = named_outputs(new_h, new_cell)?;
    for (name, gradient) in PerInput::GRADIENT_NAMES.into_array().into_iter().zip(gradients) {
        gradient.into_iter().for_each(|gradient| answers.insert(name, gradient));
    }
    Ok(answers)
}
