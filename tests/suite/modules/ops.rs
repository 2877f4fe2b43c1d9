//! The tolerance for any op lets other orders of summation pass, and no 0.1% error.

use std::{fs, rc::Rc};

use lltm::unstable::{
    check::{Passes, Rigour, Trial},
    op::{Coverage, Defect},
    worker::python::{Entry, Module, Setup, UserOp, Variation},
};

use crate::support::python;

const SEEDS: u64 = 20;

fn passes_when_right_and_fails_when_slightly_wrong(name: &str) {
    let Some(_) = python("torch") else { return };
    let path = format!("tests/fixtures/modules/ops/{name}.py");
    // Its docstring ends with the input whose gradient `gradient_scale` multiplies.
    let source = fs::read_to_string(&path).unwrap();
    let spoiled = format!("d_{}", source.lines().next().unwrap().rsplit('`').nth(1).unwrap());
    let entry: Entry = path.parse().unwrap();
    let setup = Setup { reference: Some(entry.clone()), time_limit: 60.0, ..Setup::default() };
    let op = Rc::new(UserOp::load(&setup, None).unwrap());
    let right = Module::start(&setup, &entry, &*op).unwrap();
    let values = vec![("gradient_scale".into(), "1.001".into())];
    let wrong = Module::start(&Setup { values, ..setup }, &entry, &*op).unwrap();

    let variations = op.variations().unwrap();
    for (seed, variation) in (0..SEEDS).flat_map(|seed| variations.iter().cloned().map(move |one| (seed, one))) {
        let is_usual = variation == Variation::None;
        let rigour = if is_usual { Rigour::Full } else { Rigour::Once };
        let trial = Trial::new(op.clone(), op.case(&variation, seed).unwrap(), rigour, Passes::Both).unwrap();
        let passed = trial.run(&right).unwrap_or_else(|error| panic!("seed {seed}{variation}: {error}"));
        if is_usual {
            assert_eq!(passed.why_not_judged(), None, "seed {seed}");
            assert!(
                passed.agreements.iter().all(|agreement| agreement.coverage == Coverage::Judged),
                "seed {seed}: {passed:?}"
            );
            let fault = trial.first_fault(&wrong).unwrap().expect_err(&format!("seed {seed}"));
            assert_eq!(fault.defect, Defect::Answer(spoiled.clone()), "seed {seed}: {}", fault.message);
        }
    }
}

macro_rules! tests {
    ($($op:ident),*) => {$(
        #[test(slow)]
        fn $op() {
            passes_when_right_and_fails_when_slightly_wrong(stringify!($op));
        }
    )*};
}

tests![
    batch_norm,
    cross_entropy,
    gather,
    gru_cell,
    layer_norm,
    linear_relu,
    masked_mse,
    matmul,
    max_with_index,
    rms_norm,
    softmax
];
