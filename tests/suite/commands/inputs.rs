//! `check --inputs`.

use lltm::unstable::{
    cell::{Cell, Dtype, Shape, op},
    op::{Call, Case, Implementation},
    tensors,
};
use tch::{Device, Tensor};

use crate::support::{Outcome, bench, expect, outcome};

fn check<'a>(held: impl Iterator<Item = (&'a str, &'a Tensor)>) -> Outcome {
    let folder = tempfile::tempdir().unwrap();
    tensors::write(&folder.path().join("run.npz"), &held.collect::<Vec<_>>()).unwrap();
    outcome(bench("check --threads 1 --one-failure --inputs run.npz").current_dir(&folder))
}

#[test]
fn answers_beside_the_inputs_are_judged() {
    let case = op::generate(Shape::new(2, 3, 4), Dtype::F32, op::Values::Normal, 1).unwrap();
    let mut answers = Cell::naive(Device::Cpu).call(&Call::through_autograd(&case, &op::INPUT_NAMES)).unwrap();
    let right = check(case.tensors().chain(answers.iter()));
    assert!(right.code == Some(0) && right.stdout.contains("run.npz: Ok (its own `d_bias`, "), "{}", right.stdout);

    answers.insert("d_bias", &answers["d_bias"] * 1.01);
    let wrong = check(case.tensors().chain(answers.iter()));
    assert!(wrong.stdout.contains("run.npz: FAILED: `d_bias` is wrong") && wrong.stdout.contains("cpp: Ok"));
    assert_eq!(wrong.code, Some(1));
    let unjudged = check(case.inputs.iter().chain(answers.iter()));
    assert!(unjudged.code == Some(0) && unjudged.stdout.contains("`d_bias` is not judged"), "{}", unjudged.stdout);
}

fn with_weights_times(factor: f64, steps: usize, seed: u64) -> Case {
    let case = op::generate(Shape::new(2, 4, 16).over(Some(steps)), Dtype::F32, op::Values::Normal, seed).unwrap();
    case.map(|name, tensor| Ok(tensor * if name == "weights" { factor } else { 1.0 })).unwrap()
}

#[test]
fn large_weights_over_many_steps_pass_or_cannot_be_judged() {
    for (factor, seed) in [(7.0, 1), (14.0, 3)] {
        let found = check(with_weights_times(factor, 100, seed).tensors());
        let is_refused = found.code == Some(2) && found.stderr.contains("cannot be judged");
        assert!(found.code == Some(0) || is_refused, "{}{}", found.stdout, found.stderr);
    }
    expect(&mut bench("check --threads 1 --inputs tests/fixtures/wide-weights-100-steps.npz"), 0, &["cpp: Ok"]);
}

#[test]
fn a_sequence_too_long_to_judge_is_not_timed() {
    assert_eq!(expect(&mut bench("cpp --steps 5000 --threads 1 -r 1"), 2, &["cannot be judged"]).stdout, "");
}
