//! What can be said of the networks without Python.

use lltm::unstable::{
    models::{ARCHITECTURES, Architecture, Model, ModelWorkload, Network},
    tensors,
};
use tch::{Device, Kind, Tensor};

use super::relative_error;

const FLOAT: (Kind, Device) = (Kind::Float, Device::Cpu);

pub fn mobilenet() -> Network {
    Architecture::find("mobilenet_v3_small").unwrap().build(Device::Cpu).unwrap()
}

/// A state dict without batch norm's counters, as old checkpoints are.
pub fn floats(network: &Network) -> Vec<(&str, &Tensor)> {
    let all = network.state().iter().map(|(name, tensor)| (name.as_str(), tensor));
    all.filter(|(_, tensor)| tensor.is_floating_point()).collect()
}

#[test]
fn parameter_counts_and_smallest_images_are_as_documented() {
    let counts = [28_589_128, 7_978_856, 5_288_548, 21_458_488, 2_542_856, 11_689_512, 68_883_240];
    for (architecture, count) in ARCHITECTURES.iter().zip(counts) {
        let name = architecture.name;
        let mut network = architecture.build(Device::Cpu).unwrap();
        assert_eq!(network.parameters().unwrap().iter().map(Tensor::numel).sum::<usize>(), count, "{name}");

        let _no_grad = tch::no_grad_guard();
        for side in [architecture.smallest_image - 1, architecture.smallest_image] {
            let shape = [1, 3, side, side];
            let fits = side == architecture.smallest_image;
            assert_eq!(network.logits(&Tensor::ones(shape, FLOAT)).is_ok(), fits, "{name} at {side}");
            assert_eq!(architecture.check_input(&shape, false).is_ok(), fits, "{name} at {side}");
        }

        // The variance of a single value is NaN, and libtorch stores it without complaint.
        network.set_train(true).unwrap();
        for side in [architecture.smallest_lone_image, architecture.smallest_lone_image - 1] {
            let shape = [1, 3, side, side];
            let ran = network.logits(&Tensor::randn(shape, FLOAT)).is_ok();
            let mut variances = network.state().iter().filter(|(key, _)| key.ends_with("running_var"));
            let sound = ran && variances.all(|(_, variance)| variance.sum(None).double_value(&[]).is_finite());
            assert_eq!(sound, side == architecture.smallest_lone_image, "{name} training at {side}");
            assert_eq!(architecture.check_input(&shape, true).is_ok(), sound, "{name} training at {side}");
        }
    }
}

#[test]
fn a_missing_surplus_or_misshapen_tensor_is_named_and_nothing_is_loaded() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("weights.safetensors");
    let mut network = mobilenet();
    let wrong = Tensor::zeros([10], FLOAT);
    let before = network.state()["classifier.0.weight"].copy();
    let source = mobilenet();
    let _ = source.state()["classifier.0.weight"].detach().fill_(7.0);
    let mut state = floats(&source);
    state.retain(|(name, _)| !["features.0.1.running_var", "classifier.3.bias"].contains(name));
    state.extend([("classifier.3.bias", &wrong), ("extra.weight", &wrong)]);
    tensors::write(&path, &state).unwrap();

    let message = network.load(&path).unwrap_err().to_string();
    let faults = "missing: `features.0.1.running_var`; surplus: `extra.weight`; \
        misshapen: `classifier.3.bias` is [10], expected [1000]";
    assert!(message.ends_with(faults), "{message}");
    assert!(network.state()["classifier.0.weight"].equal(&before));

    tensors::write(&path, &floats(&source)).unwrap();
    network.load(&path).unwrap();
    assert!(network.state().iter().all(|(name, tensor)| tensor.equal(&source.state()[name])));
}

#[test]
fn channels_last_changes_the_layout_and_not_the_values() {
    let network = mobilenet();
    let weight = network.state()["features.0.0.weight"].shallow_clone();
    let input = Tensor::randn([2, 3, 40, 48], FLOAT);
    let before = [weight.detach().copy(), input.copy()];
    ModelWorkload::new(Box::new(network), vec![input.shallow_clone()], true).unwrap();
    assert_eq!(weight.stride(), [27, 1, 9, 3]);
    assert_eq!(input.stride(), [5760, 1, 144, 3]);
    assert!(weight.requires_grad());
    assert_eq!([relative_error(&weight, &before[0]), relative_error(&input, &before[1])], [0.0; 2]);
}
