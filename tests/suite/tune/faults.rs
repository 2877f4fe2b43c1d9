//! Candidates that fail, and searches that are killed.

use std::{
    fs,
    os::unix::fs::symlink,
    process::{Command, Stdio},
};

use lltm::unstable::{
    cell::{
        Dtype, Parameter, Shape,
        op::{Kernels, Tunable},
    },
    tune::{Fault, Options, Outcome, Request, Subject, Tuner, summary},
};

use super::{Home, candidates, sorted_settings};
use crate::support::{bench, cuda_here, expect, has_gpu, program, skip, wait_until};

const KERNEL: &str = "tests/fixtures/tuning-faults.cu";

/// Compiled kernels are shared between runs of the suite, and winners are not.
fn search(home: &Home, arguments: &str) -> assert_cmd::Command {
    let compiled = program().with_file_name("test-cache/kernels");
    fs::create_dir_all(&compiled).and_then(|()| fs::create_dir_all(home.path("cache"))).unwrap();
    let _ = symlink(compiled, home.path("cache/kernels"));
    let mut command = bench(&format!("tune {arguments} -b 2 -f 3 -s 5 --time-limit 1 --log"));
    command.arg(home.path("log")).env("LLTM_CACHE_DIR", home.path("cache"));
    command
}

#[test(slow)]
fn every_kind_of_failure_is_named_and_the_search_goes_on() {
    let home = Home::new();
    let space = "--param FORWARD_FAULT=0,1,2,3,4,5 --param FORWARD_THREADS=32,33,2048 --param BACKWARD_FAULT=0,1";
    let arguments =
        format!("{} --kernel {KERNEL} {space} --require FORWARD_FAULT==0||FORWARD_THREADS==32", cuda_here());
    let phrases = ["1 wrong, 1 crashed, 1 hung, 1 not compiled, 2 dropped", "five is refused"];
    let printed = expect(&mut search(&home, &arguments), 0, &phrases).stdout;
    assert_eq!(printed.contains("instructions"), !has_gpu(), "{printed}");
    let tried = candidates(&home.path("log"));
    let find = |settings: &str| tried.iter().find(|tried| tried.settings == settings).unwrap();
    for (settings, fault, cause) in [
        ("FORWARD_FAULT=2", Fault::Wrong, "new_h"),
        ("FORWARD_FAULT=3", Fault::Crash, ""),
        ("FORWARD_FAULT=4", Fault::Hang, "time limit"),
        ("FORWARD_FAULT=5", Fault::Compile, "five is refused"),
        ("FORWARD_THREADS=33", Fault::Dropped, "LLTM_REQUIRE"),
        ("FORWARD_THREADS=2048", Fault::Dropped, "cannot launch"),
        ("BACKWARD_FAULT=1", Fault::Wrong, "d_old_cell"),
    ] {
        let found = find(settings).fault().unwrap();
        assert!(found.0 == fault && found.1.contains(cause), "{settings}: {found:?}");
    }
    let right = find("FORWARD_FAULT=1");
    assert!(right.resources.is_some_and(|found| found.registers > 0));
    assert_eq!(right.counters.is_some_and(|found| found.global_sectors > 0), !has_gpu(), "only the emulator counts");
    assert_eq!(right.outcome == Outcome::Verified, !has_gpu(), "only a GPU gives a time");
    assert_eq!(home.winners().len(), usize::from(has_gpu()), "only a GPU gives a winner");

    expect(&mut search(&home, &arguments), 0, &phrases);
    assert_eq!(candidates(&home.path("log")).len(), tried.len(), "failures are not tried again");
    let retry = format!("{} --kernel {KERNEL} --param BACKWARD_FAULT=1 --retry-failed", cuda_here());
    expect(&mut search(&home, &retry), 0, &["1 wrong"]);
    assert_eq!(candidates(&home.path("log")).len(), tried.len() + 1);
}

