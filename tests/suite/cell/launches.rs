//! What reaches the CUDA driver.

use std::{collections::BTreeMap, path::Path};

use lltm::unstable::gpu::{emulator, virtual_gpu::Profile};

use super::*;
use crate::support::{bench, expect, program, skip};

/// Of forward and of backward.
fn launches(settings: &str, shape: Shape, wanted: PerInput<bool>) -> [u64; 2] {
    let cell = cuda(settings, true);
    let case = case(shape, Dtype::F32);
    let direct = cell.direct(None).unwrap();
    let count = || emulator().unwrap().totals().unwrap().launches;
    let before = count();
    let forward = direct.forward(inputs(&case.inputs), true).unwrap();
    let between = count();
    direct.backward(inputs(&case.inputs), &forward, incoming(&case.incoming), wanted).unwrap();
    [between - before, count() - between]
}

#[test]
fn a_pass_is_one_launch() {
    if has_gpu() {
        return skip("only the emulator counts launches");
    }
    let shape = Shape::new(4, 8, 12);
    let all = PerInput::all(true);
    assert_eq!(launches("", shape, all), [1, 1]);
    assert_eq!(launches("", shape, PerInput { old_cell: true, ..PerInput::all(false) }), [1, 1]);
    for (state, steps) in [(12, 6), (128, 2), (128, 9), (512, 2), (512, 4)] {
        assert_eq!(launches("", Shape::new(2, 8, state).over(Some(steps)), all), [1, 1], "{state} over {steps} steps");
    }
    // The other plans go by steps.
    for plan in [FUSED, LIBRARY] {
        assert_eq!(launches(plan, shape.over(Some(6)), all), [6, 6]);
    }
}

fn estimated(arguments: &str) -> Profile {
    let file = tempfile::NamedTempFile::new().unwrap();
    expect(bench(&format!("profile --unchecked {arguments} --json")).arg(file.path()), 0, &[]);
    serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap()
}

fn launches_by_name(profile: &Profile) -> BTreeMap<&str, u64> {
    profile.kernels.iter().map(|kernel| (&*kernel.name, kernel.launches)).collect()
}

#[test]
fn libtorch_is_asked_for_products_and_nothing_is_copied_for_a_step() {
    let library = "--card h100 -b 4 -f 8 -s 12 --plan library";
    let forward = |steps| [("aten::addmm", 1), ("aten::addmm_", steps), ("forward_gates_f32", steps)];
    let step = forward(1).into_iter().chain([("backward_gates_f32", 1), ("aten::mm", 2)]);
    assert_eq!(launches_by_name(&estimated(library)), step.collect());

    let over_all_steps = [("aten::cat", 1), ("aten::sum", 1)];
    let by_steps = forward(6).into_iter().chain(over_all_steps).chain([("backward_gates_f32", 6), ("aten::mm", 6 + 3)]);
    assert_eq!(launches_by_name(&estimated(&format!("{library} --steps 6"))), by_steps.collect());

    let whole = [("aten::addmm", 1), ("forward_block_64_f32", 1), ("backward_block_64_f32", 1), ("aten::mm", 3)];
    let found = estimated("--card h100 -b 4 -f 8 -s 12 --steps 6");
    assert_eq!(launches_by_name(&found), whole.into_iter().chain(over_all_steps).collect());
}

#[test(slow)]
fn the_plan_that_is_chosen_is_estimated_to_be_near_the_best() {
    for card in ["t4", "a100", "rtx3090", "h100"] {
        for shape in [
            "-b 16 -f 32 -s 128",
            "-b 64 -f 128 -s 256",
            "-b 64 -f 128 -s 256 --dtype f16",
            "-b 16 -f 8 -s 256 --steps 4",
        ] {
            let seconds = |plan| estimated(&format!("--card {card} {shape} --plan {plan}")).estimated_seconds();
            let [chosen, fused, library] = ["auto", "fused", "library"].map(seconds);
            assert!(chosen <= 1.1 * fused.min(library), "{card} {shape}: {chosen} against {fused} and {library}");
        }
    }
}

#[test(slow)]
fn blocks_that_take_their_tiles_in_rounds_or_have_room_for_few_warps_are_right() {
    let check = |arguments| {
        expect(
            &mut bench(&format!("profile --steps 3 -f 1 {arguments}")),
            0,
            &["forward_across_blocks", "backward_across_blocks"],
        )
    };
    for dtype in ["f32", "f64", "bf16"] {
        check(format!("-b 1061 -s 129 --dtype {dtype}"));
    }
    check("-b 9 -s 416 --arch sm_75".into());
    check("-b 19 -s 639 --arch sm_75 --dtype f16".into());
}

#[test]
fn a_sequence_whose_weights_do_not_fit_on_the_card_goes_by_steps() {
    let profile = |card| bench(&format!("profile -b 1 -f 4 -s 512 --steps 2 --unchecked --arch {card}"));
    expect(&mut profile("sm_86"), 0, &["forward_across_blocks_f32"]);
    expect(&mut profile("sm_75"), 0, &["forward_fused_f32 (2x)"]);
}

#[test]
fn sequences_repeat_exactly_and_can_be_captured_as_graphs() {
    let cell = cuda("", false);
    for (state, dtype) in
        [20, 100, 136].into_iter().flat_map(|state| [Dtype::F32, Dtype::Bf16].map(|dtype| (state, dtype)))
    {
        let case = placed(&cell, &case(Shape::new(9, 4, state).over(Some(3)), dtype));
        let first = run(&cell, &case, &INPUT_NAMES);
        let second = run(&cell, &case, &INPUT_NAMES);
        assert!(first.iter().all(|(name, tensor)| tensor.equal(&second[name])), "{state} {dtype}");
    }
    let arguments = "cuda -b 2 -f 4 -s 136 --steps 3 -r 2 --clock graph-replay";
    expect(&mut bench(&format!("{arguments} {}", if has_gpu() { "" } else { "--emulate" })), 0, &["Forward: "]);
    if !has_gpu() && tch::utils::has_cudart() {
        expect(bench("emulate --").arg(program()).args(arguments.split(' ')), 0, &["Forward: "]);
    }
}

#[test]
fn libtorchs_cuda_half_is_loaded_when_it_is_installed() {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let cpu_half =
        maps.lines().filter_map(|line| line.get(line.find('/')?..)).find(|path| path.ends_with("/libtorch_cpu.so"));
    if !Path::new(cpu_half.unwrap()).with_file_name("libtorch_cuda.so").exists() {
        return skip("this libtorch has no CUDA half");
    }
    assert!(maps.contains("/libtorch_cuda.so") && tch::utils::has_cudart());
    expect(&mut bench("doctor"), 0, &["its CUDA half is loaded"]);
}
