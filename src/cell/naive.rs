//! The equations in plain tch ops. In f64, this is the reference for everything else.

use tch::Tensor;

use super::PerInput;
use crate::Result;

pub fn forward(inputs: PerInput<&Tensor>) -> Result<(Tensor, Tensor)> {
    if inputs.input.dim() == 2 {
        return step(inputs);
    }
    let mut cell = inputs.old_cell.shallow_clone();
    let mut outputs: Vec<Tensor> = Vec::new();
    for input in inputs.input.f_unbind(0)? {
        let old_h = outputs.last().unwrap_or(inputs.old_h);
        let (new_h, new_cell) = step(PerInput { input: &input, old_h, old_cell: &cell, ..inputs })?;
        outputs.push(new_h);
        cell = new_cell;
    }
    Ok((Tensor::f_stack(&outputs, 0)?, cell))
}

fn step(PerInput { input, weights, bias, old_h, old_cell }: PerInput<&Tensor>) -> Result<(Tensor, Tensor)> {
    let gates = Tensor::f_cat(&[old_h, input], 1)?.f_linear(weights, Some(bias))?.f_chunk(3, 1)?;
    let (input_gate, output_gate, candidate) = (gates[0].f_sigmoid()?, gates[1].f_sigmoid()?, gates[2].f_elu()?);
    let new_cell = old_cell.f_add(&candidate.f_mul(&input_gate)?)?;
    Ok((new_cell.f_tanh()?.f_mul(&output_gate)?, new_cell))
}
