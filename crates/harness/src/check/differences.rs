//! Checks backward against finite differences of the same implementation's forward, in f64.

use approx::abs_diff_eq;
use tch::{Kind, Tensor};

use super::compare::{position, values};
use crate::{
    Error, Result, interrupt,
    op::{Call, Case, Implementation, NamedTensors, Random, Signature, gradient_name},
};

const STEP: f64 = 1e-6;
/// A central difference has noise near 1e-10 of the outputs, and an error near `STEP` across ELU's kink.
const RELATIVE_TOLERANCE: f64 = 1e-5;
const NOISE: f64 = 1e-8;
const DIRECTIONS: usize = 3;
const MOST_INPUT_ELEMENTS: usize = 5_000;
const MOST_OUTPUT_ELEMENTS: usize = 1_000;

/// Whether the whole Jacobian is small enough to find: it takes two calls for each input element.
pub fn jacobian_is_affordable(case: &Case) -> bool {
    let elements = |tensors: &NamedTensors| tensors.iter().map(|(_, tensor)| tensor.numel()).sum::<usize>();
    elements(&case.inputs) <= MOST_INPUT_ELEMENTS && elements(&case.incoming) <= MOST_OUTPUT_ELEMENTS
}

/// An implementation as a function from its inputs to one vector.
struct Function<'a> {
    implementation: &'a dyn Implementation,
    case: Case,
    inputs: Vec<&'a str>,
    /// Each output that has a gradient, with that gradient's name.
    outputs: Vec<(&'a str, &'a str)>,
}

impl<'a> Function<'a> {
    fn new(implementation: &'a dyn Implementation, signature: &'a Signature, case: &Case) -> Result<Self> {
        let outputs = signature.outputs.iter().filter_map(|output| Some((&*output.name, output.incoming.as_deref()?)));
        let case = case.map(|_, tensor| Ok(tensor.f_to_device(implementation.device())?))?;
        Ok(Self { implementation, case, inputs: signature.differentiable(), outputs: outputs.collect() })
    }

    fn call(&self, wanted: &[&str], change: impl FnMut(&str, &Tensor) -> Result<Tensor>) -> Result<NamedTensors> {
        interrupt::check()?;
        Ok(self.implementation.call(&Call::through_autograd(&self.case.map(change)?, wanted))?)
    }

    /// The outputs, with one input moved.
    fn value(&self, movement: Option<(&str, &Tensor)>) -> Result<Tensor> {
        let found = self.call(&[], |name, tensor| match movement {
            Some((moved, by)) if moved == name => Ok(tensor.f_add(&by.f_view_as(tensor)?)?),
            _ => Ok(tensor.shallow_clone()),
        })?;
        let flat = |&(name, incoming): &(&str, &str)| take(&found, name, &self.case.incoming[incoming]);
        Ok(Tensor::f_cat(&self.outputs.iter().map(flat).collect::<Result<Vec<_>>>()?, 0)?)
    }

    /// The outputs' rate of change as one input moves along `direction`.
    fn slope(&self, input: &str, direction: &Tensor) -> Result<Tensor> {
        let at = |step: f64| self.value(Some((input, &direction.f_mul_scalar(step)?)));
        Ok(at(STEP)?.f_sub(&at(-STEP)?)?.f_div_scalar(2.0 * STEP)?)
    }

    /// Of each input, flat, given the gradient of the one vector.
    fn gradients(&self, incoming: &Tensor) -> Result<Vec<Tensor>> {
        let lengths: Vec<i64> = self.outputs.iter().map(|(_, name)| self.case.incoming[name].numel() as i64).collect();
        let parts = incoming.f_split_with_sizes(lengths, 0)?;
        let found = self.call(&self.inputs, |name, tensor| {
            let part = self.outputs.iter().zip(&parts).find(|((_, incoming), _)| *incoming == name);
            Ok(part.map_or(Ok(tensor.shallow_clone()), |(_, part)| part.f_view_as(tensor))?)
        })?;
        self.inputs.iter().map(|input| take(&found, &gradient_name(input), &self.case.inputs[input])).collect()
    }

