//! Unit tests have `Matrix`'s assertions on in every profile, so these also show that no access leaves its buffer.

use tch::Kind;

use super::{
    gemm::{Blocking, Gemm, OperandA},
    *,
};
use crate::{
    Error,
    cell::{Cell, Problem},
    op::Allocator,
};

/// Small whole numbers, whose products and sums are exact.
fn integers<T: Real>(count: usize, seed: usize) -> Vec<T> {
    (0..count).map(|index| T::of(((index * index + seed * index) % 7) as f64 - 3.0)).collect()
}

fn assert_gemm_is_exact<T: Real + Into<f64>, S: Simd>(simd: S, [m, n, k]: [usize; 3], blocking: Blocking) {
    for (is_transposed, accumulate) in [(false, false), (false, true), (true, false), (true, true)] {
        let (mut a, mut b, mut c) = (integers::<T>(m * k, 1), integers::<T>(k * n, 2), integers::<T>(m * n, 3));
        let element = |row: usize, column: usize| {
            let of_a = |step: usize| a[if is_transposed { step * m + row } else { row * k + step }].into();
            let before = if accumulate { c[row * n + column].into() } else { 0.0 };
            before + (0..k).map(|step| of_a(step) * b[step * n + column].into()).sum::<f64>()
        };
        let expected: Vec<f64> = (0..m * n).map(|index| element(index / n, index % n)).collect();
        let matrix = |values: &mut [T], stride| Matrix::new(values.as_mut_ptr(), values.len(), stride);
        let a = if is_transposed {
            OperandA::transposed(matrix(&mut a, m))
        } else {
            OperandA::row_major(matrix(&mut a, k))
        };
        // SAFETY: the three vectors have these sizes.
        unsafe { Gemm { m, n, k, a, b: matrix(&mut b, n), c: matrix(&mut c, n), accumulate }.run(simd, blocking) };
        let found: Vec<f64> = c.into_iter().map(Into::into).collect();
        assert!(found == expected, "{m}x{n}x{k}, {blocking:?}, transposed {is_transposed}, accumulate {accumulate}");
    }
}

#[test]
fn gemm_is_exact_at_every_tile_size_packed_or_in_place() {
    // 15 and 13 rows take every MR, and 128 columns take the widest tiles.
    let sizes = [1, 2, 13, 15].into_iter().flat_map(|m| [1, 16, 23, 48, 128, 131].map(|n| [m, n, 37]));
    let blockings = [Blocking { kc: 128, nc: 768, pack_from_m: 32 }, Blocking { kc: 8, nc: 50, pack_from_m: 1 }];
    for (size, blocking) in sizes.flat_map(|size| blockings.map(|blocking| (size, blocking))) {
        for (_, set) in InstructionSet::available() {
            with_simd!(set, |simd| {
                assert_gemm_is_exact::<f32, _>(simd, size, blocking);
                assert_gemm_is_exact::<f64, _>(simd, size, blocking);
            });
        }
    }
}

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
    let shapes = steps.into_iter().flat_map(|shape| [shape, shape.over(Some(3))]);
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
