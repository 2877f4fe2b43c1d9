//! Exact counts of one forward and one backward, from the emulator.

use crate::{
    Error, Result,
    check::Verified,
    gpu::{
        emulator::{Observation, observe},
        virtual_gpu::Profile,
    },
};

pub struct Counts {
    pub forward: Profile,
    pub backward: Profile,
}

impl Counts {
    /// With every gradient wanted. The profiles are empty unless the cell runs on the emulator.
    pub fn of(verified: &Verified) -> Result<Self> {
        let (case, profiled) = (verified.case(), Observation { profiled: true, ..Observation::default() });
        let direct =
            verified.cell().direct(None).ok_or_else(|| Error::Invalid("`py` has no kernels to count".into()))?;
        let (inputs, incoming) = (case.inputs.each_ref(), case.incoming.each_ref().map(Option::as_ref));
        let (outputs, forward) = observe(profiled, || direct.forward(inputs, true))?;
        let (gradients, backward) = observe(profiled, || direct.backward(inputs, &outputs?, incoming, [true; 5]))?;
        gradients.map(|_| Self { forward: forward.profile, backward: backward.profile })
    }

    pub fn both(mut self) -> Profile {
        self.backward.kernels.into_iter().for_each(|kernel| self.forward.add(kernel));
        self.forward
    }
}
