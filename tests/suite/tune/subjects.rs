//! Ranking by estimate, and tuning the user's module.

use std::fs;

use lltm::unstable::tune::Fault;

use super::{Home, candidates, sorted_settings};
use crate::support::{expect, python};

const REFERENCE: &str = "import torch
rows = 4
class Model(torch.nn.Module):
    def forward(self, x):
        return x * x
def get_inputs():
    return [torch.randn(rows, 7)]
";
/// Right for any `ROUNDS` above 0, and slower for each.
const MODULE: &str = "import torch
from helper import ONE
ROUNDS = 40
class ModelNew(torch.nn.Module):
    def forward(self, x):
        y = x
        for _ in range(ROUNDS):
            y = x * x * ONE
        return y
";

#[test(slow)]
fn candidates_are_ranked_by_estimate_and_nothing_is_stored() {
    let home = Home::new();
    let search = "tune cuda --emulate --card t4 -b 16 -f 8 -s 24 --param FORWARD_ROWS=1,8 --log log.jsonl";
    let phrases = ["estimated for t4, not measured", "no winner is stored", "limited by"];
    let printed = expect(&mut home.bench(search), 0, &phrases).stdout;
    let tried = candidates(&home.path("log.jsonl"));
    let mut estimates: Vec<_> =
        tried.iter().map(|tried| (tried.estimate.unwrap().estimated_seconds, &tried.settings)).collect();
    estimates.sort_by(|first, second| first.0.total_cmp(&second.0));
    let table = printed.split("limited by").nth(1).unwrap();
    assert!(estimates[0].0 < estimates[1].0 && table.find(estimates[0].1) < table.find(estimates[1].1), "{printed}");
    assert!(home.winners().is_empty() && tried.iter().all(|tried| tried.seconds().is_none()));
    assert_eq!(expect(&mut home.bench(search), 0, &["2 of them in the log"]).stdout, printed);
    expect(&mut home.bench("tune cuda --card t4"), 2, &["--emulate"]);
}

#[test(slow)]
fn a_modules_values_are_checked_timed_and_resumed() {
    let Some(_) = python("torch") else { return };
    let home = Home::new();
    for (name, text) in [("reference.py", REFERENCE), ("mine.py", MODULE), ("helper.py", "ONE = 1")] {
        fs::write(home.path(name), text).unwrap();
    }
    let tune = |flags: &str| home.bench(&format!("tune --threads 1 --reference reference.py --module mine.py {flags}"));
    let search = "--set rows=5 --param ROUNDS=0,1 --log log.jsonl";
    expect(&mut tune(search), 0, &["Winner at rows=5: ROUNDS=1", "1 wrong", "--set"]);
    let tried = candidates(&home.path("log.jsonl"));
    assert_eq!(sorted_settings(&tried), ["ROUNDS=0", "ROUNDS=1"]);
    assert!(
        tried.iter().all(|tried| (tried.settings == "ROUNDS=0") == matches!(tried.fault(), Some((Fault::Wrong, _))))
    );
    expect(&mut tune(search), 0, &["2 of them in the log", "Winner at rows=5: ROUNDS=1"]);
    assert!(home.winners().is_empty());

    fs::write(home.path("helper.py"), "ONE = 2").unwrap();
    expect(&mut tune("--set rows=5 --param ROUNDS=1 --log log.jsonl"), 1, &["Nothing passed the check"]);
    expect(&mut tune("--param rows=1,2"), 2, &["does not assign `rows`"]);
    expect(&mut tune("--param ROUNDS=few"), 2, &["expected a number"]);
    expect(&mut tune(""), 2, &["nothing to try"]);
}

/// The file's own is slow. 1 is right while `offset.txt` holds 0, 2 drops a ragged tail, and 3 goes wrong late.
const TRICKY: &str = "import time, torch
VARIANT = 0
offset, calls = float(open('offset.txt').read()), 0
class ModelNew(torch.nn.Module):
    def forward(self, x):
        global calls
        calls += 1
        time.sleep([0.004, 0.001, 0, 0][VARIANT])
        y = x * x + [0, offset, 0, calls > 120][VARIANT]
        if VARIANT == 2:
            y[len(y) // 4 * 4:] = 0
        return y
";

#[test(slow)]
fn a_modules_winner_must_pass_ragged_sizes_late_calls_and_a_new_final() {
    let Some(_) = python("torch") else { return };
    let home = Home::new();
    for (name, text) in [("reference.py", REFERENCE), ("mine.py", TRICKY), ("offset.txt", "0")] {
        fs::write(home.path(name), text).unwrap();
    }
    let command = "tune --threads 1 --inference --reference reference.py --module mine.py --set rows=8 --log log.jsonl";
    let tune = |flags: &str| home.bench(&format!("{command} {flags}"));
    let printed = expect(&mut tune("--param VARIANT=1,2,3"), 0, &["2 wrong", "Winner at rows=8: VARIANT=1"]).stdout;
    assert!(printed.contains("clock: forward\n"), "{printed}");
    expect(&mut tune("--param VARIANT=2 --fixed-shape"), 0, &["Winner at rows=8: VARIANT=2"]);

    fs::write(home.path("offset.txt"), "1").unwrap();
    let printed = expect(&mut tune("--param VARIANT=1,2,3"), 0, &["3 of them in the log", "3 wrong"]).stdout;
    assert!(!printed.contains("Chosen") && !printed.contains("Winner"), "{printed}");
}
