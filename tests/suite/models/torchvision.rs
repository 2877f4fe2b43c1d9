//! Our networks against torchvision's own.

use std::{collections::BTreeMap, path::Path, process::Command};

use lltm::unstable::{
    models::{ARCHITECTURES, Architecture, Model, Network},
    tensors::{self, Tensors},
};
use serde::Deserialize;
use tch::{Device, Kind, Tensor};

use super::relative_error;
use crate::support::{python, succeed};

const TOLERANCE: f64 = 1e-4;
const REFERENCE_FOLDER: &str = "LLTM_TEST_TORCHVISION_FOLDER";

#[derive(Deserialize)]
struct Facts {
    train_seed: i64,
    kept_bytes_per_pixel: f64,
    fresh: BTreeMap<String, Fresh>,
}

/// A tensor as torchvision initialises it.
#[derive(Deserialize)]
struct Fresh {
    shape: Vec<i64>,
    trainable: bool,
    mean: f64,
    deviation: f64,
    largest: f64,
}

#[test(slow)]
fn every_network_matches_torchvision() {
    if let Some(folder) = std::env::var_os(REFERENCE_FOLDER) {
        return ARCHITECTURES.iter().for_each(|architecture| compare(architecture, Path::new(&folder)));
    }
    let Some(mut python) = python("torch,torchvision,safetensors") else { return };
    let folder = tempfile::tempdir().unwrap();
    let names = ARCHITECTURES.iter().map(|architecture| architecture.name);
    succeed(python.arg("tests/python/models_reference.py").arg(folder.path()).args(names));

    // Dropout must draw PyTorch's random numbers, and other tests would disturb the generator.
    let mut alone = Command::new(std::env::current_exe().unwrap());
    alone.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let report = succeed(alone.env(REFERENCE_FOLDER, folder.path()));
    assert!(ARCHITECTURES.iter().all(|architecture| report.contains(architecture.name)), "{report}");
    println!("{report}");
}

fn compare(architecture: &Architecture, folder: &Path) {
    let name = architecture.name;
    let file = |ending| folder.join(format!("{name}.{ending}"));
    let facts: Facts = serde_json::from_slice(&std::fs::read(file("json")).unwrap()).unwrap();
    let expected = tensors::read(&file("expected.safetensors"), |_| true).unwrap();

    tch::manual_seed(1);
    let mut network = architecture.build(Device::Cpu).unwrap();
    assert!(network.state().keys().eq(facts.fresh.keys()), "{name}: the tensors' names differ");
    for (key, tensor) in network.state() {
        compare_initialisation(&format!("{name} {key}"), tensor, &facts.fresh[key]);
    }
    let share = architecture.kept_bytes_per_pixel / facts.kept_bytes_per_pixel;
    assert!((0.85..=1.0).contains(&share), "{name} keeps {} bytes a pixel", facts.kept_bytes_per_pixel);

    let logits = &expected["eval/logits"];
    let change = relative_error(&logits.get(0), &logits.get(1));
    assert!(change > 500.0 * TOLERANCE, "{name}: another image changes the logits by only {change}");

    network.load(&file("weights.safetensors")).unwrap();
    let eval = compare_pass(name, &network, "eval", &expected);
    network.set_train(true).unwrap();
    tch::manual_seed(facts.train_seed);
    let train = compare_pass(name, &network, "train", &expected);
    for (key, buffer) in network.state().iter().filter(|(_, tensor)| !tensor.requires_grad()) {
        let error = relative_error(buffer, &expected[&format!("train/buffer/{key}")]);
        assert!(error <= TOLERANCE, "{name}: after training, {key} is off by {error}");
    }
    println!("{name}: eval error {eval:.1e}, train error {train:.1e}, change between images {change:.2}");
}

/// The two are different draws, so they agree within the sampling error. Constants agree exactly.
fn compare_initialisation(what: &str, tensor: &Tensor, theirs: &Fresh) {
    assert_eq!((&tensor.size(), tensor.requires_grad()), (&theirs.shape, theirs.trainable), "{what}");
    let values = tensor.detach().to_kind(Kind::Float);
    let mean = values.mean(None).double_value(&[]);
    let deviation = values.std(false).double_value(&[]);
    let slack = 6.0 * theirs.deviation / (tensor.numel() as f64).sqrt() + 1e-11;
    assert!((mean - theirs.mean).abs() <= slack, "{what}: mean {mean}, not {}", theirs.mean);
    assert!((deviation - theirs.deviation).abs() <= slack, "{what}: deviation {deviation}, not {}", theirs.deviation);
    if theirs.deviation > 1e-9 {
        // A uniform draw ends at √3 deviations, and a normal one goes well beyond.
        let uniform = values.abs().max().double_value(&[]) < 2.0 * deviation;
        assert_eq!(uniform, theirs.largest < 2.0 * theirs.deviation, "{what}: another distribution");
    }
}

/// Checks the logits and the gradients of the first and last layers, and returns the largest error.
fn compare_pass(name: &str, network: &Network, mode: &str, expected: &Tensors) -> f64 {
    let logits = network.logits(&expected["input"]).unwrap();
    let prefix = format!("{mode}/gradient/");
    let keys: Vec<&str> = expected.keys().filter_map(|key| key.strip_prefix(&prefix)).collect();
    assert!(keys.len() >= 3, "the first layer's weight, and the last layer's weight and bias");
    let parameters: Vec<&Tensor> = keys.iter().map(|&key| &network.state()[key]).collect();
    let gradients = Tensor::run_backward(&[&logits * &expected["grad_output"]], &parameters, false, false);

    let named = keys.iter().map(|key| format!("{prefix}{key}")).zip(gradients);
    let errors = [(format!("{mode}/logits"), logits)].into_iter().chain(named).map(|(key, found)| {
        let error = relative_error(&found, &expected[&key]);
        assert!(error <= TOLERANCE, "{name}: {key} is off by {error}");
        error
    });
    errors.fold(0.0, f64::max)
}
