//! A finding that cannot be recorded is never lost. A limit of no bytes for each file stands for a full disk.

use std::{fs, process::Command};

use lltm_protocol::journal::ENTRIES_FILE;

use crate::{PROGRAM, built, emulate, expect, scratch};

const FULL_DISK: &str = "trap '' XFSZ; ulimit -f 0";

/// Runs a script that hides its failures. `$0` is the program of `api.cu`.
#[track_caller]
fn run(flags: &str, script: &str, code: i32, phrase: &str) {
    let folder = scratch();
    let mut command = emulate(flags);
    command.current_dir(folder.path()).env("TMPDIR", folder.path());
    command.args(["sh", "-c", &format!("({script}) >/dev/null 2>&1; true")]).arg(built("api", "-lcuda"));
    expect(&mut command, code, &[phrase]);
}

#[test]
fn a_disk_that_fills_during_the_run_loses_nothing() {
    run("", &format!("{FULL_DISK}; $0 overruns"), 1, "past the end");
    run("", &format!("{FULL_DISK}; $0 makes_an_array"), 2, "cudaMallocArray");
    run("--profile counts.json", &format!("{FULL_DISK}; $0 adds_twice"), 2, "the profile is incomplete");
    run("", &format!("{FULL_DISK}; $0 adds_twice"), 0, "");
}

#[test]
fn a_disk_that_is_full_already_is_refused() {
    let folder = scratch();
    // This unpacks the driver, which needs space too.
    expect(emulate("").arg("true"), 0, &[]);
    let mut command = Command::new("sh");
    command.args(["-c", &format!("{FULL_DISK}; exec $0 -- echo ran"), PROGRAM]);
    command.env("LLTM_CACHE_DIR", lltm_test_support::cache_folder()).env("TMPDIR", folder.path());
    assert_eq!(expect(&mut command, 3, &["cannot keep findings", "set TMPDIR"]).stdout, "");
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_process_that_can_open_no_more_files_still_reports() {
    run("", "$0 overruns_with_no_files", 1, "past the end");
}

#[test]
fn a_command_that_clears_the_temporary_folder_is_not_judged() {
    run("", "$0 overruns; rm -r lltm-emulate-*/*", 2, "not judged");
    run("", "$0 overruns; for file in lltm-emulate-*/*; do : >$file; done", 2, "not judged");
}

#[test]
fn a_fault_that_does_not_fit_in_the_journal_still_counts() {
    // The header's first word is the space that has been claimed.
    let fill = format!(r"printf '\377\377\377' | dd conv=notrunc of=$(echo lltm-emulate-*/{ENTRIES_FILE})");
    run("", &format!("{fill}; $0 overruns"), 1, "described only on its program's stderr");
    run("", &format!("{fill}; $0 makes_an_array"), 2, "described only on its program's stderr");
}
