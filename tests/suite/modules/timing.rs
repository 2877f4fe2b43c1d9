//! Modules among the timings, and in result files.

use std::fs;

use serde_json::Value;

use super::Project;

pub fn records(project: &Project, name: &str) -> Vec<Value> {
    let results: Value = serde_json::from_slice(&fs::read(project.0.path().join(name)).unwrap()).unwrap();
    results["records"].as_array().unwrap().clone()
}

#[test]
fn a_modules_prints_stay_out_of_ours() {
    let Some(project) = Project::new() else { return };
    let chatter = "import os; print('{\"Done\": null}'); os.write(1, b'raw\\xff\\n'); old_h, old_cell = state";
    project.cell("old_h, old_cell = state", chatter);
    let found = project.expect("py --module lltm.py -b 2 -f 3 -s 4 -r 3", 0, &[]);
    assert!(found.stdout.starts_with("Forward: ") && found.stdout.lines().count() == 1, "{}", found.stdout);
    assert!(found.stderr.contains("raw"));
}

#[test(slow)]
fn results_go_into_json_compare_and_report() {
    let Some(project) = Project::new() else { return };
    project.write("lltm.py", super::PLAIN_CELL).expect(
        "all --module lltm.py -b 2,3 -r 7 --json cell.json",
        0,
        &["lltm.py"],
    );
    let found = records(&project, "cell.json");
    let names: Vec<&str> = found.iter().map(|record| record["name"].as_str().unwrap()).collect();
    assert_eq!(names, ["py", "cpp", "lltm.py", "py", "cpp", "lltm.py"]);
    let samples = |record: &Value, phase: usize| record["phases"][phase]["samples"].as_array().unwrap().len();
    assert!(found.iter().all(|record| samples(record, 0) == 7 && samples(record, 1) == 7));

    project.softmax("return x.softmax(1)");
    project.expect(
        "all --reference reference.py --module mine.py -r 7 --direct --json op.json",
        0,
        &["mine.py", "4x7"],
    );
    assert!(records(&project, "op.json").iter().all(|record| record["workload"] == "op reference.py"));
    project.expect("compare op.json op.json", 0, &["mine.py"]);
    project.expect("report cell.json op.json --output page.html", 0, &[]);
    let page = fs::read_to_string(project.0.path().join("page.html")).unwrap();
    assert!(page.contains("mine.py") && page.contains("lltm.py"));
}

#[test(slow)]
fn a_module_that_goes_wrong_while_it_is_timed_gets_no_time() {
    let Some(project) = Project::new() else { return };
    project.softmax("self.calls = getattr(self, 'calls', 0) + 1; return x.softmax(-1 if self.calls < 30 else 0)");
    project.expect("all --reference reference.py --module mine.py --json op.json", 1, &["`output` is wrong"]);
    let [reference, module] = &records(&project, "op.json")[..] else { panic!("two records") };
    assert!(reference["phases"][0]["samples"].is_array());
    assert!(module["failed"].is_string() && module["phases"][0]["samples"].as_array().is_none_or(Vec::is_empty));
}

#[test]
fn a_crash_while_it_is_timed_is_blamed_on_the_module() {
    let Some(project) = Project::new() else { return };
    let crash = "self.calls = getattr(self, 'calls', 0) + 1; self.calls < 30 or __import__('os').abort(); old_h, old_cell = state";
    project.cell("old_h, old_cell = state", crash).expect(
        "all --module lltm.py --json cell.json",
        1,
        &["lltm.py:15", "crashed"],
    );
    let has_failed: Vec<bool> =
        records(&project, "cell.json").iter().map(|record| record["failed"].is_string()).collect();
    assert_eq!(has_failed, [false, false, true]);
}
