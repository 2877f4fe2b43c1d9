//! Faults that the checked emulator must name, with their kernel, block, thread and line.

use super::{
    Kernel,
    wrong::{NEW_H, SMALL},
};
use crate::support::expect;

const BARRIER: &str = "  __syncthreads();";
const D_OLD_CELL: &str = "if (a.d_old_cell) a.d_old_cell[element] = d_cell;";
const SHUFFLE: &str = "total += __shfl_xor_sync(0xffffffff, total, step);";

/// The starter, with `statement` run by each thread of `backward_gates` that has an element.
fn with_statement(statement: &str) -> Kernel {
    Kernel::starter(&[(D_OLD_CELL, &format!("{D_OLD_CELL}\n{statement} // FAULT"))])
}

#[track_caller]
fn is_blamed(kernel: &Kernel, arguments: &str, phrases: &[&str]) {
    let place = format!("at {}", kernel.place("// FAULT"));
    kernel.is_rejected(&format!("{SMALL} {arguments}"), &[phrases, &[&place]].concat());
}

#[track_caller]
fn is_warned_of(kernel: &Kernel, arguments: &str, kind: &str) {
    let warning = format!("Warning: a {kind} at {}, which a card survives.", kernel.place("// FAULT"));
    let found = expect(&mut kernel.command(&format!("check --emulate {SMALL} {arguments}")), 0, &[&warning]);
    assert_eq!(found.stdout.matches("Warning").count(), 1, "{}", found.stdout);
}

#[test]
fn a_write_past_the_end() {
    let kernel = with_statement("if (element == 5) a.d_gates[3 * a.batch * state] = 0;");
    let thread = "in kernel backward_gates_f32, block (0, 0, 0), thread (5, 0, 0)";
    is_blamed(&kernel, "", &["out-of-bounds write of 4 bytes", "past the end of `d_gates`", thread]);
    is_blamed(&kernel, "--unchecked", &["out-of-bounds write", "past the end of `d_gates`"]);
    // The margins, which are all that a GPU has, find it too.
    kernel.is_rejected_on_a_gpu(&["out-of-bounds write past the end of `d_gates`"]);
}

#[test]
fn a_read_past_the_end_that_changes_no_answer() {
    let kernel = Kernel::starter(&[(
        "const long long row = min(first_row + r, a.batch - 1);\n      const Pack<T> x",
        "const long long row = first_row + r;\n      const Pack<T> x",
    )]);
    kernel.is_rejected(SMALL, &["out-of-bounds read", "past the end of `old_h`", "in kernel forward_fused_f32"]);
}

#[test]
fn an_input_modified() {
    let kernel = Kernel::starter(&[(
        NEW_H,
        &format!("{NEW_H}\nconst_cast<T*>(a.old_cell)[row * state + column] = cell; // FAULT"),
    )]);
    is_blamed(&kernel, "", &["write to an input: byte ", " of `old_cell`", "in kernel forward_fused_f32"]);
    kernel.is_rejected_on_a_gpu(&["write to an input: element 0 of `old_cell` has changed"]);
}

#[test]
fn one_pointer_whose_alignment_is_not_tested() {
    let kernel = Kernel::starter(&[("a.input, a.weights, a.old_h)) {", "a.input, a.old_h)) {")]);
    let place = kernel.place("if (ALIGNED) return");
    let phrases = ["with only `weights` misaligned: misaligned access", "multiple of 16 bytes", &place];
    kernel.replays(&kernel.is_rejected("", &phrases), &phrases);
}

#[test]
fn a_missing_barrier() {
    let place = "in kernel backward_products_f32";
    let phrases = ["race in shared memory", "no barrier separates", "`partial`", place];
    expect(&mut Kernel::starter(&[(BARRIER, "")]).command(&format!("check --emulate {SMALL}")), 1, &phrases);
}

#[test]
fn a_race_in_shared_memory_that_changes_no_answer() {
    let kernel = Kernel::starter(&[(BARRIER, "  __syncthreads();\npartial[0][slice][lane] = sum[0]; // FAULT")]);
    is_blamed(&kernel, "", &["race in shared memory", "`partial`", "no barrier separates"]);
}

