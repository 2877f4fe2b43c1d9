//! Each element has its own tolerance, and an answer that zeros would pass is not judged.

use super::{Project, SOFTMAX};

#[test(slow)]
fn a_mask_excuses_no_score() {
    let Some(project) = Project::new() else { return };
    project.case("masked_scores").run("check", "Right", 0, &["Ok"]);
    project.run("check", "OnePercentOff --one-failure", 1, &["FAILED at length=24,width=8 f32: `output` is wrong"]);
    assert_eq!(project.run("py", "OnePercentOff --set mask=-1e9", 1, &["`output` is wrong"]).stdout, "");
}

#[test(slow)]
fn a_scan_is_judged_past_the_point_where_it_underflows() {
    let Some(project) = Project::new() else { return };
    project.case("scan").run("check", "Right", 0, &["Ok"]);
    project.run("check", "NoTail", 1, &["values near 1"]);
    project.run("py", "NoTail", 1, &["values near 1"]);
}

#[test(slow)]
fn an_answer_that_zeros_would_mostly_pass_in_every_case_is_not_judged() {
    let Some(project) = Project::new() else { return };
    let body = "x * torch.tensor([1] + 6 * [1e-45], dtype=torch.float64).to(x.dtype)";
    project.softmax(&format!("return {body}")).write("reference.py", SOFTMAX.replace("x.softmax(-1)", body));
    assert!(!project.check("", 2, &["not judged", "zeros would pass for most of"]).stdout.contains("Ok"));
}

#[test(slow)]
fn sums_in_16_bits_on_the_cpu_do_not_widen_a_tolerance() {
    let Some(project) = Project::new() else { return };
    project.case("tall_layer_norm").run("check", "InF32 --dtype bf16", 0, &["Ok"]);
    let three_percent = "InF32 --dtype bf16 --set gradient_scale=1.03 --one-failure";
    project.run("check", three_percent, 1, &["`d_weight` is wrong"]);
}

#[test(slow)]
fn an_error_that_the_reference_shares_is_not_the_modules() {
    let Some(project) = Project::new() else { return };
    project.case("faulty_reference").run(
        "check",
        "Model",
        0,
        &["The reference fails the call with strided gradients too"],
    );
    project.run("check", "WrongInItsOwnWay", 1, &["with strided gradients: `d_x` is wrong"]);
}
