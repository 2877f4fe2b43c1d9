//! The parts of an op's domain that its reference does not draw from.

use super::Project;

#[test(slow)]
fn values_of_one_sign_and_ties_are_tried() {
    let Some(project) = Project::new() else { return };
    project.case("row_maximum").run("check", "Right", 0, &["Ok"]);
    let found = project.run("check", "StartsAtZero -v --json found.json", 1, &["f32, all negative: "]);
    let report = std::fs::read_to_string(project.0.path().join("found.json")).unwrap();
    let report: serde_json::Value = serde_json::from_str(&report).unwrap();
    let cases = report["implementations"][0]["cases"].as_array().unwrap();
    let positive = cases.iter().find(|case| case["label"].as_str().unwrap().ends_with("all positive"));
    assert_eq!(positive.unwrap()["verdict"], "failed", "{}", found.stdout);
    project.run("check", "GradientForEveryTie", 1, &["f32, ties: `d_x` is wrong"]);
}

#[test(slow)]
fn eval_mode_is_tried_and_replayed() {
    let Some(project) = Project::new() else { return };
    let failure =
        project.case("batch_norm").run("check", "IgnoresStatistics", 1, &["FAILED at x=(16,4) f32, eval mode"]);
    project.replay(&failure, 1, &["`output` is wrong"]);
}

#[test(slow)]
fn a_reference_with_dropout_is_judged_in_eval_mode() {
    let Some(project) = Project::new() else { return };
    project.case("batch_norm").run("check", "Model --set dropout=0.5", 0, &["Ok", "only eval mode is judged"]);
    project.run("py", "IgnoresStatistics --set dropout=0.5", 1, &["`output` is wrong"]);
}

#[test(slow)]
fn shortcuts_that_the_references_own_values_hide_are_found() {
    let Some(project) = Project::new() else { return };
    project.case("shortcuts").run("check", "IgnoresItsBuffer --one-failure", 1, &["f32: `output` is wrong"]);
    project.run("check", "TakesTheLogOfZero --one-failure", 1, &["half zeros: `output` is wrong"]);
    project.run("py", "SharesAWorkspace", 1, &["another forward between its forward and its backward: `d_x`"]);
    assert_eq!(project.run("py", "TrustsTheSign", 1, &["mixed signs: `output` is wrong"]).stdout, "");
}

#[test(slow)]
fn fused_attention_passes_where_its_softmax_saturates() {
    let Some(project) = Project::new() else { return };
    project.case("attention").run("check", "Fused", 0, &["Ok"]);
}
