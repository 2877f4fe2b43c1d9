//! A long run loses nothing finished, whatever ends a job, and leaves no process behind.

use std::{
    fs,
    io::{BufRead, BufReader, Read},
    os::unix::process::CommandExt,
    process::{Child, Command, Stdio},
    thread::sleep,
    time::{Duration, Instant},
};

use tempfile::TempDir;

use super::saved_records;
use crate::support::{bench, expect, program, succeed};

/// `models` at three batch sizes, caught while its second job runs.
struct Run {
    parent: Child,
    job: String,
    folder: TempDir,
}

impl Run {
    fn until_second_job() -> Self {
        let folder = tempfile::tempdir().unwrap();
        // The second job is long, so it is still running whenever the test gets to it.
        let arguments =
            "models --model MobileNetv3 --image-size 8 -b 2,8192,3 -r 20 --threads 1 --json o.json --csv o.csv";
        let mut command = Command::new(fs::canonicalize(program()).unwrap());
        command.args(arguments.split(' ')).current_dir(&folder).process_group(0);
        let mut parent = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut notes = BufReader::new(parent.stderr.as_mut().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().starts_with("[2/3]")));
        // The job's own parent is a reaper.
        let job = eventually(|| child_of(child_of(parent.id())?.parse().ok()?));
        Self { parent, job, folder }
    }

    /// The exit code, and the rest of stderr.
    fn finish(&mut self) -> (Option<i32>, String) {
        let mut notes = String::new();
        self.parent.stderr.take().unwrap().read_to_string(&mut notes).unwrap();
        (self.parent.wait().unwrap().code(), notes)
    }

    fn filled_csv_cells(&self) -> Vec<bool> {
        let csv = fs::read_to_string(self.folder.path().join("o.csv")).unwrap();
        csv.lines().nth(1).unwrap().split(',').skip(2).map(|cell| !cell.is_empty()).collect()
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        let _ = self.parent.kill().and_then(|()| self.parent.wait());
    }
}

/// The state and the parent of a process.
fn process_status(pid: &str) -> Option<(String, u32)> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.to_owned(), fields.next()?.parse().ok()?))
}

fn child_of(parent: u32) -> Option<String> {
    let mut pids = fs::read_dir("/proc").ok()?.flatten().filter_map(|entry| entry.file_name().into_string().ok());
    pids.find(|pid| process_status(pid).is_some_and(|(_, found)| found == parent))
}

fn has_ended(pid: &str) -> bool {
    process_status(pid).is_none_or(|(state, _)| state == "Z")
}

fn eventually<T>(mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(20);
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "it never happened");
        sleep(Duration::from_millis(20));
    }
}

fn signal(name: &str, target: &str) {
    succeed(Command::new("bash").args(["-c", r#"kill -s "$0" -- "$1""#, name, target]));
}

#[test]
fn a_killed_job_is_recorded_and_the_rest_still_run() {
    let mut run = Run::until_second_job();
    signal("KILL", &run.job);
    let (code, notes) = run.finish();
    assert_eq!(code, Some(1), "{notes}");
    assert!(notes.contains("1 of 3 failed: MobileNetv3 (batch 8192)"), "{notes}");
    let records = saved_records(&run.folder.path().join("o.json"));
    assert!(records[1].failed.as_ref().unwrap().contains("killed by SIGKILL"));
    assert_eq!(records.iter().map(|record| record.samples("train").len()).collect::<Vec<_>>(), [20, 0, 20]);
    assert_eq!(run.filled_csv_cells(), [true, true, false, false, true, true]);
}

#[test(slow)]
fn ctrl_c_keeps_what_is_finished() {
    // A terminal signals the whole group; `kill` signals the parent alone.
    for group in ["-", ""] {
        let mut run = Run::until_second_job();
        signal("INT", &format!("{group}{}", run.parent.id()));
        assert_eq!(run.finish().0, Some(130));
        assert!(has_ended(&run.job));
        assert_eq!(saved_records(&run.folder.path().join("o.json")).len(), 1);
        assert_eq!(run.filled_csv_cells(), [true, true, false, false, false, false]);
    }
}

#[test]
fn a_job_does_not_outlive_its_parent() {
    let mut run = Run::until_second_job();
    run.parent.kill().unwrap();
    eventually(|| has_ended(&run.job).then_some(()));
    assert_eq!(saved_records(&run.folder.path().join("o.json")).len(), 1);
}

#[test]
fn a_batch_that_cannot_fit_is_recorded_and_the_rest_still_run() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = bench("models --model mobilenet_v3_small --image-size 8 -b 1000000000000,2 -r 1 --json o.json");
    expect(command.current_dir(&folder), 2, &["Model MobileNetv3 (batch 2)", "1 of 2 failed"]);
    assert!(saved_records(&folder.path().join("o.json"))[0].failed.as_ref().unwrap().contains("GiB of memory"));
}
