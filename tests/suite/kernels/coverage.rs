//! Defects that no small shape, default setting or first failure shows.

use super::{
    Kernel, PER_ELEMENT,
    modern::{NEW_H, with_new_h},
    wrong::SMALL,
};
use crate::support::expect;

const D_INPUT: &str = "a.d_input[row * a.features + k - a.state] = sum;";

#[test]
fn an_index_that_wraps_past_32_bits() {
    let kernel =
        Kernel::edited(PER_ELEMENT, &[("const long long at = row * a.state", "const int at = (int)row * a.state")]);
    let phrases = ["x16x16, of which a few blocks ran: out-of-bounds", "before the start of", "in kernel forward_f32"];
    kernel.is_rejected("", &phrases);
}

#[test]
fn the_file_with_none_of_these_defects_passes_the_whole_suite() {
    Kernel::edited(PER_ELEMENT, &[]).passes("", &["my.cu: Ok (68 cases on the emulator"]);
}

#[test]
fn wide_inputs_and_long_sums() {
    let narrow = D_INPUT.replace("sum;", "k - a.state < 256 ? sum : 0;");
    Kernel::edited(PER_ELEMENT, &[(D_INPUT, &narrow)]).is_rejected("", &["`d_input` is wrong"]);
    Kernel::edited(PER_ELEMENT, &[("k < depth; ++k) gate", "k < min(depth, 2048); ++k) gate")])
        .is_rejected("", &["`new_h` is wrong"]);
}

#[test]
fn a_declared_value_that_is_wrong() {
    let kernel = with_new_h(&NEW_H.replace(';', " * (WIDE == 32 ? 2 : 1);"));
    kernel.passes(SMALL, &["Only its parameters' defaults were tried. --all-values tries the rest."]);
    let phrases = ["my.cu with WIDE=32: FAILED", "my.cu with HIGH=8: Ok", "my.cu: Ok", "--config 'WIDE=32'"];
    let failure = expect(&mut kernel.command(&format!("check --emulate --all-values {SMALL}")), 1, &phrases);
    kernel.replays(&failure, &["my.cu: FAILED"]);
}

#[test]
fn a_variable_is_named_with_its_own_size() {
    let kernel = Kernel::edited(
        PER_ELEMENT,
        &[
            (
                "__device__ int own_column",
                "__device__ double before[2000], buf[64], after[100];\n__device__ int own_column",
            ),
            (NEW_H, &format!("{NEW_H} before[at] = after[at] = buf[at + 60] = o;")),
        ],
    );
    kernel.is_rejected(SMALL, &["past the end of `buf` (512 bytes)"]);
}

#[test(slow)]
fn four_defects_are_found_in_one_run() {
    let kernel = Kernel::edited(
        PER_ELEMENT,
        &[
            (
                NEW_H,
                "a.new_h[at] = fabs(cell) < T(1e-4) ? 0 : tanh(cell) * o;\nif (at == 0) a.new_cell[-1] = 0; // STRAY",
            ),
            (
                "if (a.d_old_cell) a.d_old_cell",
                "__shared__ volatile T any; any = d_cell; // RACE\nif (a.d_old_cell) a.d_old_cell",
            ),
            (D_INPUT, &D_INPUT.replace("sum;", "sum * T(1.01);")),
        ],
    );
    let phrases = [
        "before the start of `new_cell`",
        "race in shared memory",
        "`d_input` is wrong",
        "tiny values: `new_h` is wrong",
    ];
    let found = expect(&mut kernel.command("check --emulate --threads 1"), 1, &phrases).stdout;
    assert!(found.contains(&kernel.place("// STRAY")) && found.contains(&kernel.place("// RACE")), "{found}");
    assert_eq!([found.matches("my.cu: FAILED").count(), found.matches("\n- at ").count()], [1, 3], "{found}");
}

#[test]
fn a_plan_that_a_file_does_not_have_is_refused() {
    expect(
        &mut Kernel::edited(PER_ELEMENT, &[]).command("check --plan library"),
        2,
        &["--plan library is for the built-in"],
    );
}
