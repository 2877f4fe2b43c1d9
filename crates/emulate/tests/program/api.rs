//! The runtime and the driver, as CUDA programs meet them. The cases are in `api.cu` and `libraries.cu`.

use crate::{built, emulate, expect};

/// The program's own checks must pass too, whatever `emulate` makes of its kernels.
#[track_caller]
fn run(flags: &str, case: &str, code: i32, phrases: &[&str]) {
    expect(emulate(flags).arg(built("api", "-lcuda")).arg(case), code, &[phrases, &["passed"]].concat());
}

#[test]
fn the_device_is_the_card_that_was_asked_for() {
    run("", "describes_itself", 0, &["1 of emulated H100 (sm_90): 9.0, 132 SMs, 232448 shared, clusters 1"]);
    let t4 = "3 of emulated T4 (sm_75): 7.5, 40 SMs, 65536 shared, clusters 0";
    run("--arch sm_75 --devices 3", "describes_itself", 0, &[t4]);
}

#[test]
fn the_properties_have_the_layout_of_the_programs_own_cuda() {
    run("", "properties_match_attributes", 0, &[]);
}

#[test]
fn bad_launches_are_refused() {
    run("", "launch_sizes", 0, &[]);
}

#[test]
fn bad_copies_and_frees_are_refused() {
    run("", "memory_rules", 0, &[]);
}

#[test]
fn the_host_reaches_device_variables() {
    run("", "variables", 0, &[]);
}

#[test]
fn streams_keep_their_order() {
    run("", "stream_order", 0, &[]);
}

#[test]
fn graphs_replay() {
    run("", "graph_replay", 0, &[]);
}

#[test]
fn illegal_captures_are_refused() {
    run("", "illegal_capture", 0, &[]);
}

#[test]
fn the_driver_needs_a_context() {
    run("", "driver_needs_a_context", 0, &[]);
}

#[test]
fn devices_have_their_own_memory_streams_and_faults() {
    run("--devices 2", "two_devices", 1, &["kernel fault", "add"]);
}

#[test]
fn kernels_print_and_assert() {
    run("", "prints", 0, &["before\nthread 0 has 7 and 2.5\nthread 1 has 7 and 2.5\npassed"]);
    run("", "fails_an_assertion", 1, &["number == 7", "api.cu:"]);
}

#[test]
fn a_fault_fails_all_later_calls() {
    run("", "overruns", 1, &["kernel fault", "add", "api.cu:19", "past the end"]);
}

#[test]
fn unchecked_keeps_only_the_bounds() {
    for (case, phrase) in [("reads_uninitialised_memory", "api.cu:19"), ("races", "race")] {
        run("", case, 1, &[phrase]);
        run("--unchecked", case, 0, &[]);
    }
    run("--unchecked", "uses_freed_memory", 1, &["freed"]);
}

#[test]
fn a_hung_kernel_ends() {
    run("--time-limit 0.2", "hangs", 1, &["spin"]);
}

#[test]
fn a_call_that_is_lacking_is_named() {
    run("", "makes_an_array", 2, &["not supported: cudaMallocArray"]);
}

#[test]
fn cub_and_cooperative_groups_give_right_answers_with_no_alarm() {
    let program =
        built("libraries", "-gencode=arch=compute_80,code=compute_80 -gencode=arch=compute_90,code=compute_90");
    for architecture in ["--arch sm_80", "--arch sm_90"] {
        for case in ["block_reduce", "block_scan", "grid_sync", "clusters"] {
            expect(emulate(architecture).arg(&program).arg(case), 0, &["passed"]);
        }
    }
}

#[test]
fn a_tiled_product_is_right_and_raises_no_alarm() {
    assert_eq!(expect(emulate("").arg(built("tiled", "")), 0, &[]).stdout, "0 elements are wrong\n");
}
