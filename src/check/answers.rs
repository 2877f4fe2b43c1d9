//! The seven tensors that a run gives, and how to get them through autograd.

use tch::Tensor;

use crate::{
    Result,
    cell::{Cell, Gradients, Inputs},
    torch,
};

pub const NAMES: [&str; 7] = ["new_h", "new_cell", "d_input", "d_weights", "d_bias", "d_old_h", "d_old_cell"];

/// In the order of `NAMES`; absent where not asked for.
pub struct Answers(pub [Option<Tensor>; 7]);

impl Answers {
    pub fn new(new_h: Tensor, new_cell: Tensor, [a, b, c, d, e]: Gradients) -> Self {
        Self([Some(new_h), Some(new_cell), a, b, c, d, e])
    }

    /// Both outputs, and the gradient of each input that requires one, if there is an incoming gradient.
    pub fn through_autograd(cell: &Cell, inputs: Inputs, incoming: [Option<&Tensor>; 2]) -> Result<Self> {
        let (new_h, new_cell) = cell.forward(inputs)?;
        let used: Vec<_> = [&new_h, &new_cell]
            .into_iter()
            .zip(incoming)
            .filter_map(|(output, found)| Some((output, found?)))
            .collect();
        let wanted: Vec<usize> = (0..5).filter(|&index| inputs[index].requires_grad()).collect();
        let mut gradients = Gradients::default();
        if !used.is_empty() && !wanted.is_empty() {
            let found = torch::grad(&used, &wanted.iter().map(|&index| inputs[index]).collect::<Vec<_>>(), false)?;
            wanted.into_iter().zip(found).for_each(|(index, gradient)| gradients[index] = gradient);
        }
        Ok(Self::new(new_h.f_detach()?, new_cell.f_detach()?, gradients))
    }

    pub fn named(&self) -> impl Iterator<Item = (&'static str, &Tensor)> {
        NAMES.into_iter().zip(&self.0).filter_map(|(name, tensor)| Some((name, tensor.as_ref()?)))
    }
}