/// No kernel can end or stop its process on the emulator, so a script plays the worker.
#[test]
fn a_worker_that_dies_or_sleeps_is_replaced() {
    let script = r#"while read -r order; do case $order in
        *Open*) printf '%s\n' "$0" ;;
        *BLOCK*:6}*) exit 9 ;;
        *BLOCK*:7}*) echo '"Alive"'; exec sleep 600 ;;
        *) echo '{"Done": {"Ok": {"samples": [], "stopped_early": false}}}' ;;
    esac >&0; done"#;
    let subjects = [Tunable { kernels: Kernels::Cpu, shape: Shape::new(2, 3, 5), dtype: Dtype::F32 }];
    let opened = serde_json::json!({"Done": {"key": subjects[0].key().unwrap()}});
    let mut worker = Command::new("sh");
    worker.args(["-c", script, &opened.to_string()]);
    let request = Request { parameters: vec![Parameter::new("BACKWARD_DEPTH_BLOCK", [6, 7, 1])], ..Request::default() };
    let options = Options { request, seed: 0, budget: None, most_candidates: 9, time_limit: 1.0, retry_failed: false };
    let (standing, _) = Tuner::new(&subjects, options, worker).tune(0, &mut |_| {}).unwrap().standings.remove(0);
    assert_eq!(summary::counts(&standing, None), "3 candidates: 1 timed, 1 crashed, 1 hung");
    let crash = standing.find("BACKWARD_DEPTH_BLOCK=6").unwrap().fault().unwrap();
    assert_eq!(crash, (Fault::Crash, "the worker died (exit status: 9)"));
}

#[test(slow)]
fn an_edited_kernel_is_measured_afresh() {
    let home = Home::new();
    let text = fs::read_to_string(KERNEL).unwrap();
    let arguments =
        "tune cuda --emulate --unchecked -b 2 -f 3 -s 5 --kernel own.cu --param FORWARD_THREADS=33 --log log";
    for (text, code, lines) in [(text.clone(), 0, 1), (text.clone(), 0, 1), (text.replace("tanh(cell)", "cell"), 1, 2)]
    {
        fs::write(home.path("own.cu"), text).unwrap();
        expect(&mut home.bench(arguments), code, &["1 dropped"]);
        assert_eq!(candidates(&home.path("log")).len(), lines);
    }
}

#[test]
fn after_a_kill_no_worker_is_left_and_a_rerun_measures_only_the_rest() {
    let home = Home::new();
    let values: Vec<String> = (1..=30).map(|value| value.to_string()).collect();
    let arguments =
        format!("tune cpp -b 2 -f 3 -s 5 --threads 1 --log log --param BACKWARD_DEPTH_BLOCK={}", values.join(","));
    let mut command = Command::new(program());
    command.args(arguments.split(' ')).current_dir(home.path("")).env("LLTM_CACHE_DIR", home.path("cache"));
    let mut search = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    wait_until("ten are done", || home.path("log").exists() && candidates(&home.path("log")).len() >= 10);
    let children = fs::read_to_string(format!("/proc/{0}/task/{0}/children", search.id()));
    search.kill().and_then(|()| search.wait()).unwrap();
    match children {
        Err(_) => skip("this kernel does not list a process's children, so the worker's end is not checked"),
        Ok(children) => {
            let worker: u32 = children.trim().parse().expect("there is one worker");
            let status = || fs::read_to_string(format!("/proc/{worker}/status"));
            wait_until("the worker ends", || status().map_or(true, |status| status.contains("zombie")));
        }
    }

    let before = candidates(&home.path("log"));
    assert!(before.len() < 30, "the search ended before it was killed");
    expect(&mut home.bench(&arguments), 0, &[&format!("{} of them in the log", before.len()), "30 of 30"]);
    let after = candidates(&home.path("log"));
    assert_eq!(after[..before.len()], before);
    let mut settings = sorted_settings(&after);
    settings.dedup();
    assert_eq!((after.len(), settings.len()), (30, 30));
}
