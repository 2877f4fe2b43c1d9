//! Exact counts of one forward and one backward, from the emulator.

use crate::{
    Error, Result,
    cell::{
        Cell, PerInput,
        op::{incoming, inputs},
    },
    gpu::{
        emulator::{Observation, observe},
        virtual_gpu::{Profile, control::Findings},
    },
    op::Case,
};

pub struct Counts {
    pub forward: Profile,
    pub backward: Profile,
}

impl Counts {
    /// With every gradient wanted. The profiles are empty unless the cell runs on the emulator.
    pub fn of(cell: &Cell, case: &Case, observation: Observation) -> Result<Self> {
        let for_card = |findings: Findings| Profile { card: observation.card, ..findings.profile };
        let direct = cell.direct(None).ok_or_else(|| Error::Invalid("`py` has no kernels to count".into()))?;
        let inputs = inputs(&case.inputs);
        let incoming = incoming(&case.incoming);
        let (outputs, forward) = observe(observation, || direct.forward(inputs, cell.has_backward()))?;
        if !cell.has_backward() {
            return outputs.map(|_| Self { forward: for_card(forward), backward: Profile::default() });
        }
        let (gradients, backward) =
            observe(observation, || direct.backward(inputs, &outputs?, incoming, PerInput::all(true)))?;
        gradients.map(|_| Self { forward: for_card(forward), backward: for_card(backward) })
    }

    pub fn both(mut self) -> Profile {
        self.backward.kernels.into_iter().for_each(|kernel| self.forward.add(kernel));
        self.forward
    }
}
