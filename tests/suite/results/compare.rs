use lltm::unstable::report::{
    ClockKind, Record, Results,
    compare::{Thresholds, compare},
};

use super::{FIXTURE, fixture, save, scale_times};
use crate::support::{bench, expect, program};

const PY: usize = 0;
const GPU_KERNEL: usize = 3;
const MODEL: usize = 4;

fn edited(edit: impl FnOnce(&mut Results)) -> Results {
    let mut results = fixture();
    edit(&mut results);
    results
}

#[track_caller]
fn expect_against_fixture(new: &Results, flags: &str, code: i32, phrases: &[&str]) {
    let folder = tempfile::tempdir().unwrap();
    expect(bench(&format!("compare {flags} {FIXTURE}")).arg(save(new, folder.path(), "new.json")), code, phrases);
}

#[test]
fn regressions_past_the_thresholds_exit_1() {
    expect_against_fixture(&fixture(), "--markdown", 0, &["| verdict |", "6 same", "no GPU"]);
    let slower = edited(|new| scale_times(&mut new.records[PY], 1.25));
    expect_against_fixture(&slower, "", 1, &["1.25", "2 slower, 4 same", "2 regressions"]);
    expect_against_fixture(&slower, "--threshold 30", 0, &[]);
    expect_against_fixture(&slower, "--threshold -1", 2, &["at least 0"]);
    let sloppy = edited(|new| new.records[PY].numerical_error = Some(2e-6));
    expect_against_fixture(&sloppy, "", 1, &["less accurate", "2.0e-7 to 2.0e-6"]);
    expect_against_fixture(&sloppy, "--error-threshold 20", 0, &[]);
    let broken = edited(|new| new.records[MODEL].failed = Some("out of memory".into()));
    expect_against_fixture(&broken, "", 1, &["fails now", "out of memory"]);
}

#[test]
fn an_unclear_phase_that_looks_slower_is_not_judged() {
    type Edit = fn(&mut Record);
    let doubts: [(&str, Edit); 4] = [
        ("shared", |record| record.core_wait = Some(0.4)),
        ("shared", |record| record.core_wait = Some(0.99)),
        ("throttled", |record| record.throttled = true),
        ("few runs", |record| record.phases.iter_mut().for_each(|phase| phase.samples.truncate(1))),
    ];
    for (name, doubt) in doubts {
        let scaled = |factor| {
            edited(|new| {
                scale_times(&mut new.records[PY], factor);
                doubt(&mut new.records[PY]);
            })
        };
        expect_against_fixture(&scaled(30.0), "--allow-missing", 2, &[name, "2 phases look slower"]);
        expect_against_fixture(&scaled(0.5), "", 0, &[name, "unclear"]);
    }
}

#[test]
fn what_the_new_file_lacks_is_not_judged_unless_that_is_allowed() {
    let losses: [fn(&mut Results); 4] = [
        |new| drop(new.records.remove(PY)),
        |new| drop(new.records[PY].phases.pop()),
        |new| new.records[PY].phases[1].samples.clear(),
        |new| (new.records[GPU_KERNEL].skipped, new.records[GPU_KERNEL].phases) = (Some("no GPU".into()), Vec::new()),
    ];
    for loss in losses {
        expect_against_fixture(&edited(loss), "", 2, &["not judged", "--allow-missing"]);
        expect_against_fixture(&edited(loss), "--allow-missing", 0, &[]);
    }
    let with_more = edited(|new| new.records.push(Record { name: "another".into(), ..new.records[PY].clone() }));
    expect_against_fixture(&with_more, "", 0, &["only in the new file"]);
    let with_regression = edited(|new| {
        scale_times(&mut new.records[PY], 2.0);
        new.records.remove(MODEL);
    });
    expect_against_fixture(&with_regression, "", 1, &["2 regressions"]);
}

#[test]
fn differences_between_the_files_are_named() {
    let new = edited(|new| {
        new.machine.cpu = "Another".into();
        new.records[PY].threads = 8;
        new.records[MODEL].name = "densenet121".into();
    });
    let phrases = [
        "machines differ",
        "thread counts differ",
        "only in the old file: resnet18",
        "only in the new file: densenet121",
    ];
    expect_against_fixture(&new, "--allow-missing", 0, &phrases);
    expect_against_fixture(&edited(|new| new.records.clear()), "", 2, &["no times to compare"]);
}

#[test]
fn clocks_and_emulated_times_are_not_mixed() {
    let warm = edited(|new| new.records[GPU_KERNEL].clock = ClockKind::DeviceWarm);
    expect_against_fixture(&warm, "", 2, &["different clocks", "device-flushed", "device-warm"]);
    let emulated =
        edited(|new| (new.records[GPU_KERNEL].emulated, new.records[GPU_KERNEL].device) = (true, "cpu".into()));
    expect_against_fixture(&emulated, "", 2, &["an emulated time"]);

    let old = fixture();
    let both = edited(|new| new.records.push(warm.records[GPU_KERNEL].clone()));
    let comparison = compare(&old, &both, &Thresholds::default()).unwrap();
    assert!(comparison.left_out.iter().any(|remark| remark.contains("device-warm")));
}

#[test]
fn a_closed_pipe_is_no_failure_and_a_full_disk_is_named() {
    let run = |stdout: std::process::Stdio| {
        let output = std::process::Command::new(program()).args(["compare", FIXTURE, FIXTURE]).stdout(stdout).output();
        output.map(|output| (output.status.code(), String::from_utf8(output.stderr).unwrap())).unwrap()
    };
    let (_, closed) = std::io::pipe().unwrap();
    assert_eq!(run(closed.into()), (Some(0), String::new()));
    let (code, message) = run(std::fs::File::options().write(true).open("/dev/full").unwrap().into());
    assert!(code == Some(2) && message.contains("No space left"), "{code:?} {message}");
}