    fn unit(&self, length: usize, index: usize) -> Result<Tensor> {
        let unit = Tensor::f_zeros([length as i64], (Kind::Double, self.implementation.device()))?;
        let _ = unit.f_get(index as i64)?.f_fill_(1.0)?;
        Ok(unit)
    }

    /// Of an element of the one vector.
    fn output_name(&self, mut element: usize) -> String {
        for (name, incoming) in &self.outputs {
            let like = &self.case.incoming[incoming];
            match element.checked_sub(like.numel()) {
                None => return format!("{name}{:?}", position(element, &like.size())),
                Some(rest) => element = rest,
            }
        }
        String::new()
    }
}

/// The answer of this name, flat.
fn take(answers: &NamedTensors, name: &str, like: &Tensor) -> Result<Tensor> {
    match answers.get(name) {
        Some(found) if found.size() == like.size() && found.kind() == like.kind() => Ok(found.f_reshape(-1)?),
        Some(_) => Err(Error::Failed(format!("`{name}` is not f64 of shape {:?}", like.size()))),
        None => Err(Error::Failed(format!("`{name}` is missing"))),
    }
}

/// Compares the derivative of every output element by every input element.
pub fn check_jacobian(implementation: &dyn Implementation, signature: &Signature, case: &Case) -> Result<()> {
    let function = Function::new(implementation, signature, case)?;
    let outputs = values(&function.value(None)?)?;
    let row = |output| function.gradients(&function.unit(outputs.len(), output)?)?.iter().map(values).collect();
    let rows = (0..outputs.len()).map(row).collect::<Result<Vec<Vec<_>>>>()?;
    for (index, name) in function.inputs.iter().enumerate() {
        let input = &case.inputs[name];
        for element in 0..input.numel() {
            let slopes = values(&function.slope(name, &function.unit(input.numel(), element)?)?)?;
            for (output, (row, numerical)) in rows.iter().zip(slopes).enumerate() {
                let tolerance = RELATIVE_TOLERANCE * numerical.abs() + NOISE * (1.0 + outputs[output].abs());
                require_close(name, row[index][element], numerical, tolerance, || {
                    let output = function.output_name(output);
                    format!("the derivative of {output} by {name}{:?}", position(element, &input.size()))
                })?;
            }
        }
    }
    Ok(())
}

/// Compares `u * J * v` for a few random `u` and `v` for each input, which takes a few calls at any size.
pub fn check_projections(
    implementation: &dyn Implementation,
    signature: &Signature,
    case: &Case,
    seed: u64,
) -> Result<()> {
    let function = Function::new(implementation, signature, case)?;
    let outputs = function.value(None)?;
    // Not the case's own seed, or the directions would be the inputs.
    let mut random = Random::new(!seed);
    let mut normal = |like: &Tensor| Ok::<_, Error>(random.normal_like(like)?.f_to_device(implementation.device())?);
    let norm = |tensor: &Tensor| Ok::<_, Error>(tensor.f_norm()?.f_double_value(&[])?);
    for _ in 0..DIRECTIONS {
        let incoming = normal(&outputs)?;
        for (name, gradient) in function.inputs.iter().zip(function.gradients(&incoming)?) {
            let direction = normal(&gradient)?;
            let analytical = gradient.f_dot(&direction)?.f_double_value(&[])?;
            let slope = function.slope(name, &direction)?;
            let numerical = slope.f_dot(&incoming)?.f_double_value(&[])?;
            let tolerance = RELATIVE_TOLERANCE * norm(&slope)? + NOISE * norm(&outputs)?;
            require_close(name, analytical, numerical, tolerance, || "a random projection".into())?;
        }
    }
    Ok(())
}

fn require_close(
    input: &str,
    analytical: f64,
    numerical: f64,
    tolerance: f64,
    what: impl Fn() -> String,
) -> Result<()> {
    if tolerance.is_finite() && abs_diff_eq!(analytical, numerical, epsilon = tolerance) {
        return Ok(());
    }
    Err(Error::Failed(format!(
        "`{}` is wrong: {} is {analytical:e} by backward and {numerical:e} by finite differences",
        gradient_name(input),
        what()
    )))
}
