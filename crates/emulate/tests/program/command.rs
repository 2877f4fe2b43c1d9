//! The command itself: flags, exit codes, signals and the profile.

use std::{
    fs::{self, Permissions},
    io::Read,
    os::unix::fs::{PermissionsExt, symlink},
    process::Command,
    sync::mpsc,
    thread,
    time::Duration,
};

use lltm_emulate::Profile;

use crate::{PROGRAM, built, emulate, expect, program, scratch, start};

#[test]
fn the_exit_code_is_the_commands() {
    let mut command = emulate("");
    let found = expect(command.args(["sh", "-c", "echo out; exit 7"]), 7, &["not a GPU's"]);
    assert_eq!((found.stdout.as_str(), found.stderr.lines().count()), ("out\n", 1));
    expect(emulate("").args(["sh", "-c", "kill -KILL $$"]), 137, &[]);
    expect(emulate("").arg("no-such-program"), 3, &["cannot run no-such-program"]);
}

#[test]
fn bad_flags_are_refused_before_the_command_runs() {
    expect(&mut program(), 2, &["<COMMAND>"]);
    for (flags, phrase) in [
        ("--arch sm_70", "sm_75, sm_80"),
        ("--devices 0", "--devices"),
        ("--time-limit 0", "--time-limit"),
        ("--threads 0", "--threads"),
        ("--ignore races", "choose one of illegal-address"),
        ("--ignore race@[", "--ignore"),
        ("--json no-such-folder/findings.json", "its folder does not exist"),
        ("--profile no-such-folder/counts.json", "its folder does not exist"),
    ] {
        assert_eq!(expect(emulate(flags).args(["echo", "ran"]), 2, &[phrase]).stdout, "");
    }
}

#[test]
fn a_fault_counts_though_a_child_had_it_and_it_was_hidden() {
    let api = built("api", "-lcuda");
    let hidden = |script: &str| {
        let mut command = emulate("");
        command.args(["sh", "-c", &format!("({script}) >/dev/null 2>&1; true")]).arg(&api);
        command
    };
    expect(&mut hidden("$0 makes_an_array"), 2, &["cudaMallocArray"]);
    expect(&mut hidden("$0 makes_an_array; $0 overruns"), 1, &["a kernel had a fault"]);
}

#[test]
fn the_profile_is_summed_over_processes() {
    let api = built("api", "-lcuda");
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counts.json");
    let mut command = emulate(&format!("--profile {}", path.display()));
    expect(command.args(["sh", "-c", "$0 adds_twice && $0 adds_twice"]).arg(api), 0, &[]);
    let profile: Profile = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let [kernel] = &profile.kernels[..] else { panic!("{profile:?}") };
    // Each launch loads and stores 128 bytes.
    assert_eq!((kernel.launches, kernel.counters.global_requests, kernel.counters.global_sectors), (4, 8, 32));
    assert!(kernel.name.starts_with("add") && kernel.lines.iter().any(|line| line.file.ends_with("api.cu")));
}

#[test]
fn an_inner_emulate_has_its_own_card() {
    let api = built("api", "-lcuda");
    let mut command = emulate("--devices 2");
    command.arg(PROGRAM).args(["--arch", "sm_80", "--"]).arg(api).arg("describes_itself");
    expect(&mut command, 0, &["1 of emulated A100"]);
}

#[test]
fn a_signal_reaches_the_command() {
    let script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done";
    let (mut child, _) = start(script);
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(42));
}

#[test]
fn a_damaged_cache_is_mended() {
    let mut command = emulate("");
    let cache = scratch();
    command.env("LLTM_CACHE_DIR", cache.path()).args(["sh", "-c", "echo ${LD_PRELOAD##*:}"]);
    let library = expect(&mut command, 0, &[]).stdout.trim().to_owned();
    let whole = fs::read(&library).unwrap();
    fs::write(&library, vec![0; whole.len()]).unwrap();
    expect(&mut command, 0, &[]);
    assert!(fs::read(&library).unwrap() == whole);
}

#[test]
fn killing_it_ends_all_that_the_command_started() {
    // The orphan has a session and an environment of its own. Each holds the pipe open for as long as it lives.
    let (mut child, stdout) =
        start("(setsid env -i sleep 60 &); sh -c 'echo ready; sleep 60; echo grandchild'; echo child");
    child.kill().unwrap();
    child.wait().unwrap();
    assert_is_closed(stdout);
}

/// The deadline is far below the sleepers' time.
fn assert_is_closed(mut stdout: impl Read + Send + 'static) {
    let (sender, receiver) = mpsc::channel();
    thread::spawn(move || sender.send(stdout.read_to_end(&mut Vec::new()).unwrap()));
    assert_eq!(receiver.recv_timeout(Duration::from_secs(30)), Ok(0));
}

#[test]
fn what_outlives_the_command_may_finish_briefly_and_is_then_ended() {
    let script = "(sleep 0.1; echo flushed) & (sleep 60; echo too late) &";
    assert_eq!(expect(emulate("").args(["sh", "-c", script]), 0, &["left processes running"]).stdout, "flushed\n");
}

#[test]
fn the_profile_never_replaces_an_input() {
    let folder = scratch();
    let path = |name: &str| folder.path().join(name);
    fs::create_dir(path("bin")).unwrap();
    for (name, mode) in [("bin/tool", 0o755), ("data", 0o644), ("protected", 0o444)] {
        fs::write(path(name), "#!/bin/sh\necho ran\n").unwrap();
        fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
    }
    symlink("data", path("symbolic")).unwrap();
    fs::hard_link(path("data"), path("hard")).unwrap();
    let run = |output: &str, command: &str, code, phrase| {
        let mut emulate = emulate(&format!("--profile {output}"));
        emulate.current_dir(folder.path()).env("PATH", path("bin")).args(command.split(' '));
        expect(&mut emulate, code, &[phrase]).stdout
    };
    for (output, command, phrase) in [
        ("bin/tool", "bin/tool", "overwrite the input"),
        ("bin/tool", "tool", "overwrite the input"),
        ("data", "tool data", "overwrite the input"),
        ("data", "tool --input=data", "overwrite the input"),
        ("data", "tool symbolic", "overwrite the input"),
        ("symbolic", "tool data", "overwrite the input"),
        ("hard", "tool data", "overwrite the input"),
        ("protected", "tool", "read-only"),
    ] {
        assert_eq!(run(output, command, 2, phrase), "");
        assert_eq!(fs::read_to_string(path(output)).unwrap(), "#!/bin/sh\necho ran\n");
    }
    run("counts.json", "tool data", 0, "ran");
}
