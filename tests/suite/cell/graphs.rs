//! The cell inside autograd graphs.

use std::thread;

use lltm::unstable::{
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

#[test]
fn the_stride_0_gradients_of_a_sum_are_right() {
    each_setting(|cell, mut case| {
        case.incoming = case.incoming.map(|_, gradient| Ok(gradient.ones_like())).unwrap();
        let leaves = leaves(cell, &case);
        let (new_h, new_cell) = cell.forward(inputs(&leaves)).unwrap();
        (new_h.sum(None) + new_cell.sum(None)).backward();
        assert_right(cell, &solved(case), &answers(new_h, new_cell, inputs(&leaves).map(Tensor::grad)), &INPUT_NAMES);
    });
}

#[test]
fn either_output_may_go_unused() {
    for unused in ["grad_h", "grad_cell"] {
        each_setting(|cell, mut case| {
            case.incoming.retain(|name| name != unused);
            let found = run(cell, &placed(cell, &case), &INPUT_NAMES);
            assert_right(cell, &solved(case), &found, &INPUT_NAMES);
        });
    }
}

#[test]
fn any_subset_of_inputs_gets_its_gradients_and_no_others() {
    each_setting(|cell, case| {
        let (case, reference) = (placed(cell, &case), solved(case));
        for subset in 0..32 {
            let chosen = INPUT_NAMES.into_iter().enumerate().filter(|(place, _)| subset >> place & 1 == 1);
            let wanted: Vec<&str> = chosen.map(|(_, name)| name).collect();
            assert_right(cell, &reference, &run(cell, &case, &wanted), &wanted);

            let Some(direct) = cell.direct(None) else { continue };
            let wanted = PerInput::NAMES.map(|name| wanted.contains(&name));
            let forward = direct.forward(inputs(&case.inputs), true).unwrap();
            let gradients = direct.backward(inputs(&case.inputs), &forward, incoming(&case.incoming), wanted);
            assert_eq!(gradients.unwrap().map(|gradient| gradient.is_some()), wanted);
        }
    });
}

#[test]
fn five_chained_steps_that_share_weights_match_autograd() {
    for (cell, dtype) in three().iter().flat_map(|cell| DTYPES.map(|dtype| (cell, dtype))) {
        let reference = solved(case(SEQUENCE, dtype));
        let leaves = leaves(cell, &reference.case);
        let incoming = placed(cell, &reference.case).incoming;
        let whole = inputs(&leaves);
        let mut outputs = vec![whole.old_h.shallow_clone()];
        let mut state = whole.old_cell.shallow_clone();
        for input in whole.input.unbind(0) {
            let step = PerInput { input: &input, old_h: outputs.last().unwrap(), old_cell: &state, ..whole };
            let (new_h, new_cell) = cell.forward(step).unwrap();
            outputs.push(new_h);
            state = new_cell;
        }
        let new_h = Tensor::stack(&outputs[1..], 0);
        let used = [(&new_h, &incoming["grad_h"]), (&state, &incoming["grad_cell"])];
        let gradients = torch::grad(&used, &whole.into_array(), false).unwrap();
        assert_right(cell, &reference, &answers(new_h, state, gradients.into_iter().flatten()), &INPUT_NAMES);
    }
}

#[test]
fn weights_changed_in_place_are_used() {
    each_setting(|cell, case| {
        let there = placed(cell, &case);
        run(cell, &there, &INPUT_NAMES);
        // Through `data`, so that not even autograd's version counter shows it.
        for case in [&there, &case] {
            let _ = case.inputs["weights"].data().g_mul_scalar_(-2.0);
        }
        assert_right(cell, &solved(case), &run(cell, &there, &INPUT_NAMES), &INPUT_NAMES);
    });
}

#[test]
fn two_new_threads_can_call_at_once() {
    for cell in three() {
        thread::scope(|scope| {
            for dtype in DTYPES {
                let cell = &cell;
                scope.spawn(move || {
                    let reference = solved(case(Shape::new(9, 20, 70), dtype));
                    let case = placed(cell, &reference.case);
                    (0..8).for_each(|_| assert_right(cell, &reference, &run(cell, &case, &INPUT_NAMES), &INPUT_NAMES));
                });
            }
        });
    }
}

#[test]
fn backward_repeats_exactly_on_a_kept_graph() {
    each_setting(|cell, case| {
        let leaves = leaves(cell, &case);
        let (new_h, _) = cell.forward(inputs(&leaves)).unwrap();
        let grad_h = case.incoming["grad_h"].to_device(cell.device());
        let [first, second] =
            [0, 1].map(|_| torch::grad(&[(&new_h, &grad_h)], &inputs(&leaves).into_array(), true).unwrap());
        assert!(first.iter().flatten().zip(second.iter().flatten()).all(|(first, second)| first.equal(second)));
    });
}

#[test]
fn with_gradients_off_nothing_is_saved() {
    each_setting(|cell, case| {
        let leaves = leaves(cell, &case);
        let (new_h, new_cell) = tch::no_grad(|| cell.forward(inputs(&leaves))).unwrap();
        assert!(!new_h.requires_grad());
        assert!(cell.direct(None).is_none_or(|direct| direct.forward(inputs(&leaves), false).unwrap().saved.is_none()));
        assert_right(cell, &solved(case), &answers(new_h, new_cell, []), &[]);
    });
}

#[test]
fn gradients_match_finite_differences() {
    for cell in three() {
        check_jacobian(&cell, LltmOp.signature(), &case(Shape::new(2, 3, 2).over(Some(3)), Dtype::F64)).unwrap();
        check_projections(&cell, LltmOp.signature(), &case(Shape::new(9, 30, 33).over(Some(4)), Dtype::F64), 3)
            .unwrap();
    }
}
