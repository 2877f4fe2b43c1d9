//! The inputs that a reference draws, as a case.

use tch::Tensor;

use super::{
    orders::{Order, Sample},
    session::Session,
};
use crate::{
    Result,
    op::{Case, Conditions, Dimensions, NamedTensors, Random, Role, Signature},
};

/// How far a parameter that starts as a constant is scattered, relative to that constant or to 1.
const SCATTER: f64 = 0.25;

/// The case has random incoming gradients.
pub fn draw(session: &Session, signature: &Signature, seed: u64, conditions: Conditions) -> Result<Case> {
    session.exchange.clear()?;
    let sample: Sample = session.study(&Order::Draw { seed, conditions: &conditions })?;
    let mut random = Random::new(seed);
    // For inference, the weights must stay those that the module was built with.
    let may_scatter = !session.setup.is_inference;
    let inputs = session.exchange.receive_all(&sample.inputs)?.map(|name, tensor| match signature.role(name) {
        Some(Role::Parameter | Role::State) if may_scatter => scattered(tensor.shallow_clone(), &mut random),
        Some(Role::Buffer) if may_scatter && is_of_a_norm(name) => scattered(tensor.shallow_clone(), &mut random),
        _ => Ok(tensor.shallow_clone()),
    })?;
    let outputs = session.exchange.receive_all(&sample.outputs)?;
    let mut incoming = NamedTensors::default();
    for output in &signature.outputs {
        if let (Some(name), Some(like)) = (&output.incoming, outputs.get(&output.name)) {
            incoming.insert(name, random.normal_like(like)?.f_to_kind(like.kind())?);
        }
    }
    Ok(Case { dimensions: dimensions(&sample.sizes, &inputs), inputs, incoming, conditions })
}

/// A frozen norm keeps these as buffers. Any other buffer may be a constant that a module has built in.
fn is_of_a_norm(buffer: &str) -> bool {
    matches!(buffer.rsplit('.').next(), Some("running_mean" | "running_var" | "weight" | "bias"))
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
