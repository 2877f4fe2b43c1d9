//! The `Lltm` layer, and the example that trains it.

use std::collections::BTreeMap;

use lltm::{
    Error, Lltm,
    unstable::{cell::Cell, op::Random},
};
use tch::{Device, Kind, Tensor, nn::VarStore};

use crate::support::on_gpu;

#[expect(dead_code, reason = "its `main` is not called")]
#[path = "../../../examples/train.rs"]
mod example;

/// libtorch's own generator is shared with the tests that run meanwhile.
fn redraw(store: &VarStore, random: &mut Random, bound: f64) {
    for variable in BTreeMap::from_iter(store.variables()).values() {
        variable.detach().copy_(&random.uniform(&[variable.numel()], bound).unwrap().view_as(variable));
    }
}

/// The example's losses over 100 updates in f64, with `new_h` from `forward`.
fn losses(device: Device, forward: impl Fn(&Lltm, [&Tensor; 3]) -> Tensor) -> Vec<f64> {
    let mut random = Random::new(42);
    let mut store = VarStore::new(device);
    let mut model = example::Model::new(&store).unwrap();
    store.double();
    redraw(&store, &mut random, 0.18);
    let (old_h, old_cell) = model.layer.zero_state(example::INPUT_SIZES[1]).unwrap();
    let update = |_| {
        let input = random.uniform(&example::INPUT_SIZES.map(|size| size as usize), 1.7).unwrap().to(device);
        let new_h = forward(&model.layer, [&input, &old_h, &old_cell]);
        model.learn(&input, &new_h)
    };
    (0..100).map(update).collect()
}

fn trains_like_the_naive_cell(device: Device) {
    let fused = losses(device, |layer, [input, old_h, old_cell]| layer.forward(input, old_h, old_cell).unwrap().0);
    let naive = losses(device, |layer, [input, old_h, old_cell]| {
        Cell::naive(device).forward([input, layer.weights(), layer.bias(), old_h, old_cell]).unwrap().0
    });
    let gaps: Vec<f64> = fused.iter().zip(&naive).map(|(fused, naive)| (fused - naive).abs()).collect();
    println!("loss {} to {}, largest gap {:e}", fused[0], fused[99], gaps.iter().copied().fold(0.0, f64::max));
    assert!(gaps.iter().all(|&gap| gap <= 1e-8), "{gaps:?}");
    assert!(fused[99] < fused[0] / 2.0, "{fused:?}");
}

#[test]
fn the_example_learns_as_the_naive_cell_does() {
    trains_like_the_naive_cell(Device::Cpu);
}

#[test]
fn the_example_learns_as_the_naive_cell_does_on_a_gpu() {
    if on_gpu() {
        trains_like_the_naive_cell(Device::Cuda(0))
    }
}

#[test]
fn variables_are_named_shaped_and_drawn_as_in_the_tutorial() {
    let store = VarStore::new(Device::Cpu);
    Lltm::new(store.root() / "rnn", 36, 100).unwrap();
    let variables = store.variables();
    assert_eq!(store.trainable_variables().len(), 2);
    for (name, sizes) in [("rnn.weights", [300, 136]), ("rnn.bias", [1, 300])] {
        let variable = &variables[name];
        assert_eq!(variable.size(), sizes);
        for extreme in [variable.max(), -variable.min()] {
            assert!((0.08..0.100_001).contains(&extreme.double_value(&[])), "{name}: {extreme}");
        }
    }
}

#[test]
fn a_sequence_is_its_steps_in_turn() {
    let mut store = VarStore::new(Device::Cpu);
    store.set_kind(Kind::Double);
    let layer = Lltm::new(store.root(), 7, 5).unwrap();
    let mut random = Random::new(1);
    redraw(&store, &mut random, 0.45);
    let input = random.uniform(&[4, 3, 7], 1.0).unwrap();
    let (mut h, mut cell) = layer.zero_state(3).unwrap();
    let (every_h, last_cell) = layer.forward(&input, &h, &cell).unwrap();
    for time in 0..4 {
        (h, cell) = layer.forward(&input.get(time), &h, &cell).unwrap();
        assert!(h.allclose(&every_h.get(time), 0.0, 1e-14, false));
    }
    assert!(cell.allclose(&last_cell, 0.0, 1e-14, false));
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: lltm::Result<T>, phrase: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(phrase), "no `{phrase}` in: {message}");
}

#[test]
fn a_layer_that_cannot_be_made_is_an_error() {
    let mut store = VarStore::new(Device::Cpu);
    for (features, state_size) in [(-1, 4), (4, 0), (4, i64::MAX), (i64::MAX, 4)] {
        assert_refused(Lltm::new(store.root(), features, state_size), "S >= 1");
    }
    assert_refused(Lltm::new(store.root(), 1 << 40, 1 << 40), "overflow");
    store.set_kind(Kind::Int);
    assert_refused(Lltm::new(store.root(), 4, 4), "Int");
    assert!(store.is_empty());
    assert_refused(Lltm::new(VarStore::new(Device::Mps).root(), 4, 4), "Mps");
    assert!(matches!(Lltm::new(VarStore::new(Device::Cuda(99)).root(), 4, 4), Err(Error::Unavailable(_))));
}

#[test]
fn tensors_that_do_not_fit_are_errors() {
    let store = VarStore::new(Device::Cpu);
    let layer = Lltm::new(store.root(), 7, 5).unwrap();
    let (h, cell) = layer.zero_state(3).unwrap();
    let input = |sizes: &[i64], kind| Tensor::zeros(sizes, (kind, Device::Cpu));
    assert_refused(layer.forward(&input(&[3, 6], Kind::Float), &h, &cell), "S+F");
    assert_refused(layer.forward(&input(&[2, 7], Kind::Float), &h, &cell), "`old_h`");
    assert_refused(layer.forward(&input(&[3, 7], Kind::Double), &h, &cell), "f64");
    assert_refused(layer.forward(&input(&[3, 7], Kind::Int), &h, &cell), "`input` is Int");
    assert_refused(layer.forward(&Tensor::new(), &h, &cell), "undefined");
    assert_refused(layer.zero_state(-1), "negative");
}

#[test]
fn a_layer_works_in_16_bits() {
    for kind in [Kind::Half, Kind::BFloat16] {
        let mut store = VarStore::new(Device::Cpu);
        store.set_kind(kind);
        let layer = Lltm::new(store.root(), 4, 6).unwrap();
        redraw(&store, &mut Random::new(1), 0.4);
        let (old_h, old_cell) = layer.zero_state(2).unwrap();
        let input = Tensor::ones([3, 2, 4], (kind, Device::Cpu));
        let (new_h, _) = layer.forward(&input, &old_h, &old_cell).unwrap();
        new_h.sum(None).backward();
        let wide = [&input, layer.weights(), layer.bias(), &old_h, &old_cell].map(|one| one.to_kind(Kind::Double));
        let (expected, _) = Cell::naive(Device::Cpu).forward(wide.each_ref()).unwrap();
        assert_eq!((new_h.kind(), layer.weights().grad().kind()), (kind, kind));
        assert!(new_h.to_kind(Kind::Double).allclose(&expected, 1e-2, 1e-4, false));
    }
}
