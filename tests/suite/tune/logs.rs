//! The log's format, and what it survives.

use std::{fs, thread};

use lltm::unstable::tune::{Log, log, standings};

use super::Home;
use crate::support::expect;

const FIXTURE: &str = "tests/fixtures/tuning-log-v1.jsonl";

#[test]
fn version_1_is_read_and_written_unchanged() {
    let home = Home::new();
    let contents = log::read(FIXTURE.as_ref()).unwrap();
    let (copy, _) = Log::open(&home.path("copy")).unwrap();
    contents.entries.iter().for_each(|entry| copy.append(entry).unwrap());
    assert_eq!(fs::read_to_string(home.path("copy")).unwrap(), fs::read_to_string(FIXTURE).unwrap());
}

#[test]
fn a_log_cut_anywhere_loses_only_that_line() {
    let home = Home::new();
    let whole = fs::read(FIXTURE).unwrap();
    let entries = log::read(FIXTURE.as_ref()).unwrap().entries;
    for length in (0..30).chain((30..whole.len()).step_by(37)) {
        fs::write(home.path("cut"), &whole[..length]).unwrap();
        // A line that lacks only its end is whole.
        let finished = whole[..=length].iter().filter(|&&byte| byte == b'\n').count();
        Log::open(&home.path("cut")).unwrap().0.append(&entries[0]).unwrap();
        assert_eq!(log::read(&home.path("cut")).unwrap().entries, [&entries[..finished], &entries[..1]].concat());
    }
    fs::write(home.path("glued"), [&whole[..50], &whole].concat()).unwrap();
    let glued = log::read(&home.path("glued")).unwrap();
    assert_eq!((glued.entries, glued.damaged), (entries, 1));
}

#[test]
fn writers_at_once_lose_nothing() {
    let home = Home::new();
    let entries = log::read(FIXTURE.as_ref()).unwrap().entries;
    thread::scope(|scope| {
        for entry in &entries[..4] {
            let (log, _) = Log::open(&home.path("shared")).unwrap();
            scope.spawn(move || (0..100).for_each(|_| log.append(entry).unwrap()));
        }
    });
    let found = log::read(&home.path("shared")).unwrap();
    assert_eq!((found.entries.len(), found.damaged), (400, 0));
    let count = |entry| found.entries.iter().filter(|&found| found == entry).count();
    assert!(entries[..4].iter().all(|entry| count(entry) == 100));
}

#[test]
fn a_newer_log_is_refused() {
    let home = Home::new();
    fs::write(home.path("new"), fs::read_to_string(FIXTURE).unwrap().replace("\"version\":1", "\"version\":2"))
        .unwrap();
    expect(&mut home.bench("tune cpp --log new"), 2, &["version is 2", "upgrade"]);
}

#[test]
fn each_device_has_its_own_ranking_and_plot() {
    let home = Home::new();
    let text = fs::read_to_string(FIXTURE).unwrap();
    fs::write(home.path("one"), &text).unwrap();
    fs::write(home.path("other"), text.replace("Example GPU", "<script>") + "{\"form").unwrap();
    let entries = ["one", "other", "one"].map(|name| log::read(&home.path(name)).unwrap().entries).concat();
    let timed: Vec<_> = standings(entries).into_iter().filter(|standing| standing.key.clock.is_some()).collect();
    assert_eq!(timed.iter().map(|standing| standing.candidates.len()).collect::<Vec<_>>(), [7, 7]);

    let chosen = "Chosen: TILE=16, 1.25x as fast as the default, tied with 1 other.";
    expect(&mut home.bench("tune --merge one other"), 0, &[chosen, "1=", "50.0%", "skipped 1 damaged"]);
    expect(&mut home.bench("report one other --output page.html"), 0, &["skipped 1 damaged"]);
    let page = fs::read_to_string(home.path("page.html")).unwrap();
    assert_eq!(page.matches("<svg").count(), 2);
    assert!(page.contains(chosen) && page.contains("&lt;script&gt;") && !page.contains("<script>"));
}
