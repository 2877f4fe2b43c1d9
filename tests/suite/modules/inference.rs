//! `--inference`, and modules with no backward.

use super::{Project, timing::records};

fn modes(project: &Project) -> Vec<(String, usize)> {
    let mode = |record: &serde_json::Value| {
        (record["mode"].as_str().unwrap().into(), record["phases"].as_array().unwrap().len())
    };
    records(project, "times.json").iter().map(mode).collect()
}

#[test(slow)]
fn a_kernel_with_no_backward_among_layers_is_checked_and_timed_for_inference() {
    let Some(project) = Project::new() else { return };
    project.case("batch_norm").run("check", "Detached --one-failure", 1, &["`d_x` is missing", "add --inference"]);
    project.run("all", "Detached --inference -r 5 --pacing burst --json times.json", 0, &["op.py:Detached"]);
    assert_eq!(modes(&project), [("inference".into(), 1), ("inference".into(), 1)]);
    project.run("all", "Detached --versus op.py:Folded --inference -r 12", 0, &["forward", "op.py:Folded"]);
}

#[test(slow)]
fn weights_may_be_packed_once_and_are_not_all_ones() {
    let Some(project) = Project::new() else { return };
    project.case("batch_norm").run("check", "Folded --inference", 0, &["Ok for inference"]);
    project.run("check", "FoldedWithoutWeight --inference --one-failure", 1, &["`output` is wrong"]);
}

#[test]
fn a_reference_beside_a_forward_only_module_does_not_pay_for_autograd_alone() {
    let Some(project) = Project::new() else { return };
    project.case("cheats").run("all", "ForwardOnly -r 5 --pacing burst --json times.json", 0, &[]);
    assert_eq!(modes(&project), [("no-grad".into(), 1), ("no-grad".into(), 1)]);
}

#[test]
fn the_built_in_implementations_are_timed_for_inference_too() {
    let project = Project(tempfile::tempdir().unwrap());
    project.expect("cpp -b 2 -s 4 -r 5 --inference --pacing burst --json times.json", 0, &["Forward: "]);
    assert_eq!(modes(&project), [("inference".into(), 1)]);
    project.expect("check backward --inference", 2, &["no backward"]);
}
