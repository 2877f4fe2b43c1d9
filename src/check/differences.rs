//! Checks backward against finite differences of the same implementation's forward, in f64.

use approx::abs_diff_eq;
use tch::{Kind, Tensor};

use super::{
    Case, Random,
    compare::{position, values},
};
use crate::{
    Error, Result,
    cell::{Cell, GRADIENT_NAMES, INPUT_NAMES, Shape},
    interrupt, torch,
};

const STEP: f64 = 1e-6;
/// A central difference has noise near 1e-10 of the outputs, and an error near `STEP` across ELU's kink.
const RELATIVE_TOLERANCE: f64 = 1e-5;
const NOISE: f64 = 1e-8;
const DIRECTIONS: usize = 3;
const MOST_INPUT_ELEMENTS: usize = 5_000;
const MOST_OUTPUT_ELEMENTS: usize = 1_000;

/// Whether the whole Jacobian is small enough to find: it takes two calls for each input element.
pub fn jacobian_is_affordable(shape: Shape) -> bool {
    let inputs: usize = shape.input_sizes().iter().map(|sizes| sizes.iter().product::<usize>()).sum();
    inputs <= MOST_INPUT_ELEMENTS && (shape.rows() + shape.batch) * shape.state <= MOST_OUTPUT_ELEMENTS
}

/// The cell as a function from its inputs to one vector.
struct Function<'a> {
    cell: &'a Cell,
    leaves: [Tensor; 5],
    outputs: Tensor,
}

impl<'a> Function<'a> {
    fn new(cell: &'a Cell, case: &Case) -> Result<Self> {
        let leaves = case.leaves(cell.device())?;
        Ok(Self { cell, outputs: joined_outputs(cell, &leaves)?, leaves })
    }

    /// The outputs' rate of change as one input moves along `direction`.
    fn slope(&self, index: usize, direction: &Tensor) -> Result<Tensor> {
        interrupt::check()?;
        let at = |step: f64| {
            let mut inputs = self.leaves.each_ref().map(Tensor::detach);
            inputs[index] = inputs[index].f_add(&direction.f_mul_scalar(step)?.f_view_as(&inputs[index])?)?;
            joined_outputs(self.cell, &inputs)
        };
        Ok(at(STEP)?.f_sub(&at(-STEP)?)?.f_div_scalar(2.0 * STEP)?)
    }

    fn gradients(&self, incoming: &Tensor) -> Result<Vec<Tensor>> {
        let found = torch::grad(&[(&self.outputs, incoming)], &self.leaves.each_ref(), true)?;
        let present =
            |(found, name): (Option<Tensor>, _)| found.ok_or_else(|| Error::Failed(format!("`{name}` is missing")));
        found.into_iter().zip(GRADIENT_NAMES).map(present).collect()
    }

    fn unit(&self, length: usize, index: usize) -> Result<Tensor> {
        let unit = Tensor::f_zeros([length as i64], (Kind::Double, self.cell.device()))?;
        let _ = unit.f_get(index as i64)?.f_fill_(1.0)?;
        Ok(unit)
    }
}

fn joined_outputs(cell: &Cell, inputs: &[Tensor; 5]) -> Result<Tensor> {
    let (new_h, new_cell) = cell.forward(inputs.each_ref())?;
    Ok(Tensor::f_cat(&[new_h.f_view(-1)?, new_cell.f_view(-1)?], 0)?)
}

/// Compares the derivative of every output element by every input element.
pub fn check_jacobian(cell: &Cell, case: &Case) -> Result<()> {
    let function = Function::new(cell, case)?;
    let outputs = values(&function.outputs)?;
    let row = |output| function.gradients(&function.unit(outputs.len(), output)?)?.iter().map(values).collect();
    let rows = (0..outputs.len()).map(row).collect::<Result<Vec<Vec<_>>>>()?;
    let output_name = |output: usize| {
        let sizes: Vec<i64> = case.shape.per_step(case.shape.state).iter().map(|&size| size as i64).collect();
        match output.checked_sub(case.shape.rows() * case.shape.state) {
            None => format!("new_h{:?}", position(output, &sizes)),
            Some(element) => format!("new_cell{:?}", position(element, &sizes[sizes.len() - 2..])),
        }
    };
    for (index, input) in function.leaves.iter().enumerate() {
        for element in 0..input.numel() {
            let slopes = values(&function.slope(index, &function.unit(input.numel(), element)?)?)?;
            for (output, (row, numerical)) in rows.iter().zip(slopes).enumerate() {
                let tolerance = RELATIVE_TOLERANCE * numerical.abs() + NOISE * (1.0 + outputs[output].abs());
                require_close(index, row[index][element], numerical, tolerance, || {
                    format!(
                        "the derivative of {} by {}{:?}",
                        output_name(output),
                        INPUT_NAMES[index],
                        position(element, &input.size())
                    )
                })?;
            }
        }
    }
    Ok(())
}

/// Compares `u * J * v` for a few random `u` and `v` for each input, which takes a few calls at any size.
pub fn check_projections(cell: &Cell, case: &Case, seed: u64) -> Result<()> {
    let function = Function::new(cell, case)?;
    // Not the case's own seed, or the directions would be the inputs.
    let mut random = Random::new(!seed);
    let mut normal = |like: &Tensor| Ok::<_, Error>(random.normal(&[like.numel()], 1.0)?.f_to_device(cell.device())?);
    let norm = |tensor: &Tensor| Ok::<_, Error>(tensor.f_norm()?.f_double_value(&[])?);
    for _ in 0..DIRECTIONS {
        let incoming = normal(&function.outputs)?;
        for (index, gradient) in function.gradients(&incoming)?.iter().enumerate() {
            let direction = normal(gradient)?;
            let analytical = gradient.f_reshape(-1)?.f_dot(&direction)?.f_double_value(&[])?;
            let slope = function.slope(index, &direction)?;
            let numerical = slope.f_dot(&incoming)?.f_double_value(&[])?;
            let tolerance = RELATIVE_TOLERANCE * norm(&slope)? + NOISE * norm(&function.outputs)?;
            require_close(index, analytical, numerical, tolerance, || "a random projection".into())?;
        }
    }
    Ok(())
}

fn require_close(
    index: usize,
    analytical: f64,
    numerical: f64,
    tolerance: f64,
    what: impl Fn() -> String,
) -> Result<()> {
    if tolerance.is_finite() && abs_diff_eq!(analytical, numerical, epsilon = tolerance) {
        return Ok(());
    }
    let name = GRADIENT_NAMES[index];
    Err(Error::Failed(format!(
        "`{name}` is wrong: {} is {analytical:e} by backward and {numerical:e} by finite differences",
        what()
    )))
}
