//! Tensors that do not fit.

use lltm::Error;
use tch::Kind;

use super::*;
use crate::support::on_gpu;

#[track_caller]
fn assert_refused(name: &str, change: impl Fn(&Tensor) -> Tensor, phrases: &[&str]) {
    for cell in three() {
        let mut leaves = leaves(&cell, &case(Shape::new(2, 4, 3), Dtype::F32));
        leaves.insert(name, change(&leaves[name].detach()));
        let Err(Error::Invalid(message)) = cell.forward(inputs(&leaves)) else { panic!("{phrases:?} was accepted") };
        assert!(phrases.iter().all(|phrase| message.contains(phrase)), "{message}");
    }
}

#[test]
fn a_wrong_shape_is_named() {
    assert_refused("old_cell", |cell| cell.view([3, 2]), &["`old_cell`", "[3, 2]", "expected [2, 3]"]);
    assert_refused("old_h", |h| h.view([3, 2]), &["`old_h`", "[3, 2]", "expected [2, S]"]);
    assert_refused("weights", Tensor::tr, &["`weights`", "[7, 9]", "expected [9, 7]"]);
    assert_refused("bias", Tensor::tr, &["`bias`", "[9, 1]", "[1, 9] or [9]"]);
    assert_refused("input", |input| input.view([1, 1, 1, 2, 4]), &["`input`", "[1, 1, 1, 2, 4]"]);
    assert_refused("input", |input| input.unsqueeze(0).narrow(0, 0, 0), &["`input`", "at least one step"]);
}

#[test]
fn a_wrong_dtype_is_named() {
    assert_refused("weights", |weights| weights.to_kind(Kind::Double), &["`weights` is f64", "expected f32"]);
    assert_refused("input", |input| input.to_kind(Kind::Int64), &["`input` is Int64", "f32 or f64"]);
    assert_refused("old_h", |h| h.to_kind(Kind::Half), &["`old_h` is f16; expected f32"]);
    assert_refused("bias", |_| Tensor::new(), &["`bias` is undefined"]);
}

#[test(slow)]
fn a_tensor_on_another_device_is_named() {
    // MKL-DNN's opaque layout is the one foreign kind of memory that every machine has.
    assert_refused("weights", |weights| weights.to_device(Device::Cpu).to_mkldnn(), &["`weights`", "expected a dense"]);
    if !on_gpu() {
        return;
    }
    let other = |bias: &Tensor| bias.to_device(if bias.device().is_cuda() { Device::Cpu } else { Device::Cuda(0) });
    assert_refused("bias", other, &["`bias` is on", "Cuda(0)", "Cpu"]);
}

#[test]
fn changing_an_input_before_backward_is_an_error() {
    for cell in [cpp(""), cuda("", false)] {
        let leaves = leaves(&cell, &case(Shape::new(2, 4, 3), Dtype::F32));
        let mut weights = leaves["weights"].shallow_clone();
        let loss = || cell.forward(inputs(&leaves)).unwrap().0.sum(None);
        let edited = loss();
        let _ = tch::no_grad(|| weights.g_mul_scalar_(2.0));
        assert!(edited.f_backward().unwrap_err().to_string().contains("inplace"));

        let swapped = loss();
        let smaller = weights.detach().narrow(0, 0, 1).copy();
        weights.set_data(&smaller);
        assert!(swapped.f_backward().unwrap_err().to_string().contains("changed between forward and backward"));
    }
}
