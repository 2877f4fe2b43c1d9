//! What reaches the CUDA driver.

use std::path::Path;

use lltm::unstable::gpu::emulator;

use super::*;
use crate::support::{bench, expect, skip};

/// Of forward and of backward.
fn launches(settings: &str, shape: Shape, wanted: PerInput<bool>) -> [u64; 2] {
    let (cell, case) = (cuda(settings, true), case(shape, Dtype::F32));
    let (direct, count) = (cell.direct(None).unwrap(), || emulator().unwrap().totals().unwrap().launches);
    let before = count();
    let forward = direct.forward(inputs(&case.inputs), true).unwrap();
    let between = count();
    direct.backward(inputs(&case.inputs), &forward, incoming(&case.incoming), wanted).unwrap();
    [between - before, count() - between]
}

#[test]
fn a_step_is_one_launch_forward_and_at_most_two_backward() {
    if has_gpu() {
        return skip("only the emulator counts launches");
    }
    let shape = Shape::new(4, 8, 12);
    assert_eq!(launches("", shape, PerInput::all(true)), [1, 2]);
    assert_eq!(launches("", shape, PerInput { old_cell: true, ..PerInput::all(false) }), [1, 1]);
    assert_eq!(launches("", shape.over(Some(6)), PerInput::all(true)), [6, 12]);
    // The library plan launches only the pointwise kernels, whether it is forced or chosen for a large batch.
    assert_eq!(launches(LIBRARY, shape, PerInput::all(true)), [1, 1]);
    assert_eq!(launches("", Shape::new(300, 2, 2), PerInput::all(true)), [1, 1]);
    assert_eq!(launches(FUSED, Shape::new(300, 2, 2), PerInput::all(true)), [1, 2]);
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
