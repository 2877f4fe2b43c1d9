//! Awkward sizes and memory layouts.

use lltm::unstable::{cell::op::Recipe, check::Rigour};
use proptest::{prelude::*, test_runner::RngSeed};

use super::*;

fn assert_all_pass(cells: &[Cell], recipe: Recipe, seed: u64) {
    let trial = recipe.trial(seed, Passes::Both).unwrap();
    for cell in cells {
        trial.run(cell).unwrap_or_else(|error| panic!("{:?} at {recipe}: {error}", cell.identity()));
    }
}

#[test]
fn sizes_around_a_tile_are_right() {
    let cells = three();
    for (state, dtype) in [1, 127, 129, 1025].into_iter().flat_map(|state| DTYPES.map(|dtype| (state, dtype))) {
        assert_all_pass(&cells, Recipe::new(Shape::new(3, 19, state), dtype, Rigour::Once), 1);
    }
}

#[test]
fn more_rows_than_a_grid_is_high_are_right() {
    for dtype in DTYPES {
        assert_all_pass(&three(), Recipe::new(Shape::new(70_000, 3, 2), dtype, Rigour::Once), 1);
    }
}

#[test]
fn shapes_of_several_cache_blocks_are_right_on_every_cpu_path() {
    let cells: Vec<Cell> = every_variant().into_iter().filter(|cell| !cell.identity().emulated).collect();
    for shape in [Shape::new(67, 801, 150), Shape::new(35, 50, 70).over(Some(5))] {
        assert_all_pass(&cells, Recipe::new(shape, Dtype::F32, Rigour::Once), 1);
    }
}

#[test]
fn no_features_works() {
    for (steps, dtype) in [None, Some(3)].into_iter().flat_map(|steps| DTYPES.map(|dtype| (steps, dtype))) {
        assert_all_pass(&every_variant(), Recipe::new(Shape::new(5, 0, 4).over(steps), dtype, Rigour::Timing), 1);
    }
}

#[test]
fn an_empty_batch_works_but_cannot_be_a_check() {
    for (steps, dtype) in [None, Some(3)].into_iter().flat_map(|steps| DTYPES.map(|dtype| (steps, dtype))) {
        let case = case(Shape::new(0, 3, 2).over(steps), dtype);
        for cell in three() {
            let leaves = leaves(&cell, &case);
            let (new_h, new_cell) = cell.forward(inputs(&leaves)).unwrap();
            assert_eq!((new_h.numel(), new_cell.size()), (0, vec![0, 2]));
            (new_h.sum(None) + new_cell.sum(None)).backward();
            for input in inputs(&leaves) {
                assert!(input.grad().equal(&input.zeros_like()), "{:?}", cell.identity());
            }
        }
        assert!(Reference::of(&LltmOp, case).is_err_and(|error| error.to_string().contains("prove nothing")));
    }
}

/// The same values, laid out in another way.
fn relaid(tensor: &Tensor, layout: u8) -> Tensor {
    let last = tensor.size()[tensor.dim() - 1];
    match layout {
        0 => tensor.copy(),
        1 => tensor.transpose(0, -1).contiguous().transpose(0, -1),
        2 => Tensor::cat(&[tensor, tensor, tensor], -1).narrow(-1, last, last),
        3 => Tensor::stack(&[tensor, &tensor.full_like(f64::NAN)], -1).select(-1, 0),
        _ => tensor.flatten(0, -1).constant_pad_nd([1, 0]).narrow(0, 1, tensor.numel() as i64).view_as(tensor),
    }
}

fn any_shape() -> impl Strategy<Value = Shape> {
    let size = |least| prop_oneof![3 => least..40_usize, 1 => (1..9_usize).prop_map(|packs| 4 * packs)];
    (1..20_usize, size(0), size(1), proptest::option::weighted(0.4, 1..5_usize))
        .prop_map(|(batch, features, state, steps)| Shape::new(batch, features, state).over(steps))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test(slow)]
    fn any_shape_is_right_on_every_path(shape in any_shape(), double: bool, seed: u64, values in 0..4_usize) {
        let values = [Values::Normal, Values::Tiny, Values::Normal, Values::Saturating][values];
        assert_all_pass(&every_variant(), Recipe { values, ..Recipe::new(shape, DTYPES[usize::from(double)], Rigour::Once) }, seed);
    }

    #[test]
    fn any_strides_give_the_same_as_contiguous(shape in any_shape(), double: bool, layouts in [0..5_u8, 0..5, 0..5, 0..5, 0..5, 0..5, 0..5], flat_bias: bool) {
        let mut case = case(shape, DTYPES[usize::from(double)]);
        if flat_bias {
            case.inputs.insert("bias", case.inputs["bias"].view(-1));
        }
        let reference = solved(case);
        for cell in three().into_iter().chain([cpp(LIBRARY)]) {
            let mut layouts = layouts.into_iter();
            let moved = reference.case.map(|_, tensor| Ok(relaid(&tensor.to_device(cell.device()), layouts.next().unwrap()))).unwrap();
            assert_right(&cell, &reference, &run(&cell, &moved, &INPUT_NAMES), &INPUT_NAMES);
        }
    }
}
