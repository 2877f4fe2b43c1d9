//! `lltm-bench eval MODEL`.

use std::path::Path;

use tch::{Device, Kind, Tensor};

use crate::{Error, Result, memory, models::Architecture, tensors};

/// Eval mode treats each image alone, so a large batch can go through in slices of this many pixels.
const PIXELS_PER_SLICE: i64 = 32 * 224 * 224;
/// Inference holds a few activations at a time: in these networks, about this share of what training keeps.
const SHARE_OF_TRAINING_MEMORY: f64 = 0.1;

pub fn run(model: &str, weights: Option<&Path>, inputs: &Path, output: &Path, device: Device) -> Result<()> {
    let architecture = Architecture::find(model).ok_or_else(|| {
        let models = Architecture::names();
        Error::Invalid(format!("unknown name `{model}`: expected py, cpp or cuda, or one of the models {models}"))
    })?;
    let weights = weights.ok_or_else(|| {
        Error::Invalid(format!("`eval {model}` needs --weights FILE, a torchvision state dict saved as safetensors"))
    })?;
    tensors::check_writable(output)?;
    let input = read_input(inputs, architecture)?;
    let pixels = input.size()[2].saturating_mul(input.size()[3]);
    if device == Device::Cpu {
        let bytes = pixels as f64 * architecture.kept_bytes_per_pixel * SHARE_OF_TRAINING_MEMORY;
        memory::require(&format!("one image of {}", inputs.display()), bytes, memory::available())?;
    }
    let mut network = architecture.build(device)?;
    network.load(weights)?;

    let _no_grad = tch::no_grad_guard();
    let slices = input.f_split((PIXELS_PER_SLICE / pixels).max(1), 0)?;
    let logits = slices.iter().map(|slice| network.logits(&slice.f_to_kind(Kind::Float)?.f_to_device(device)?));
    tensors::write(output, &[("output", &Tensor::f_cat(&logits.collect::<Result<Vec<_>>>()?, 0)?)])
}

fn read_input(path: &Path, architecture: &Architecture) -> Result<Tensor> {
    let input = tensors::read(path, |name| name == "input")?.remove("input");
    let input = input.ok_or_else(|| Error::file(path, "it has no tensor named `input`"))?;
    if !input.is_floating_point() {
        return Err(Error::file(path, format!("`input` is {:?}; expected floating-point pixels", input.kind())));
    }
    architecture.check_input(&input.size(), false).map_err(|cause| Error::file(path, cause))?;
    Ok(input)
}
