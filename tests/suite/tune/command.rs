//! `tune` and its winners, as a user meets them.

use std::fs;

use lltm::unstable::report::json;

use super::{Home, SMALL_SEARCH, candidates, sorted_settings};
use crate::support::{expect, has_gpu, outcome};

#[test]
fn shards_cover_the_space_once_and_merge_into_a_search_that_needs_only_its_final() {
    let home = Home::new();
    for shard in 1..=3 {
        expect(&mut home.bench(&format!("{SMALL_SEARCH} --shard {shard}/3 --log {shard}")), 0, &["No final"]);
    }
    assert!(home.winners().is_empty());
    for _ in 0..2 {
        expect(&mut home.bench("tune --merge 1 2 3 --log all"), 0, &["8 candidates: 8 timed", "speed-up"]);
    }
    let merged = candidates(&home.path("all"));
    let expected: Vec<String> = (1..=8).map(|value| format!("BACKWARD_DEPTH_BLOCK={value}")).collect();
    assert_eq!(sorted_settings(&merged), expected);

    let finish =
        || expect(&mut home.bench(&format!("{SMALL_SEARCH} --log all")), 0, &["95% interval", "Winner"]).stdout;
    let first = finish();
    let log = fs::read(home.path("all")).unwrap();
    assert_eq!(candidates(&home.path("all")), merged);
    assert_eq!(home.winners().len(), 1);
    assert_eq!(finish(), first);
    assert_eq!(fs::read(home.path("all")).unwrap(), log, "a finished search measures nothing more");
}

#[test(slow)]
fn benchmarks_use_a_stored_winner_unless_told_not_to_or_it_is_damaged() {
    let home = Home::new();
    expect(&mut home.bench(&format!("{SMALL_SEARCH} --candidates 1")), 0, &["1 of 8 candidates", "stored"]);
    let path = &home.winners()[0];
    let stored: serde_json::Value = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    // Who wins depends on the clock, so the winner is the fixture's, under this machine's key.
    let mut winner: serde_json::Value =
        serde_json::from_slice(&fs::read("tests/fixtures/tuning-winner-v1.json").unwrap()).unwrap();
    let foreign_compiler = winner["key"]["compiler"].clone();
    winner["key"] = stored["key"].clone();
    fs::write(path, winner.to_string()).unwrap();

    let used = |arguments: &str, phrases: &[&str]| {
        let found = expect(&mut home.bench(&format!("{arguments} -f 3 -s 5 --threads 1 -r 1 --json out")), 0, phrases);
        assert!(!phrases.is_empty() || !found.stderr.contains("tuned"), "{}", found.stderr);
        let records = json::read(&home.path("out")).unwrap().records.into_iter().filter(|record| record.name == "cpp");
        records.map(|record| record.configuration.unwrap_or_default()).collect::<Vec<_>>()
    };
    assert_eq!(used("all -b 2,3", &["cpp at 2x3x5 uses tuned settings"]), ["FORWARD_PLAN=panels", ""]);
    assert_eq!(used("cpp -b 2", &["uses tuned settings FORWARD_PLAN=panels"]), ["FORWARD_PLAN=panels"]);
    assert_eq!(used("cpp -b 2 --no-tuned", &[]), [""]);
    assert_eq!(used("cpp -b 2 --double", &[]), [""]);
    assert_eq!(used("cpp -b 2 --config FORWARD_PLAN=dot", &[]), ["FORWARD_PLAN=dot"]);

    let unknown_value = winner.to_string().replace("panels", "gone");
    winner["key"]["compiler"] = foreign_compiler;
    for (text, cause) in [(&*winner.to_string(), "found with"), (&unknown_value, "gone"), ("{\"vers", "damaged")] {
        fs::write(path, text).unwrap();
        assert_eq!(used("cpp -b 2", &["warning", "uses the defaults", cause]), [""]);
    }
}

#[test]
fn a_spent_budget_stops_the_search_and_stores_nothing() {
    let home = Home::new();
    expect(&mut home.bench("tune cpp -b 2,3 -f 3 -s 5 --budget 1e-9"), 0, &["0 of ", "3x3x5 and the shapes after"]);
    assert!(home.winners().is_empty());
}

#[test]
fn bad_requests_are_refused_before_anything_runs() {
    let home = Home::new();
    fs::write(home.path("notes"), "my notes\n").unwrap();
    let many: String = (1..=500).map(|value| format!(",{value}")).collect();
    let huge = format!("cpp --param BACKWARD_DEPTH_BLOCK=9{many} --param BACKWARD_COLUMN_BLOCK=9{many}");
    for (arguments, cause) in [
        ("", "IMPL"),
        ("py", "cpp"),
        ("cpp --shard 0/2", "K from 1 to N"),
        ("cpp --shard 3/2", "K from 1 to N"),
        ("cpp --budget -1", "above 0"),
        ("cpp --param TILE", "NAME=V1,V2"),
        ("cpp --param TILE=1", "`TILE` cannot be set"),
        ("cpp --param FORWARD_PLAN=dot,fast", "FORWARD_PLAN=fast"),
        ("cpp --param FORWARD_PLAN=dot --plan library", "given twice"),
        ("cuda --emulate --param FORWARD_ROWS=1,x", "whole number"),
        ("cpp --require TILE>1", "TILE"),
        ("cpp --require batch>99", "nothing to try"),
        ("cpp --emulate", "tune cuda"),
        ("cpp --clock device-warm", "only --clock wall"),
        ("cpp --log notes", "not a tuning log"),
        ("cpp --log no/such/folder", "cannot write"),
        ("--merge notes", "not a tuning log"),
        (&huge, "the limit is 200000"),
    ] {
        let found = expect(&mut home.bench(&format!("tune {arguments}")), 2, &[cause]);
        assert!(!found.stderr.contains("tuning cpp"), "{}", found.stderr);
    }
    assert_eq!(fs::read_to_string(home.path("notes")).unwrap(), "my notes\n");
    if !has_gpu() {
        let found = outcome(&mut home.bench("tune cuda"));
        assert!(found.code == Some(3) && found.stderr.contains("--emulate"), "{}", found.stderr);
    }
}
