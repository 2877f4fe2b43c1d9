//! What reaches the CUDA driver.

use std::path::Path;

use lltm::unstable::gpu::emulator;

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
