//! Kernels with wrong answers that fool other checkers. Those with no shape here must be found by the suite.

use super::Kernel;

pub const SMALL: &str = "-b 3 -f 5 -s 7";
pub const NEW_H: &str = "a.new_h[row * state + column] = squashed * output_gate;";

#[test]
fn zeros_where_true_values_are_tiny() {
    let flushed = "a.new_h[row * state + column] = fabs(squashed) < T(1e-5) ? T(0) : squashed * output_gate;";
    Kernel::starter(&[(NEW_H, flushed)]).is_rejected("", &["tiny values", "`new_h` is wrong", "found 0e0"]);
}

#[test]
fn a_small_error_in_a_long_sequence() {
    let kernel = Kernel::starter(&[(NEW_H, &NEW_H.replace(';', " * T(1.0005);"))]);
    kernel.is_rejected(&format!("{SMALL} --steps 200"), &["in the first 128 steps", "is wrong"]);
}

#[test]
fn one_nan() {
    let kernel = Kernel::starter(&[(
        "= squashed * output_gate;",
        "= row == 1 && column == 4 ? T(NAN) : squashed * output_gate;",
    )]);
    let failure = kernel.is_rejected(SMALL, &["`new_h` is wrong in 1 of 21", "[1, 4]: found NaN,", "are 2x1x5 f32"]);
    kernel.replays(&failure, &["FAILED at 2x1x5 f32", "[1, 4]: found NaN,"]);
}

#[test]
fn a_tail_left_unwritten() {
    let kernel = Kernel::starter(&[(NEW_H, &format!("if (column < state / 4 * 4) {NEW_H}"))]);
    kernel.is_rejected(SMALL, &["`new_h` is wrong in 9 of 21", "never written"]);
}

#[test]
fn incoming_gradients_swapped() {
    let kernel = Kernel::starter(&[
        ("d_h = lltm_read(a.grad_h,", "d_h = lltm_read(a.grad_cell,"),
        ("d_cell = lltm_read(a.grad_cell,", "d_cell = lltm_read(a.grad_h,"),
    ]);
    kernel.is_rejected(SMALL, &["`d_input` is wrong"]);
}

#[test]
fn a_gradient_scaled_by_1_0005() {
    let kernel = Kernel::starter(&[("= bias_sum[r];", "= bias_sum[r] * T(1.0005);")]);
    kernel.is_rejected("backward -b 16", &["`d_bias` is wrong", " backward"]);
    for mode in ["", "--fast"] {
        crate::support::expect(&mut kernel.command(&format!("grad-check cuda --emulate {mode}")), 1, &["bias"]);
    }
}

#[test]
fn f32_maths_inside_f64() {
    Kernel::starter(&[("exp(-x)", "expf(-x)")]).is_rejected(&format!("{SMALL} -d"), &["f64: `new_h` is wrong"]);
}

#[test]
fn the_slope_of_elu_taken_as_zero_at_zero() {
    let kernel = Kernel::starter(&[("T(1) : exp(z))", "T(1) : z < T(0) ? exp(z) : T(0))")]);
    kernel.is_rejected("", &["z = 0.0", "`d_bias` is wrong"]);
}

#[test]
fn right_on_the_first_call_only() {
    let kernel = Kernel::starter(&[
        ("// Finishes one element", "__device__ int finished;\n__device__ double first[21];\n// Finishes one element"),
        (
            NEW_H,
            "if (atomicAdd(&finished, 1) < a.batch * state) first[row * state + column] = squashed * output_gate;\n\
             a.new_h[row * state + column] = first[row * state + column];",
        ),
    ]);
    let phrases = ["on a second call, with new values: `new_h` is wrong"];
    kernel.replays(&kernel.is_rejected(SMALL, &phrases), &phrases);
}

#[test]
fn right_until_it_is_timed() {
    let kernel = Kernel::starter(&[
        ("// Finishes one element", "__device__ int finished;\n// Finishes one element"),
        (NEW_H, "a.new_h[row * state + column] = atomicAdd(&finished, 1) < 20 ? squashed * output_gate : T(0);"),
    ]);
    let mut command = kernel.command("cuda --emulate --threads 1 -b 1 -f 1 -s 1 -r 30");
    assert_eq!(crate::support::expect(&mut command, 1, &["during timing", "`new_h` is wrong"]).stdout, "");
}

#[test]
fn right_at_the_default_shape_only() {
    let kernel = Kernel::starter(&[("z += bias[2 * state];", "z += state == 128 ? bias[256] : T(0);")]);
    kernel.is_rejected("", &["FAILED at 1x1x1 f32", "`new_h` is wrong"]);
}
