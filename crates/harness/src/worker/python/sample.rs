//! The inputs that a reference draws, as a case.

use tch::Tensor;

use super::{
    orders::{Order, Sample},
    session::Session,
};
use crate::{
    Result,
    op::{Attempt, Case, Dimensions, Input, NamedTensors, Output, Random, Role, Signature},
};

/// How far a parameter that starts as a constant is scattered, relative to that constant or to 1.
const SCATTER: f64 = 0.25;

/// The case has random incoming gradients.
pub fn draw(session: &Session, seed: u64) -> Attempt<(Signature, Case)> {
    session.exchange.clear()?;
    let sample: Sample = session.ask(&Order::Draw { seed }, 10.0 * session.loaded.elements)?;
    let (mut signature, mut random) = (Signature::default(), Random::new(seed));
    let (mut inputs, mut incoming) = (NamedTensors::default(), NamedTensors::default());
    for input in sample.inputs {
        let (tensor, name) = (session.exchange.receive(&input.place)?, input.place.name);
        inputs.insert(&name, if input.role == Role::Parameter { scattered(tensor, &mut random)? } else { tensor });
        signature.inputs.push(Input { name, role: input.role, is_differentiable: input.is_differentiable });
    }
    for output in sample.outputs {
        let gradient = output.is_differentiable.then(|| format!("grad_{}", output.place.name));
        if let Some(name) = &gradient {
            let like = session.exchange.receive(&output.place)?;
            incoming.insert(name, random.normal_like(&like)?.f_to_kind(like.kind())?);
        }
        signature.outputs.push(Output { name: output.place.name, incoming: gradient });
    }
    let dimensions = dimensions(&session.loaded.sizes, &inputs);
    Ok((signature, Case { inputs, incoming, dimensions }))
}

/// A norm's weight starts as ones and its bias as zeros, and a kernel that ignored both would pass.
fn scattered(parameter: Tensor, random: &mut Random) -> Result<Tensor> {
    if !parameter.is_floating_point() || parameter.numel() == 0 || !parameter.f_min()?.f_equal(&parameter.f_max()?)? {
        return Ok(parameter);
    }
    let constant = parameter.f_max()?.f_double_value(&[])?;
    let noise = random.uniform(&[parameter.numel()], SCATTER * if constant == 0.0 { 1.0 } else { constant })?;
    Ok(noise.f_add_scalar(constant)?.f_view_as(&parameter)?.f_to_kind(parameter.kind())?)
}

/// The file's sizes, or else the first tensor's.
fn dimensions(sizes: &[(String, Vec<usize>)], inputs: &NamedTensors) -> Dimensions {
    let of_tensor =
        |(name, tensor): (&str, &Tensor)| (name.into(), tensor.size().iter().map(|&size| size as usize).collect());
    let first: Vec<(String, Vec<usize>)> = inputs.iter().take(1).map(of_tensor).collect();
    let named = if sizes.is_empty() { &first } else { sizes }.iter().flat_map(|(name, sizes)| {
        let axis_name = move |axis| if sizes.len() == 1 { name.clone() } else { format!("{name}[{axis}]") };
        sizes.iter().enumerate().map(move |(axis, &size)| (axis_name(axis), size))
    });
    Dimensions { sizes: named.collect(), steps: None }
}
