//! The LLTM's cases: generated, read from a file, and cropped.

use std::path::Path;

use tch::{Device, Tensor};

use super::{INCOMING_NAMES, INPUT_NAMES};
use crate::{
    Error, Result,
    cell::{Dtype, PerInput, Problem, Shape},
    memory,
    op::{Case, NamedTensors, Random},
    tensors,
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Values {
    /// Parameters uniform in ±1/√S, and everything else standard normal.
    Normal,
    /// Everything near 1e-6, where an absolute tolerance would pass zeros.
    Tiny,
    /// Gates in the hundreds, beyond the range of exp.
    Huge,
    /// Gates in the tens, where their slopes vanish.
    Saturating,
    /// All zeros but the candidate's bias, with incoming gradients of one.
    Candidate(f64),
}

pub fn inputs(tensors: &NamedTensors) -> PerInput<&Tensor> {
    PerInput::NAMES.map(|name| &tensors[name])
}

/// `grad_h` and `grad_cell`; absent for an output that is not used.
pub fn incoming(tensors: &NamedTensors) -> [Option<&Tensor>; 2] {
    INCOMING_NAMES.map(|name| tensors.get(name))
}

/// Copies of the inputs that require gradients.
pub fn leaves(case: &Case, device: Device) -> Result<NamedTensors> {
    case.inputs
        .map(|_, tensor| Ok(tensor.f_to_device_(device, tensor.kind(), false, true)?.f_set_requires_grad(true)?))
}

/// Bytes that checking and timing a shape may hold at once: several copies of each tensor, most in f64, and as
/// many again for the tolerances and for the timed runs' true answers.
pub fn memory_needed(shape: Shape) -> f64 {
    let [batch, features, state, steps] =
        [shape.batch, shape.features, shape.state, shape.step_count()].map(|size| size as f64);
    let graph_per_step = 30_000.0;
    2.0 * 8.0 * (16.0 * 3.0 * state * (state + features) + steps * batch * (50.0 * state + 20.0 * features))
        + steps * graph_per_step
}

pub fn generate(shape: Shape, dtype: Dtype, values: Values, seed: u64) -> Result<Case> {
    memory::require(&format!("shape {shape}"), memory_needed(shape), memory::available())?;
    let (data, weight_scale, bias_scale, gradients) = match values {
        Values::Normal => (1.0, 1.0, 1.0, 1.0),
        // f16 holds only 6e-5 to 65504 at full precision.
        Values::Tiny if dtype == Dtype::F16 => (3e-2, 1.0, 3e-2, 0.1),
        Values::Huge if dtype == Dtype::F16 => (100.0, 1.0, 1.0, 1.0),
        Values::Tiny => (1e-6, 1.0, 1e-6, 1e-6),
        Values::Huge => (500.0, 1.0, 1.0, 1e6),
        Values::Saturating => (4.0, 8.0, 8.0, 1.0),
        Values::Candidate(_) => (0.0, 0.0, 0.0, 0.0),
    };
    let mut random = Random::new(seed);
    let gates = 3 * shape.state;
    let state = [shape.batch, shape.state];
    let bound = 1.0 / (shape.state as f64).sqrt();
    let inputs = NamedTensors::from_iter([
        ("input", random.normal(&shape.per_step(shape.features), data)?),
        ("weights", random.uniform(&[gates, shape.depth()], bound * weight_scale)?),
        ("bias", random.uniform(&[1, gates], bound * bias_scale)?),
        ("old_h", random.normal(&state, data)?),
        ("old_cell", random.normal(&state, data)?),
    ]);
    let mut incoming = random_incoming(&mut random, shape, gradients)?;
    if let Values::Candidate(candidate) = values {
        let _ = inputs["bias"].f_chunk(3, 1)?[2].f_fill_(candidate)?;
        incoming = incoming.map(|_, gradient| Ok(gradient.f_ones_like()?))?;
    }
    Case::new(inputs, incoming, shape.into()).to_kind(dtype.kind())
}

fn random_incoming(random: &mut Random, shape: Shape, scale: f64) -> Result<NamedTensors> {
    Ok(NamedTensors::from_iter([
        ("grad_h", random.normal(&shape.per_step(shape.state), scale)?),
        ("grad_cell", random.normal(&[shape.batch, shape.state], scale)?),
    ]))
}

/// The user's tensors, converted if there is a dtype, and the file's other keys. With a seed, a file that has no incoming
/// gradient gets random ones.
pub fn read(path: &Path, dtype: Option<Dtype>, seed: Option<u64>) -> Result<(Case, Vec<String>)> {
    let file = tensors::select(path, |name| INPUT_NAMES.contains(&name) || INCOMING_NAMES.contains(&name))?;
    let missing: Vec<&str> = INPUT_NAMES.into_iter().filter(|name| !file.tensors.contains_key(*name)).collect();
    if !missing.is_empty() {
        let missing = missing.join("`, `");
        let needed = INPUT_NAMES.join(", ");
        return Err(Error::file(path, format!("no `{missing}`; it must hold {needed}, and {}", file.inventory())));
    }
    let mut found = file.tensors;
    for tensor in found.values_mut().filter(|tensor| tensor.is_floating_point()) {
        *tensor = tensor.f_to_kind(dtype.map_or(tensor.kind(), Dtype::kind))?;
    }
    let mut take = |names: &[&str]| names.iter().filter_map(|name| found.remove_entry(*name)).collect::<NamedTensors>();
    let given = take(&INPUT_NAMES);
    let mut gradients = take(&INCOMING_NAMES);
    let problem = Problem::of(inputs(&given)).map_err(|cause| Error::file(path, cause))?;
    let sizes_of_h = problem.shape.per_step(problem.shape.state);
    problem.require_incoming(incoming(&gradients), &sizes_of_h).map_err(|cause| Error::file(path, cause))?;
    if let Some(seed) = seed.filter(|_| gradients.is_empty()) {
        gradients = random_incoming(&mut Random::new(seed), problem.shape, 1.0)?;
    }
    let case = Case::new(given, gradients, problem.shape.into());
    Ok((case.map(|_, tensor| Ok(tensor.f_to_kind(problem.dtype.kind())?.f_contiguous()?))?, file.others))
}

/// The leading corner of each tensor, and of each block of the parameters.
pub fn cropped(case: &Case, shape: Shape) -> Result<Case> {
    let batch = shape.batch as i64;
    let features = shape.features as i64;
    let state = shape.state as i64;
    let old_state = Shape::from(&case.dimensions).state as i64;
    let corner = |tensor: &Tensor, width| {
        let corner = tensor.f_narrow(-2, 0, batch)?.f_narrow(-1, 0, width)?;
        match (corner.dim(), shape.steps) {
            (3, Some(steps)) => corner.f_narrow(0, 0, steps as i64),
            (3, None) => corner.f_select(0, 0),
            _ => Ok(corner),
        }?
        .f_contiguous()
    };
    let gates = |tensor: &Tensor, axis| {
        let blocks = tensor.f_chunk(3, axis)?;
        let blocks = blocks.iter().map(|block| block.f_narrow(axis, 0, state)).collect::<Result<Vec<_>, _>>()?;
        Tensor::f_cat(&blocks, axis)
    };
    let smaller = case.map(|name, tensor| {
        Ok(match name {
            "input" => corner(tensor, features),
            "weights" => {
                let columns = [tensor.f_narrow(1, 0, state)?, tensor.f_narrow(1, old_state, features)?];
                gates(&Tensor::f_cat(&columns, 1)?, 0)
            }
            "bias" => gates(tensor, -1),
            _ => corner(tensor, state),
        }?)
    })?;
    Ok(Case { dimensions: shape.into(), ..smaller })
}
