//! `--json` and `--csv`, through the program.

use std::{
    fs,
    process::{Command, Stdio},
    thread::sleep,
    time::Duration,
};

use lltm::unstable::report::json;

use crate::support::{bench, expect, program, succeed};

const TINY: &str = "-b 2 -f 3 -s 4 -r 3";

#[test]
fn a_file_says_where_it_came_from_even_when_the_reader_has_left() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut command = Command::new(program());
    command.args(format!("cpp {TINY} --seed 7 --threads 1 --json").split(' ')).arg(&path);
    succeed(command.stdout(writer.try_clone().unwrap()).stderr(writer));

    let results = json::read(&path).unwrap();
    assert_eq!((&results.command[..2], results.seed), (&["lltm-bench".to_owned(), "cpp".into()][..], 7));
    assert!(results.machine.cores > 0 && !results.machine.cpu.is_empty() && results.machine.system.contains("linux"));
    assert_eq!(results.versions["lltm-bench"], env!("CARGO_PKG_VERSION"));
    assert!(results.versions["libtorch"].starts_with("2."), "{:?}", results.versions);
    let record = &results.records[0];
    assert_eq!((record.threads, record.samples("backward").len()), (1, 3));
    assert!(record.instruction_set.is_some() && record.numerical_error.is_some() && record.control.is_some());
    assert_eq!(record.product_control.as_ref().map(|control| control.samples.len()), Some(3));
    assert!(results.ceiling(record).is_some());
}

#[test]
fn a_full_standard_output_is_an_error_and_the_file_is_kept() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.csv");
    let full = fs::OpenOptions::new().write(true).open("/dev/full").unwrap();
    let mut command = Command::new(program());
    command.args(format!("py {TINY} --threads 1 --csv").split(' ')).arg(&path);
    let output = command.stdout(full).output().unwrap();
    assert_eq!(output.status.code(), Some(2));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));
    assert_eq!(fs::read_to_string(&path).unwrap().lines().count(), 3);
}

#[test]
fn ctrl_c_keeps_the_shapes_that_were_finished() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("results.json");
    let batches: Vec<String> = (1..=200).map(|batch| batch.to_string()).collect();
    let mut command = Command::new(program());
    command.args("all --emulate -f 3 -s 4 -r 3 --threads 1 -b".split(' ')).arg(batches.join(","));
    let mut child = command.arg("--json").arg(&path).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    while !path.exists() && child.try_wait().unwrap().is_none() {
        sleep(Duration::from_millis(10));
    }
    succeed(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    let output = child.wait_with_output().unwrap();

    assert_eq!(output.status.code(), Some(130));
    assert!(String::from_utf8_lossy(&output.stdout).contains("1x3x4"));
    let records = json::read(&path).unwrap().records;
    assert!((3..600).contains(&records.len()) && records.len().is_multiple_of(3), "{}", records.len());
    assert!(records.iter().all(|record| record.emulated || record.samples("forward").len() == 3));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1, "no temporary file is left");
}

#[test]
fn a_kernel_files_name_stays_text() {
    let folder = tempfile::tempdir().unwrap();
    let name = "=1+1<script>.cu";
    let run = |arguments: &str| expect(bench(arguments).current_dir(folder.path()), 0, &[]);
    run(&format!("new-kernel {name}"));
    run(&format!("cuda --emulate --unchecked {TINY} --kernel {name} --json a.json --csv a.csv"));
    run("report a.json --output a.html");

    let record = json::read(&folder.path().join("a.json")).unwrap().records.remove(0);
    assert!(record.name == name && record.kernel_hash.is_some(), "{record:?}");
    let read = |file| fs::read_to_string(folder.path().join(file)).unwrap();
    assert!(read("a.csv").contains(&format!("cell,'{name},")));
    assert!(read("a.html").contains("=1+1&lt;script&gt;.cu") && !read("a.html").contains("<script"));
}

fn saved(arguments: &str) -> Vec<lltm::unstable::report::Record> {
    let file = tempfile::NamedTempFile::new().unwrap();
    expect(bench(&format!("{arguments} --threads 1 --json")).arg(file.path()), 0, &[]);
    json::read(file.path()).unwrap().records
}

#[test]
fn each_process_adds_its_samples() {
    let models = "models --model mobilenet_v3_small -b 2 --image-size 8 -r 3";
    for command in [&format!("cpp {TINY}"), &format!("all {TINY}"), "mlp -n 4 -b 2 -r 3", models] {
        let record = saved(&format!("{command} --processes 2")).remove(0);
        for phase in record.all_phases() {
            assert_eq!((&phase.processes[..], phase.samples.len()), (&[3, 3][..], 6), "{command}");
        }
        assert!(record.is_timed());
    }
}

#[test]
fn precision_stops_at_the_first_look_or_at_its_time_limit() {
    let runs = |flags| saved(&format!("cpp -b 2 -f 3 -s 4 {flags}"))[0].samples("forward").len();
    assert!((30..40).contains(&runs("--precision 1e300 --max-time 600")));
    assert!((1..=10).contains(&runs("--precision 1e-9 --max-time 1e-9")));
}

#[test]
fn a_file_that_could_not_be_read_is_refused_before_anything_is_measured() {
    let folder = tempfile::tempdir().unwrap();
    for command in ["all -b 1,2,3,4,5 -r 300000", "cpp -r 10000 --processes 600", "mlp -n 4 -r 4000000"] {
        let found = crate::support::outcome(bench(command).arg("--json").arg(folder.path().join("large.json")));
        let is_refused = found.stderr.contains("too many for a result file") || found.stderr.contains("the limit here");
        assert!(is_refused && found.code == Some(2), "{}", found.stderr);
    }
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}

#[test]
fn a_long_check_on_the_emulator_shows_progress_and_obeys_ctrl_c() {
    let mut command = Command::new(program());
    // Many minutes of work in one launch.
    command.args("cuda --emulate --threads 1 -b 2048 -f 512 -s 512 --plan fused --time-limit 100000".split(' '));
    let mut child = command.stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(child.stderr.take().unwrap()));
    assert!(lines.any(|line| line.unwrap().starts_with("checking cuda at 2048x512x512")));
    succeed(Command::new("sh").args(["-c", &format!("kill -INT {}", child.id())]));
    assert_eq!(lines.last().unwrap().unwrap(), "error: interrupted");
    assert_eq!(child.wait().unwrap().code(), Some(130));
}

#[test]
fn busy_programs_on_every_core_are_recorded_and_warned_of() {
    if !std::path::Path::new("/proc/self/schedstat").exists() {
        return crate::support::skip("this kernel keeps no scheduler statistics");
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let start = |_| Command::new("yes").stdout(Stdio::null()).spawn().unwrap();
    let busy: Vec<_> = (0..2 * std::thread::available_parallelism().unwrap().get()).map(start).collect();
    let found = crate::support::outcome(bench(&format!("py {TINY} --threads 1 --json")).arg(file.path()));
    for mut program in busy {
        program.kill().and_then(|()| program.wait()).unwrap();
    }
    assert!(found.stderr.contains("warning: the cores were shared"), "{}", found.stderr);
    assert!(json::read(file.path()).unwrap().records[0].has_shared_cores());
}

#[test]
fn emulated_runs_are_not_spread_out() {
    let record = saved(&format!("cuda --emulate --unchecked {TINY}")).remove(0);
    assert!(record.emulated && record.is_timed() && record.product_control.is_none(), "{record:?}");
}
