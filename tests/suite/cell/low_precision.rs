//! f16, bf16 and TF32.

use lltm::unstable::{cell::op::Recipe, check::Rigour};
use tch::Kind;

use super::*;
use crate::support::{bench, cuda_here, expect};

const NARROW: [Dtype; 2] = [Dtype::F16, Dtype::Bf16];

#[test]
fn every_path_is_right_over_many_seeds() {
    let device = target(true).device();
    let cells = [
        Cell::naive(device),
        Cell::tensor_ops(device),
        cpp(""),
        cpp(LIBRARY),
        cuda("", true),
        cuda(FUSED, true),
        cuda(LIBRARY, true),
    ];
    let shapes = [Shape::new(1, 1, 1), Shape::new(2, 0, 3), Shape::new(9, 8, 24), Shape::new(17, 5, 19)];
    for (seed, dtype) in (0..40).flat_map(|seed| NARROW.map(|dtype| (seed, dtype))) {
        let shape = shapes[seed % 4].over([None, Some(1), Some(5)][seed % 3]);
        let trial = Recipe::new(shape, dtype, Rigour::Once).trial(seed as u64, Passes::Both).unwrap();
        for cell in &cells {
            trial
                .run(cell)
                .unwrap_or_else(|error| panic!("{:?} at {shape} {dtype}, seed {seed}: {error}", cell.identity()));
        }
    }
}

#[test]
fn three_percent_in_one_bf16_gradient_fails_and_so_does_half_a_percent_in_f16() {
    let cell = cpp("");
    for (dtype, factor) in [(Dtype::Bf16, 1.03), (Dtype::Bf16, 0.97), (Dtype::F16, 1.005)] {
        for shape in [Shape::new(16, 32, 128), Shape::new(3, 17, 5), Shape::new(9, 12, 20).over(Some(7))] {
            let reference = solved(case(shape, dtype));
            for name in PerInput::GRADIENT_NAMES {
                let mut found = run(&cell, &reference.case, &INPUT_NAMES);
                found.insert(name, (found[name].to_kind(Kind::Float) * factor).to_kind(dtype.kind()));
                let verdicts = reference.judge(&found, Passes::Both, &INPUT_NAMES);
                assert_eq!(verdicts.iter().filter(|verdict| verdict.is_err()).count(), 1, "{name} at {shape} {dtype}");
            }
        }
    }
}

#[test]
fn the_cell_state_is_carried_in_f32() {
    // Each step adds 0.05, which is less than half the spacing of either type at 256.
    for dtype in NARROW {
        let case = generate(Shape::new(1, 1, 1).over(Some(160)), dtype, Values::Candidate(0.1), 0).unwrap();
        let _ = case.inputs["old_cell"].shallow_clone().fill_(256.0);
        let device = target(true).device();
        for cell in [
            Cell::naive(device),
            Cell::tensor_ops(device),
            cpp(""),
            cuda("", true),
            cuda(FUSED, true),
            cuda(LIBRARY, true),
        ] {
            let new_cell = &run(&cell, &placed(&cell, &case), &[])["new_cell"];
            assert_eq!(
                (new_cell.kind(), new_cell.double_value(&[0, 0])),
                (dtype.kind(), 264.0),
                "{:?}",
                cell.identity()
            );
        }
    }
}

#[test]
fn the_command_line_takes_every_dtype() {
    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("results.json");
    expect(bench("all -b 2 -s 8 -r 3 --dtype bf16 --json").arg(&results), 0, &["conditions: bf16"]);
    expect(bench("compare").args([&results, &results]), 0, &["cpp"]);
    expect(&mut bench(&format!("{} -b 2 -s 8 -r 3 --dtype f16 --steps 3", cuda_here())), 0, &["Forward: "]);
    expect(&mut bench("all -b 2 -s 8 -r 3 --dtype f16 -d"), 0, &["conditions: f64"]);
    expect(&mut bench("profile -b 1 -s 8 --do"), 0, &["forward_fused_f64"]);
    expect(&mut bench("py --dtype f8"), 2, &["f32, f64, bf16, f16"]);
}

#[test]
fn tf32_is_an_opt_in_that_is_recorded() {
    expect(&mut bench("cpp --tf32"), 2, &["--tf32 is for a GPU"]);
    expect(&mut bench("cuda --emulate --tf32 -d"), 2, &["--tf32 is for f32"]);
    let folder = tempfile::tempdir().unwrap();
    let results = folder.path().join("results.json");
    expect(bench(&format!("{} --tf32 -b 2 -s 8 -r 3 --json", cuda_here())).arg(&results), 0, &[]);
    let saved: serde_json::Value = serde_json::from_slice(&std::fs::read(results).unwrap()).unwrap();
    assert_eq!(saved["records"][0]["tf32"], true);
}

#[test]
fn a_long_sequence_raises_no_false_alarm_and_a_chaotic_one_is_refused() {
    let cells = [Cell::naive(Device::Cpu), Cell::tensor_ops(Device::Cpu)];
    let trial = |steps, seed| {
        Recipe::new(Shape::new(16, 32, 128).over(Some(steps)), Dtype::Bf16, Rigour::Once).trial(seed, Passes::Both)
    };
    for trial in [1, 2, 3, 4, 5, 6, 42].map(|seed| trial(128, seed).unwrap()) {
        cells.iter().for_each(|cell| drop(trial.run(cell).unwrap()));
    }
    assert!(trial(700, 42).is_err_and(|error| error.to_string().contains("use fewer steps")));
}