#[test]
fn a_missing_syncwarp() {
    let kernel = Kernel::edited(
        "tests/fixtures/kernels/warp-reduction-v1.cu",
        &[("    __syncwarp();\n    if (lane < step)", "    if (step == 16) __syncwarp();\n    if (lane < step)")],
    );
    kernel.is_rejected(SMALL, &["race in shared memory", "`partial`", &kernel.place("if (lane < step)")]);
}

#[test]
fn a_race_between_blocks_that_changes_no_answer() {
    let kernel = Kernel::starter(&[(
        "if (a.d_bias && place.weight_column == 0) a.d_bias[gate] = bias_sum[r];",
        "if (a.d_bias) a.d_bias[gate] = bias_sum[r]; // FAULT",
    )]);
    is_warned_of(&kernel, "", "race");
}

#[test]
fn a_race_between_blocks_that_write_different_values() {
    let kernel = Kernel::starter(&[(
        "if (a.d_bias && place.weight_column == 0) a.d_bias[gate] = bias_sum[r];",
        "if (a.d_bias) a.d_bias[gate] = bias_sum[r] * T(1 + 2e-7 * place.weight_column); // FAULT",
    )]);
    is_blamed(&kernel, "", &["race in global memory", "`d_bias`", "this write from the write by block"]);
}

#[test]
fn a_sum_without_its_atomic() {
    let kernel = Kernel::edited(
        "tests/fixtures/kernels/atomics-v1.cu",
        &[("atomicAdd(a.d_bias + unit, d);", "a.d_bias[unit] += d; // FAULT")],
    );
    is_blamed(&kernel, "", &["race in global memory", "`d_bias`", "in kernel scatter_f32"]);
}

#[test]
fn a_read_of_uninitialised_shared_memory() {
    let kernel = with_statement("__shared__ volatile T unset[64]; d_gates[0] += T(0) * unset[threadIdx.x];");
    is_blamed(&kernel, "", &["read of uninitialised shared memory: byte 0 of shared array `unset`"]);
}

#[test]
fn too_little_dynamic_shared_memory() {
    let kernel = Kernel::edited(
        "tests/fixtures/kernels/warp-reduction-v1.cu",
        &[("(state + features) * element_bytes", "(state + features) * 4")],
    );
    kernel.is_rejected(
        &format!("{SMALL} -d"),
        &["out-of-bounds write", "past the end of dynamic shared memory (48 bytes)"],
    );
}

#[test]
fn a_divergent_barrier() {
    let kernel = Kernel::starter(&[(BARRIER, "  if (wanted) __syncthreads(); // FAULT")]);
    is_warned_of(&kernel, "-f 1", "divergence");
    let kernel =
        Kernel::starter(&[(BARRIER, "if (lane) __syncthreads(); // FAULT\nelse asm volatile(\"bar.sync 0;\");")]);
    is_blamed(&kernel, "", &["divergent barrier"]);
}

#[test]
fn a_lane_outside_its_own_mask() {
    let kernel = Kernel::starter(&[(SHUFFLE, "total += __shfl_xor_sync(0x0000ffff, total, step); // FAULT")]);
    is_blamed(&kernel, "", &["lane 16 is not in its own mask 0x0000ffff"]);
}

#[test]
fn a_crash() {
    let kernel = with_statement("if (element == 2) *reinterpret_cast<volatile T*>(a.d_gates - a.d_gates + 64) = 0;");
    is_blamed(&kernel, "", &["out-of-bounds write", "a null pointer plus 0x40"]);
    is_blamed(&kernel, "--unchecked", &["a null pointer plus 0x40", "thread (2, 0, 0)"]);
}

#[test]
fn a_kernel_that_never_ends() {
    let kernel = with_statement("while (element == 3 && *static_cast<const volatile T*>(slopes) != T(1e9)) {}");
    let phrases =
        ["time limit: still running after 0.2", "in kernel backward_gates_f32, block (0, 0, 0), thread (3, 0, 0)"];
    let place = kernel.place("// FAULT");
    let failure = kernel.is_rejected(&format!("{SMALL} --time-limit 0.2"), &[phrases[0], phrases[1], &place]);
    kernel.replays(&failure, &phrases);
}

#[test]
fn a_launch_beyond_a_gpus_limits() {
    let kernel = Kernel::starter(&[("grid(ceil_div(batch * state, BACKWARD_GATE_THREADS))", "grid(1, batch * 70000)")]);
    kernel.is_rejected(SMALL, &["backward_gates cannot launch: its grid y is 210000, and 0 to 65535 is allowed"]);
}
