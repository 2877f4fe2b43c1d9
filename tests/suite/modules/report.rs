//! `check --json`.

use serde_json::Value;

use super::Project;

fn report(project: &Project) -> Value {
    serde_json::from_slice(&std::fs::read(project.0.path().join("check.json")).unwrap()).unwrap()
}

/// Without what depends on the machine's rounding.
fn steady(mut report: Value) -> Value {
    report["implementations"][0]["share_of_tolerance"].take();
    for finding in report["findings"].as_array_mut().unwrap() {
        finding["message"].take();
    }
    report
}

#[test]
fn a_report_has_the_form_of_version_1() {
    let Some(project) = Project::new() else { return };
    project.case("row_maximum").run("check", "WholeTilesOnly --json check.json", 1, &[]);
    let fixture = serde_json::from_str(include_str!("../../fixtures/check-v1.json")).unwrap();
    assert!(report(&project)["findings"][0]["message"].as_str().unwrap().contains("`output` is wrong"));
    assert_eq!(steady(report(&project)), steady(fixture));
}

#[test]
fn an_error_leaves_no_earlier_verdict_in_the_report() {
    let project = Project(tempfile::tempdir().unwrap());
    project.expect("check -b 2 -f 3 -s 4 --json check.json", 0, &[]);
    let passed = report(&project);
    assert_eq!((&passed["verdict"], &passed["implementations"][1]["name"]), (&"ok".into(), &"cpp".into()));
    assert_eq!(passed["implementations"][1]["cases"][0]["sizes"]["features"], 3);
    project.expect("check --module absent.py --json check.json", 2, &[]);
    assert_eq!(report(&project)["verdict"], "not judged");
}
