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
    let mut file = tensors::select(path, |name| name == "input")?;
    let input = file.tensors.remove("input");
    let input =
        input.ok_or_else(|| Error::file(path, format!("it has no tensor named `input`; {}", file.inventory())))?;
    super::output::note_ignored(&file.others);
    if !input.is_floating_point() {
        return Err(Error::file(path, format!("`input` is {:?}; expected floating-point pixels", input.kind())));
    }
    architecture.check_input(&input.size(), false).map_err(|cause| Error::file(path, cause))?;
    Ok(input)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MODEL: &str = "mobilenet_v3_small";
    const DOUBLE: (Kind, Device) = (Kind::Double, Device::Cpu);

    #[test]
    fn logits_are_those_of_the_weights_given_at_any_batch_size() {
        let folder = tempfile::tempdir().unwrap();
        let [weights, inputs, output] = ["w.safetensors", "in.npz", "out.npz"].map(|name| folder.path().join(name));
        let network = Architecture::find(MODEL).unwrap().build(Device::Cpu).unwrap();
        let state = network.state().iter().map(|(name, tensor)| (name.as_str(), tensor));
        tensors::write(&weights, &state.filter(|(_, tensor)| tensor.is_floating_point()).collect::<Vec<_>>()).unwrap();

        // The last takes two slices.
        for shape in [[0, 3, 8, 8], [2, 3, 20, 31], [3, 3, 700, 800]] {
            let input = Tensor::randn(shape, DOUBLE);
            tensors::write(&inputs, &[("input", &input)]).unwrap();
            run(MODEL, Some(&weights), &inputs, &output, Device::Cpu).unwrap();
            let found = &tensors::read(&output, |_| true).unwrap()["output"];
            assert_eq!(found.size(), [shape[0], 1000]);
            if shape[0] > 0 {
                let expected = tch::no_grad(|| network.logits(&input.to_kind(Kind::Float))).unwrap();
                let largest = |tensor: &Tensor| tensor.abs().max().double_value(&[]);
                assert!(largest(&(found - &expected)) < 1e-4 * largest(&expected));
            }
        }
    }

    #[test]
    fn bad_names_and_inputs_are_explained() {
        let folder = tempfile::tempdir().unwrap();
        let [weights, inputs, output] = ["w.safetensors", "in.npz", "out.npz"].map(|name| folder.path().join(name));
        for (model, weights, key, shape, phrase) in [
            ("vgg", None, "input", [1, 3, 32, 32], "expected py, cpp or cuda, or one of the models convnext_tiny, "),
            (MODEL, None, "input", [1, 3, 32, 32], "needs --weights"),
            (MODEL, Some(&*weights), "images", [1, 3, 32, 32], "no tensor named `input`"),
            (MODEL, Some(&*weights), "input", [1, 32, 32, 3], "takes [batch, 3, height, width]"),
            ("ConvNeXt", Some(&*weights), "input", [1, 3, 64, 31], "64x31 image is too small"),
            (MODEL, Some(&*weights), "input", [1, 3, 32, 32], "w.safetensors: No such file"),
        ] {
            tensors::write(&inputs, &[(key, &Tensor::zeros(shape, DOUBLE))]).unwrap();
            let error = run(model, weights, &inputs, &output, Device::Cpu).unwrap_err();
            assert!(error.to_string().contains(phrase) && error.exit_code() == 2, "{error}");
            assert!(!output.exists());
        }
    }
}
