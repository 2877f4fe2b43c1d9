//! Versions 2 and 3 of the contract. Their fixtures must never be edited.

use super::Kernel;
use crate::support::expect;

const FIXTURE: &str = "tests/fixtures/kernels/sequence-v2.cu";
const THIRD_FIXTURE: &str = "tests/fixtures/kernels/cluster-v3.cu";
const SEQUENCE: &str = "-b 5 -f 3 -s 20 --steps 3";

fn edited(old: &str, new: &str) -> Kernel {
    Kernel::edited(FIXTURE, &[(old, new)])
}

#[test]
fn the_fixture_passes_in_the_dtypes_that_it_declares() {
    let kernel = Kernel::edited(FIXTURE, &[]);
    kernel.passes("-v", &["over 2 steps bf16", "70000x1x2 f32"]);
    expect(&mut kernel.command("cuda --emulate -d"), 2, &["no forward launch", "--dtype may be f32 or bf16"]);
    expect(&mut kernel.command(&format!("profile {SEQUENCE}")), 0, &["whole_forward_f32  ", "gates_backward_f32 (3x)"]);
}

#[test]
fn a_sequence_runs_by_steps_when_its_launch_does_not_apply_fit_or_get_accepted() {
    for (old, new) in [
        ("when(steps > 1)", "when(steps > 3)"),
        ("when(steps > 1)", "shared(shared_limit + 1)"),
        ("grid(min(blocks, multiprocessors))", "grid(1000 * multiprocessors)"),
    ] {
        let printed =
            expect(&mut edited(old, new).command(&format!("profile {SEQUENCE}")), 0, &["gates_forward_f32 (3x)"]);
        assert!(!printed.stdout.contains("whole_forward"), "{new}");
    }
}

#[test]
fn faults_in_a_sequence_kernel_are_found() {
    edited("    lltm_grid_sync(a.scratch);", "    __syncthreads();")
        .is_rejected(SEQUENCE, &["whole_forward_f32", "`new_h`"]);
    edited("workspace(batch * state * 4)", "workspace(batch * state * 2)")
        .is_rejected(SEQUENCE, &["past the end of `workspace`"]);
    edited("step ? carried[at] : LltmSum<T>(a.old_cell[at])", "carried[at]").is_rejected(SEQUENCE, &["uninitialised"]);
    // Only the sequences of the suite reach it.
    edited("k < a.state; ++k", "k < min(a.state, 128); ++k").is_rejected("--dtype f32", &["over 2 steps", "is wrong"]);
}

#[test]
fn a_grid_barrier_that_does_not_acquire_is_found() {
    let with = |load: &str| {
        let contract = std::fs::read_to_string("kernels/lltm.h").unwrap().replace("ld.acquire.gpu", load);
        edited("#include \"lltm.h\"", &contract)
    };
    with("ld.acquire.gpu").passes(SEQUENCE, &[]);
    with("ld.relaxed.gpu").is_rejected(SEQUENCE, &["no acquire separates"]);
}

#[test]
fn a_cell_state_that_is_carried_in_16_bits_is_found() {
    let kernel = edited("a.new_cell[at] = carried[at] = cell;", "carried[at] = a.new_cell[at] = cell;");
    kernel.is_rejected("--dtype bf16 -b 4 -f 3 -s 20 --steps 128", &["is wrong"]);
}

#[test(slow)]
fn a_file_may_have_no_backward() {
    let kernel = edited("LLTM_GATES_BACKWARD(gates_backward, types(f32, bf16), block(THREADS), grid(blocks));", "");
    kernel.passes(SEQUENCE, &["Ok, forward only", "no gradient was checked"]);
    expect(&mut kernel.command("cuda --emulate -b 2 -r 2"), 0, &["| no backward"]);
    expect(&mut kernel.command("profile -b 2"), 0, &["one forward\n"]);
    expect(&mut kernel.command("tune cuda --emulate -b 2 -s 4"), 0, &["1 verified"]);
    expect(&mut kernel.command("check backward"), 1, &["no backward"]);
    expect(&mut kernel.command("grad-check cuda --emulate"), 1, &["no backward"]);
}

#[test]
fn bad_declarations_are_named() {
    for (old, new, cause) in [
        ("LLTM_CONTRACT(2)", "LLTM_CONTRACT(1)", "LLTM_SIZE: it needs LLTM_CONTRACT(2)"),
        ("gates_forward, types(f32, bf16)", "gates_forward, types(f32, half)", "`half` is not one of"),
        ("cooperative);", "together);", "not `together`"),
        ("when(steps > 1)", "when(1), when(1)", "given twice"),
        ("LLTM_SIZE(blocks,", "LLTM_SIZE(steps,", "`steps` is taken"),
        ("LLTM_SIZE(blocks,", "LLTM_CONSTANT(blocks,", "it needs LLTM_CONTRACT(3)"),
        ("cooperative);", "cluster(2));", "it needs LLTM_CONTRACT(3)"),
    ] {
        expect(&mut edited(old, new).command("check"), 2, &[cause]);
    }
}

#[test]
fn a_version_1_file_keeps_the_names_that_version_2_took() {
    let edits = [
        ("LLTM_PARAM(HIGH, 2, 8);", "LLTM_PARAM(HIGH, 2, 8); LLTM_PARAM(steps, 8);"),
        (
            "(forward, block(WIDE, HIGH), grid(ceil_div(state, WIDE),",
            "(forward, block(WIDE, HIGH), grid(ceil_div(state, WIDE) * (steps == 8),",
        ),
    ];
    let kernel = Kernel::edited(super::PER_ELEMENT, &edits);
    kernel.passes("-b 2 -f 3 -s 9", &[]);
    expect(&mut kernel.command("check --dtype bf16"), 2, &["--dtype may be f32 or f64"]);
}

#[test]
fn version_3_has_constants_clusters_and_a_joined_copy() {
    let edited = |old, new| Kernel::edited(THIRD_FIXTURE, &[(old, new)]);
    let kernel = Kernel::edited(THIRD_FIXTURE, &[]);
    kernel.passes("--skip-huge", &[]);
    expect(&mut kernel.command(&format!("profile {SEQUENCE}")), 0, &["whole_forward_f32  "]);
    expect(&mut kernel.command(&format!("profile {SEQUENCE} --arch sm_86")), 0, &["gates_forward_f32 (3x)"]);
    let step = "-b 5 -f 3 -s 20";
    edited("k < a.state ? a.old_h", "k < a.state - 1 ? a.old_h").is_rejected(step, &[]);
    edited("if (a.d_bias) a.d_bias", "if (a.d_bias && gate < 2) a.d_bias").is_rejected(step, &["`d_bias`"]);
    edited("barrier.cluster.arrive; barrier.cluster.wait;", "bar.sync 0;").is_rejected(SEQUENCE, &["`new_h`"]);
    edited("cluster(BLOCKS)", "cluster(BLOCKS + 1)").is_rejected(SEQUENCE, &["not a multiple of its cluster"]);
    for (old, new, cause) in [
        ("cluster(BLOCKS)", "cluster(BLOCKS), cooperative", "but not both"),
        ("LLTM_CONSTANT(BLOCKS, 2)", "LLTM_CONSTANT(BLOCKS, batch)", "`batch` is neither a number nor one of: WARPS"),
    ] {
        expect(&mut edited(old, new).command("check"), 2, &[cause]);
    }
}
