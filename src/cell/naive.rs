//! The equations in plain tch ops. In f64, this is the reference for everything else.

use tch::Tensor;

use super::{Dtype, PerInput};
use crate::Result;

type Function<'a> = &'a dyn Fn(&Tensor) -> Result<Tensor>;

/// The operations whose rounding differs between right implementations.
#[derive(Clone, Copy)]
pub struct Arithmetic<'a> {
    /// Is applied where a 16-bit implementation stores a value between operations: to the gates and to `new_h`.
    pub store: &'a dyn Fn(Tensor) -> Result<Tensor>,
    pub sigmoid: Function<'a>,
    pub tanh: Function<'a>,
}

impl Arithmetic<'_> {
    pub const LIBTORCH: Self = Self { store: &Ok, sigmoid: &|x| Ok(x.f_sigmoid()?), tanh: &|x| Ok(x.f_tanh()?) };
}

pub fn forward(inputs: PerInput<&Tensor>, dtype: Dtype, arithmetic: Arithmetic) -> Result<(Tensor, Tensor)> {
    let Arithmetic { store, sigmoid, tanh } = arithmetic;
    // f32 and f64 do not pay for conversions that change nothing.
    let convert = |tensor: Tensor, to: Dtype| if dtype.is_16_bit() { tensor.f_to_kind(to.kind()) } else { Ok(tensor) };
    let step = |PerInput { input, weights, bias, old_h, old_cell }: PerInput<&Tensor>| -> Result<(Tensor, Tensor)> {
        let gates = store(Tensor::f_cat(&[old_h, input], 1)?.f_linear(weights, Some(bias))?)?;
        let gates = convert(gates, dtype.of_sums())?.f_chunk(3, 1)?;
        let (input_gate, output_gate, candidate) = (sigmoid(&gates[0])?, sigmoid(&gates[1])?, gates[2].f_elu()?);
        let new_cell = old_cell.f_add(&candidate.f_mul(&input_gate)?)?;
        Ok((store(convert(tanh(&new_cell)?.f_mul(&output_gate)?, dtype)?)?, new_cell))
    };
    if inputs.input.dim() == 2 {
        let (new_h, new_cell) = step(inputs)?;
        return Ok((new_h, convert(new_cell, dtype)?));
    }
    // Each step converts these back, so that the steps' gradients are summed in the wide dtype.
    let widened = |tensor: &Tensor| convert(tensor.shallow_clone(), dtype.of_sums());
    let (weights, bias, mut cell) = (widened(inputs.weights)?, widened(inputs.bias)?, inputs.old_cell.shallow_clone());
    let mut outputs: Vec<Tensor> = Vec::new();
    for input in inputs.input.f_unbind(0)? {
        let (weights, bias) = (&convert(weights.shallow_clone(), dtype)?, &convert(bias.shallow_clone(), dtype)?);
        let old_h = outputs.last().unwrap_or(inputs.old_h);
        let (new_h, new_cell) = step(PerInput { input: &input, weights, bias, old_h, old_cell: &cell })?;
        outputs.push(new_h);
        cell = new_cell;
    }
    Ok((Tensor::f_stack(&outputs, 0)?, convert(cell, dtype)?))
}
