//! The path that a card takes. With no card, these run on the virtual GPU.

mod commands;
mod driver;
mod faults;
mod report;
mod threads;
mod tuning;

use lltm::unstable::report::{Results, json};

use crate::support::{Outcome, expect};

const TINY: &str = "-b 2 -f 3 -s 4 -r 3 --threads 1";

/// Runs the command with `--json`, and reads that file.
#[track_caller]
fn saved(command: &mut assert_cmd::Command, code: i32, phrases: &[&str]) -> (Results, Outcome) {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let printed = expect(command.arg("--json").arg(&path), code, phrases);
    (json::read(&path).unwrap(), printed)
}
