//! The cell inside autograd graphs.

use std::thread;

use lltm::unstable::{
    cell::Gradients,
    check::{check_jacobian, check_projections},
    torch,
};

use super::*;

const STEP: Shape = Shape::new(5, 7, 6);
const SEQUENCE: Shape = STEP.over(Some(5));

fn each_setting(mut test: impl FnMut(&Cell, Case)) {
    for cell in three() {
        for (shape, dtype) in [STEP, SEQUENCE].into_iter().flat_map(|shape| DTYPES.map(|dtype| (shape, dtype))) {
            test(&cell, case(shape, dtype));
        }
    }
}

fn run(cell: &Cell, inputs: &[Tensor; 5], case: &Case) -> Answers {
    let incoming = incoming(case, cell.device());
    Answers::through_autograd(cell, inputs.each_ref(), incoming.each_ref().map(Option::as_ref)).unwrap()
}

#[test]
fn the_stride_0_gradients_of_a_sum_are_right() {
    each_setting(|cell, mut case| {
        case.incoming = case.incoming.map(|gradient| gradient.map(|gradient| gradient.ones_like()));
        let inputs = case.leaves(cell.device()).unwrap();
        let (new_h, new_cell) = cell.forward(inputs.each_ref()).unwrap();
        (new_h.sum(None) + new_cell.sum(None)).backward();
        let found = Answers::new(new_h, new_cell, inputs.each_ref().map(|input| Some(input.grad())));
        assert_right(cell, &Reference::of(case).unwrap(), &found, [true; 7]);
    });
}

#[test]
fn either_output_may_go_unused() {
    for unused in 0..2 {
        each_setting(|cell, mut case| {
            case.incoming[unused] = None;
            let found = run(cell, &case.leaves(cell.device()).unwrap(), &case);
            assert_right(cell, &Reference::of(case).unwrap(), &found, [true; 7]);
        });
    }
}

#[test]
fn any_subset_of_inputs_gets_its_gradients_and_no_others() {
    each_setting(|cell, case| {
        let reference = Reference::of(case).unwrap();
        for subset in 0..32 {
            let wanted: [bool; 5] = std::array::from_fn(|index| subset >> index & 1 == 1);
            let leaves = reference.case.leaves(cell.device()).unwrap();
            let inputs: [Tensor; 5] = std::array::from_fn(|index| leaves[index].set_requires_grad(wanted[index]));
            let judged = std::array::from_fn(|index| index < 2 || wanted[index - 2]);
            assert_right(cell, &reference, &run(cell, &inputs, &reference.case), judged);

            let Some(direct) = cell.direct(None) else { continue };
            let forward = direct.forward(inputs.each_ref(), true).unwrap();
            let incoming = incoming(&reference.case, cell.device());
            let gradients =
                direct.backward(inputs.each_ref(), &forward, incoming.each_ref().map(Option::as_ref), wanted);
            assert_eq!(gradients.unwrap().map(|gradient| gradient.is_some()), wanted);
        }
    });
}

#[test]
fn five_chained_steps_that_share_weights_match_autograd() {
    for (cell, dtype) in three().iter().flat_map(|cell| DTYPES.map(|dtype| (cell, dtype))) {
        let reference = Reference::of(case(SEQUENCE, dtype)).unwrap();
        let inputs = reference.case.leaves(cell.device()).unwrap();
        let (mut outputs, mut state) = (vec![inputs[3].shallow_clone()], inputs[4].shallow_clone());
        for input in inputs[0].unbind(0) {
            let (new_h, new_cell) =
                cell.forward([&input, &inputs[1], &inputs[2], outputs.last().unwrap(), &state]).unwrap();
            outputs.push(new_h);
            state = new_cell;
        }
        let (new_h, [grad_h, grad_cell]) =
            (Tensor::stack(&outputs[1..], 0), incoming(&reference.case, cell.device()).map(Option::unwrap));
        let gradients = torch::grad(&[(&new_h, &grad_h), (&state, &grad_cell)], &inputs.each_ref(), false).unwrap();
        assert_right(cell, &reference, &Answers::new(new_h, state, Gradients::try_from(gradients).unwrap()), [true; 7]);
    }
}

#[test]
fn weights_changed_in_place_are_used() {
    each_setting(|cell, mut case| {
        let inputs = case.leaves(cell.device()).unwrap();
        run(cell, &inputs, &case);
        // Through `data`, so that not even autograd's version counter shows it.
        let _ = inputs[1].data().g_mul_scalar_(-2.0);
        case.inputs[1] *= -2.0;
        let found = run(cell, &inputs, &case);
        assert_right(cell, &Reference::of(case).unwrap(), &found, [true; 7]);
    });
}

#[test]
fn two_new_threads_can_call_at_once() {
    for cell in three() {
        thread::scope(|scope| {
            for dtype in DTYPES {
                let cell = &cell;
                scope.spawn(move || {
                    let reference = Reference::of(case(Shape::new(9, 20, 70), dtype)).unwrap();
                    let inputs = reference.case.leaves(cell.device()).unwrap();
                    (0..8)
                        .for_each(|_| assert_right(cell, &reference, &run(cell, &inputs, &reference.case), [true; 7]));
                });
            }
        });
    }
}

#[test]
fn backward_repeats_exactly_on_a_kept_graph() {
    each_setting(|cell, case| {
        let inputs = case.leaves(cell.device()).unwrap();
        let (new_h, _) = cell.forward(inputs.each_ref()).unwrap();
        let grad_h = incoming(&case, cell.device())[0].take().unwrap();
        let [first, second] = [0, 1].map(|_| torch::grad(&[(&new_h, &grad_h)], &inputs.each_ref(), true).unwrap());
        assert!(first.iter().flatten().zip(second.iter().flatten()).all(|(first, second)| first.equal(second)));
    });
}

#[test]
fn with_gradients_off_nothing_is_saved() {
    each_setting(|cell, case| {
        let inputs = case.leaves(cell.device()).unwrap();
        let (new_h, new_cell) = tch::no_grad(|| cell.forward(inputs.each_ref())).unwrap();
        assert!(!new_h.requires_grad());
        assert!(
            cell.direct(None).is_none_or(|direct| direct.forward(inputs.each_ref(), false).unwrap().saved.is_none())
        );
        let found = Answers::new(new_h, new_cell, Gradients::default());
        assert_right(cell, &Reference::of(case).unwrap(), &found, std::array::from_fn(|index| index < 2));
    });
}

#[test]
fn gradients_match_finite_differences() {
    for cell in three() {
        check_jacobian(&cell, &case(Shape::new(2, 3, 2).over(Some(3)), Dtype::F64)).unwrap();
        check_projections(&cell, &case(Shape::new(9, 30, 33).over(Some(4)), Dtype::F64), 3).unwrap();
    }
}
