//! Unit tests have `Matrix`'s assertions on in every profile, so these also show that no access leaves its buffer.

use tch::{Device, Kind};

use super::*;
use crate::{
    Error,
    cell::{Cell, Packing, Problem, Shape},
    op::{Allocator, Random},
};

fn random_inputs(shape: Shape, kind: Kind) -> PerInput<Tensor> {
    let mut random = Random::new(0);
    shape.sizes_per_input().map(|sizes| random.normal(&sizes, 0.25).unwrap().to_kind(kind).set_requires_grad(true))
}

/// The two outputs and then the five gradients, with incoming gradients whose rows are not contiguous.
fn both_passes(cell: &Cell, inputs: PerInput<&Tensor>) -> Vec<Tensor> {
    let (new_h, new_cell) = cell.forward(inputs).unwrap();
    let strided = |output: &Tensor| output.detach().transpose(-1, -2).contiguous().transpose(-1, -2);
    let grad_h = strided(&new_h);
    let grad_cell = strided(&new_cell);
    let gradients = crate::torch::grad(&[(&new_h, &grad_h), (&new_cell, &grad_cell)], &inputs.into_array(), false);
    [new_h, new_cell].into_iter().chain(gradients.unwrap().into_iter().map(Option::unwrap)).collect()
}

fn every_plan() -> Vec<Settings> {
    let mut every = Vec::new();
    for set in instruction_sets() {
        for (forward, backward) in [("dot", "fused"), ("lanes", "fused"), ("panels", "fused"), ("library", "library")] {
            for axis in ["rows", "columns"] {
                let pass = |pass, plan| format!("{pass}_PLAN={plan},{pass}_SPLIT={axis},{pass}_THREADS=3");
                let settings = format!("ISA={set},{},{}", pass("FORWARD", forward), pass("BACKWARD", backward));
                every.push(settings.parse().unwrap());
            }
        }
    }
    every
}

#[test]
fn every_plan_is_right_and_stays_within_its_buffers() {
    let steps = [Shape::new(1, 1, 1), Shape::new(3, 0, 5), Shape::new(15, 9, 17), Shape::new(37, 70, 67)];
    // Its weights are too large for half of any L2, so backward shares it by gates.
    let large = Shape::new(5, 500, 211);
    let shapes = steps.into_iter().flat_map(|shape| [shape, shape.over(Some(3))]).chain([large]);
    let kinds = [(Kind::Float, 1e-3), (Kind::Double, 1e-3), (Kind::Half, 2e-2), (Kind::BFloat16, 0.2)];
    for (shape, (kind, tolerance)) in shapes.flat_map(|shape| kinds.map(|kind| (shape, kind))) {
        let inputs = random_inputs(shape, kind);
        let wide = inputs.each_ref().map(|input| input.detach().to_kind(Kind::Double).set_requires_grad(true));
        let expected = both_passes(&Cell::naive(Device::Cpu), wide.each_ref());
        for settings in every_plan() {
            let cell = Cell::fused(Device::Cpu, &settings).unwrap();
            for (found, expected) in both_passes(&cell, inputs.each_ref()).iter().zip(&expected) {
                let scale =
                    if kind.elt_size_in_bytes() == 2 { expected.abs().mean(None).double_value(&[]) } else { 1.0 };
                let is_near = found.numel() == 0
                    || found.to_kind(Kind::Double).allclose(expected, tolerance, tolerance * scale.max(1.0), false);
                assert!(is_near, "{shape} {kind:?} {settings}");
            }
        }
    }
}

/// As [`both_passes`], by naive steps on the rows that are still running.
fn both_passes_packed(inputs: PerInput<&Tensor>, batch_sizes: &[i64]) -> Vec<Tensor> {
    let mut h = inputs.old_h.shallow_clone();
    let mut cell = inputs.old_cell.shallow_clone();
    let mut outputs = Vec::new();
    for (input, &rows) in inputs.input.split_with_sizes(batch_sizes, 0).iter().zip(batch_sizes) {
        let old_h = &h.narrow(0, 0, rows);
        let old_cell = &cell.narrow(0, 0, rows);
        let step = Cell::naive(Device::Cpu).forward(PerInput { input, old_h, old_cell, ..inputs }).unwrap();
        (h, cell) = (step.0, Tensor::cat(&[step.1, cell.slice(0, rows, None, 1)], 0));
        outputs.push(h.shallow_clone());
    }
    let new_h = Tensor::cat(&outputs, 0);
    let gradients =
        crate::torch::grad(&[(&new_h, &new_h.detach()), (&cell, &cell.detach())], &inputs.into_array(), false);
    [new_h, cell].into_iter().chain(gradients.unwrap().into_iter().map(Option::unwrap)).collect()
}

#[test]
fn every_plan_stops_each_row_of_a_packed_batch_at_its_own_length() {
    let long: Vec<i64> = (1..=70).rev().collect();
    let batches: [(&[i64], _, _); 5] =
        [(&[4], 3, 5), (&[9, 1], 0, 5), (&[37, 36, 13, 2, 2], 70, 67), (&[5, 3, 1], 500, 211), (&long, 9, 17)];
    for (batch_sizes, features, state) in batches {
        let shape = |rows: i64| Shape::new(rows as usize, features, state);
        let input = random_inputs(shape(batch_sizes.iter().sum()), Kind::Double).input;
        let inputs = PerInput { input, ..random_inputs(shape(batch_sizes[0]), Kind::Double) };
        let expected = both_passes_packed(inputs.each_ref(), batch_sizes);
        let inputs = inputs.map(|input| input.detach());
        let packing = Packing::new(&Tensor::from_slice(batch_sizes));
        let inputs = inputs.each_ref();
        let packing = Some(packing.as_ref().unwrap());
        let call = Call { packing, ..Call::new(Problem::packed_as(inputs, packing).unwrap()) };
        for settings in every_plan() {
            let kernels = Kernels::new(&settings).unwrap();
            let Forward { new_h, new_cell, saved } = call.forward(&kernels, inputs, true).unwrap();
            let pass = Backward {
                input: inputs.input,
                weights: inputs.weights,
                old_h: inputs.old_h,
                saved: &saved.unwrap(),
                new_h: Some(&new_h),
                grad_h: Some(&new_h),
                grad_cell: Some(&new_cell),
                wanted: [true; 5].into(),
            };
            let gradients = call.backward(&kernels, pass).unwrap().into_array().map(Option::unwrap);
            for (found, expected) in [new_h, new_cell].iter().chain(&gradients).zip(&expected) {
                assert!(found.allclose(expected, 1e-7, 1e-7, false), "{batch_sizes:?} {settings}");
            }
        }
    }
}

#[test]
fn kernels_refuse_tensors_that_are_not_those_of_the_call() {
    let shape = Shape::new(2, 4, 3);
    let right = random_inputs(shape, Kind::Float).map(|input| input.detach());
    let call = Call::new(Problem::of(right.each_ref()).unwrap());
    let short = right.old_cell.narrow(0, 0, 1);
    let strided = right.old_cell.tr().contiguous().tr();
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
