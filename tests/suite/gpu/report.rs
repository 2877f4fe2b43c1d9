//! `scripts/gpu-report`, run against stand-ins for the bundle's programs and for a card's tools.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::PathBuf,
    process::{Command, Stdio},
};

use crate::support::{Outcome, expect, processes_naming, succeed, wait_until};

/// It writes each result file that it is asked for. When its arguments hold `$WHEN`, it runs `$THEN`.
const PROGRAM: &str = r#"#!/bin/bash
[[ $1 != doctor ]] || { echo 'GPU       0: Stand-in'; exit; }
echo "ran ${0##*/} $*"
[[ -z ${WHEN:-} || $* != *"$WHEN"* ]] || eval "$THEN"
for ((place = 1; place < $#; place++)); do
  [[ ${!place} != --json ]] || echo '{}' >"${@:place+1:1}"
done
"#;
/// It notes each limit, and gives a hung step a moment.
const TIMEOUT: &str = r#"#!/bin/bash
echo "$2" >>"${0%/*}/limits"
exec /usr/bin/timeout "$1" "${HURRY:-$2}" "${@:3}"
"#;
const PARTS: [&str; 4] = ["main", "checks", "shapes", "tuning"];

struct Host(tempfile::TempDir);

impl Host {
    fn new() -> Self {
        let host = Self(tempfile::tempdir().unwrap());
        ["scripts", "gpu-bundle", "bin"].iter().for_each(|folder| fs::create_dir(host.path(folder)).unwrap());
        fs::copy("scripts/gpu-report", host.path("scripts/gpu-report")).unwrap();
        fs::write(host.path("gpu-bundle/version"), "test").unwrap();
        let bundled = ["lltm-bench", "suite", "peers", "kernels"];
        let programs = bundled.into_iter().chain(["python", "compute-sanitizer", "nvidia-smi"]);
        for (name, text) in programs.map(|name| (name, PROGRAM)).chain([("timeout", TIMEOUT)]) {
            // Through another process, since a file that a forked thread of ours still has open cannot be run.
            fs::write(host.path("text"), text).unwrap();
            fs::set_permissions(host.path("text"), fs::Permissions::from_mode(0o755)).unwrap();
            succeed(Command::new("cp").arg(host.path("text")).arg(host.path("bin").join(name)));
        }
        let archive = host.path("gpu-bundle/programs.tar.xz");
        succeed(Command::new("tar").current_dir(host.path("bin")).arg("-caf").arg(archive).args(bundled));
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn command(&self, arguments: &str, variables: &[(&str, &str)]) -> Command {
        let mut command = Command::new("bash");
        command.current_dir(self.0.path()).arg("scripts/gpu-report").args(arguments.split_whitespace()).arg("out");
        command.env("PATH", format!("{}:/usr/bin:/bin", self.path("bin").display())).env("LLTM_PYTHON", "python");
        command.env_remove("LLTM_EMULATE").envs(variables.iter().copied());
        command
    }

    #[track_caller]
    fn expect(&self, arguments: &str, variables: &[(&str, &str)], code: i32, phrases: &[&str]) -> Outcome {
        expect(&mut self.command(arguments, variables).into(), code, phrases)
    }

    fn files(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("out")).unwrap();
        let mut names: Vec<String> = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
        names.sort();
        names
    }

    fn archived(&self, name: &str, file: &str) -> String {
        let archive = self.path(&format!("out/{name}.tar.gz"));
        succeed(Command::new("tar").arg("-xOf").arg(archive).arg(format!("{name}/{file}")))
    }
}

#[test]
fn the_parts_run_one_by_one_within_their_limit_and_leave_five_files() {
    let host = Host::new();
    for part in PARTS {
        let printed = host.expect(&format!("--part {part}"), &[], 0, &["passed in"]).stdout;
        assert!(!printed.contains("skipped"), "{printed}");
        // The steps took no time, so the last was given all that the part has.
        let limits = fs::read_to_string(host.path("bin/limits")).unwrap();
        assert!(limits.lines().last().unwrap().parse::<u32>().unwrap() <= 450, "{part}: {limits}");
    }
    assert_eq!(host.files(), ["checks.tar.gz", "main.tar.gz", "shapes.tar.gz", "summary.txt", "tuning.tar.gz"]);
    assert_eq!(host.archived("shapes", "graph-replay-16x32x128x128.json"), "{}\n");
    let summary = fs::read_to_string(host.path("out/summary.txt")).unwrap();
    let first_results: Vec<&str> = summary.lines().filter_map(|line| line.strip_prefix("    ran ")).take(2).collect();
    assert_eq!(first_results[0], "lltm-bench cuda -b 16 -f 32 -s 128 -r 100 --scale us");
    assert!(first_results[1].contains("--dtype f16") && first_results[1].contains("cuDNN"), "{summary}");

    host.expect("--part main", &[], 2, &["already holds main.tar.gz"]);
    assert_eq!(fs::read_to_string(host.path("out/summary.txt")).unwrap(), summary);
}

#[test]
fn a_step_that_fails_hangs_or_tests_nothing_fails_the_report_but_not_the_next_step() {
    for (then, outcome) in [
        ("echo the cause; exit 1", "FAILED in"),
        ("echo the cause; sleep 100", "TIMED OUT after"),
        ("echo the cause; echo 'test result: ok. 0 passed; 0 failed; 2 ignored'", "FAILED in"),
    ] {
        let host = Host::new();
        let hurry = if then.contains("sleep") { "2" } else { "60" };
        let variables = [("WHEN", "work_left_on"), ("THEN", then), ("HURRY", hurry)];
        let phrases = [&format!("planted-stream   {outcome}"), "    the cause", "fault-tests      passed"];
        host.expect("--part checks", &variables, 1, &phrases);
        assert!(host.archived("checks", "planted-stream.txt").contains("the cause"));
    }
}

#[test]
fn one_shapes_failure_fails_its_step_when_that_runs_alone() {
    let host = Host::new();
    let variables = [("WHEN", "-b 1 "), ("THEN", "exit 1")];
    let printed = host.expect("--step device-warm", &variables, 1, &["device-warm      FAILED"]).stdout;
    assert!(!printed.contains("passed"), "{printed}");
    assert_eq!(host.archived("device-warm", "device-warm-256x1024x1024.json"), "{}\n");
    host.expect("--part mian", &[], 2, &["main checks shapes tuning"]);
}

#[test]
fn a_report_that_is_stopped_keeps_what_it_has() {
    let host = Host::new();
    let sleeper = format!("exec -a {} sleep 100", host.path("sleeper").display());
    let mut command = host.command("", &[("WHEN", "cuDNN"), ("THEN", &sleeper)]);
    let mut report = command.stdout(Stdio::null()).spawn().unwrap();
    let sleepers = || processes_naming(host.path("sleeper").to_str().unwrap());
    wait_until("the second step runs", || !sleepers().is_empty());
    succeed(Command::new("sh").args(["-c", &format!("kill {}", report.id())]));
    assert_eq!(report.wait().unwrap().code(), Some(143));
    assert!(sleepers().is_empty() && host.archived("main", "main-command.txt").contains("--scale us"));
}
