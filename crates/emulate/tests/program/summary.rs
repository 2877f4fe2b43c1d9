//! What a run says of its findings: the summary, `--json`, `--strict` and `--ignore`.

use std::fs;

use serde_json::Value;

use crate::{emulate, expect, order::program, scratch};

#[test]
fn each_finding_is_stored_once_with_its_count_and_test() {
    let folder = scratch();
    let path = folder.path().join("findings.json");
    let mut command = emulate(&format!("--json {} --ignore leak", path.display()));
    let script = "$0 escapes_capture; export PYTEST_CURRENT_TEST='test_a.py::test_b[1 (2)] (call)'; \
                  $0 fill_does_not_block; $0 fill_does_not_block; $0 leaks_at_reset";
    let phrases =
        ["summary: 1 fault, 1 warning, 1 left out by --ignore", "2 times", "during test_a.py::test_b[1 (2)]\n"];
    assert!(!expect(command.args(["sh", "-c", script]).arg(program()), 1, &phrases).stderr.contains("leak:"));

    // The fixture's lines are those of the day on which it was made.
    let without_lines = |text: &str| {
        let mut stored: Value = serde_json::from_str(text).unwrap();
        for finding in stored["findings"].as_array_mut().unwrap() {
            finding["line"] = finding["line"].as_u64().unwrap().min(1).into();
            finding["message"] = finding["message"].as_str().unwrap().replace(char::is_numeric, "").into();
        }
        stored
    };
    assert_eq!(
        without_lines(&fs::read_to_string(path).unwrap()),
        without_lines(include_str!("../fixtures/findings-v1.json"))
    );
}

#[test]
fn strict_makes_a_warning_a_fault() {
    expect(emulate("--strict").arg(program()).arg("leaks_at_reset"), 1, &["with --strict"]);
    expect(emulate("--strict --ignore leak").arg(program()).arg("leaks_at_reset"), 0, &["1 left out"]);
}

#[test]
fn ignore_takes_a_kind_and_a_glob() {
    for (rule, code) in [("race", 0), ("race@cons*", 0), ("race@produce", 1), ("leak", 1)] {
        expect(emulate(&format!("--threads 1 --ignore {rule}")).arg(program()).arg("no_event_wait"), code, &["passed"]);
    }
}
