//! Unit tests have `Matrix`'s assertions on in every profile, so these also show that no access leaves its buffer.

use tch::{Device, Kind};

use super::*;
use crate::{
    Error,
    cell::{Cell, Problem, Shape},
    op::Allocator,
};

fn random_inputs(shape: Shape, kind: Kind) -> PerInput<Tensor> {
    shape.sizes_per_input().map(|sizes| {
        let sizes: Vec<i64> = sizes.into_iter().map(|size| size as i64).collect();
        (Tensor::randn(sizes, (kind, Device::Cpu)) / 4.0).set_requires_grad(true)
    })
}

/// The two outputs and then the five gradients, with incoming gradients whose rows are not contiguous.
fn both_passes(cell: &Cell, inputs: PerInput<&Tensor>) -> Vec<Tensor> {
    let (new_h, new_cell) = cell.forward(inputs).unwrap();
    let strided = |output: &Tensor| output.detach().transpose(-1, -2).contiguous().transpose(-1, -2);
    let (grad_h, grad_cell) = (strided(&new_h), strided(&new_cell));
    let gradients = crate::torch::grad(&[(&new_h, &grad_h), (&new_cell, &grad_cell)], &inputs.into_array(), false);
    [new_h, new_cell].into_iter().chain(gradients.unwrap().into_iter().map(Option::unwrap)).collect()
}

#[test]
fn every_plan_is_right_and_stays_within_its_buffers() {
    let steps = [Shape::new(1, 1, 1), Shape::new(3, 0, 5), Shape::new(15, 9, 17), Shape::new(37, 70, 67)];
    // Its weights are too large for half of any L2, so backward shares it by gates.
    let large = Shape::new(5, 500, 211);
    let shapes = steps.into_iter().flat_map(|shape| [shape, shape.over(Some(3))]).chain([large]);
    for (shape, kind) in shapes.flat_map(|shape| [(shape, Kind::Float), (shape, Kind::Double)]) {
        let inputs = random_inputs(shape, kind);
        let expected = both_passes(&Cell::naive(Device::Cpu), inputs.each_ref());
        for set in instruction_sets() {
            for (forward, backward) in
                [("dot", "fused"), ("lanes", "fused"), ("panels", "fused"), ("library", "library")]
            {
                for axis in ["rows", "columns"] {
                    let pass = |pass, plan| format!("{pass}_PLAN={plan},{pass}_SPLIT={axis},{pass}_THREADS=3");
                    let settings = format!("ISA={set},{},{}", pass("FORWARD", forward), pass("BACKWARD", backward));
                    let cell = Cell::fused(Device::Cpu, &settings.parse().unwrap()).unwrap();
                    for (found, expected) in both_passes(&cell, inputs.each_ref()).iter().zip(&expected) {
                        assert!(found.allclose(expected, 1e-3, 1e-3, false), "{shape} {kind:?} {settings}");
                    }
                }
            }
        }
    }
}

#[test]
fn kernels_refuse_tensors_that_are_not_those_of_the_call() {
    let shape = Shape::new(2, 4, 3);
    let right = random_inputs(shape, Kind::Float).map(|input| input.detach());
    let call = Call::new(Problem::of(right.each_ref()).unwrap());
    let (short, strided) = (right.old_cell.narrow(0, 0, 1), right.old_cell.tr().contiguous().tr());
    for settings in ["FORWARD_PLAN=fused", "FORWARD_PLAN=library"] {
        let kernels = Kernels::new(&settings.parse().unwrap()).unwrap();
        for old_cell in [&short, &strided, &right.old_cell.to_kind(Kind::Half)] {
            let outcome = kernels.forward(&call, PerInput { old_cell, ..right.each_ref() }, true);
            assert!(matches!(outcome, Err(Error::Invalid(message)) if message.contains("`old_cell`")));
        }
    }
}

#[test]
fn an_allocators_wrong_tensor_is_refused() {
    struct Wrong(fn(Tensor) -> Tensor);
    impl Allocator for Wrong {
        fn empty(&self, _: &'static str, sizes: &[usize], dtype: Dtype, device: Device) -> Result<Tensor> {
            crate::torch::empty(sizes, dtype.kind(), device).map(self.0)
        }
    }
    let inputs = random_inputs(Shape::new(2, 4, 3), Kind::Double);
    let cell = Cell::fused(Device::Cpu, &Settings::default()).unwrap();
    let run = |allocator: Wrong| cell.direct(Some(&allocator)).unwrap().forward(inputs.each_ref(), true);
    assert!(run(Wrong(|tensor| tensor)).is_ok());
    for allocator in [
        Wrong(|tensor| tensor.narrow(0, 0, 1)),
        Wrong(|tensor| tensor.to_kind(Kind::Float)),
        Wrong(|tensor| tensor.narrow(0, 0, 1).expand_as(&tensor)),
        Wrong(|_| Tensor::new()),
    ] {
        assert!(matches!(run(allocator), Err(Error::Invalid(message)) if message.contains("allocator's `new_h`")));
    }
}
