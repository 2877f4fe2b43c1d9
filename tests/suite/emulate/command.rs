//! The command itself: flags, exit codes, signals and the profile.

use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Stdio},
};

use lltm::unstable::gpu::virtual_gpu::Profile;

use super::{built, emulate};
use crate::support::{bench, expect, program};

const MAIN_JOB: [&str; 11] = ["cuda", "-b", "16", "-f", "32", "-s", "128", "-r", "3", "--scale", "us"];

#[test]
fn the_exit_code_is_the_commands() {
    let Some(mut command) = emulate("") else { return };
    let found = expect(command.args(["sh", "-c", "echo out; exit 7"]), 7, &["not a GPU's"]);
    assert_eq!((found.stdout.as_str(), found.stderr.lines().count()), ("out\n", 1));
    expect(emulate("").unwrap().args(["sh", "-c", "kill -KILL $$"]), 137, &[]);
    expect(emulate("").unwrap().arg("no-such-program"), 3, &["cannot run no-such-program"]);
}

#[test]
fn bad_flags_are_refused_before_the_command_runs() {
    expect(&mut bench("emulate"), 2, &["<COMMAND>"]);
    for (flags, phrase) in [
        ("--arch sm_70", "sm_75, sm_80"),
        ("--devices 0", "--devices"),
        ("--time-limit 0", "--time-limit"),
        ("--profile no-such-folder/counts.json", "its folder does not exist"),
    ] {
        assert_eq!(expect(&mut bench(&format!("emulate {flags} -- echo ran")), 2, &[phrase]).stdout, "");
    }
}

#[test]
fn a_fault_counts_though_a_child_had_it_and_it_was_hidden() {
    let Some(api) = built("api", "-lcuda") else { return };
    let hidden = |script: &str| {
        let mut command = emulate("").unwrap();
        command.args(["sh", "-c", &format!("({script}) >/dev/null 2>&1; true")]).arg(&api);
        command
    };
    expect(&mut hidden("$0 makes_an_array"), 2, &["cudaMallocArray"]);
    expect(&mut hidden("$0 makes_an_array; $0 overruns"), 1, &["a kernel had a fault"]);
}

#[test]
fn the_profile_is_summed_over_processes() {
    let Some(api) = built("api", "-lcuda") else { return };
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("counts.json");
    let mut command = emulate(&format!("--profile {}", path.display())).unwrap();
    expect(command.args(["sh", "-c", "$0 adds_twice && $0 adds_twice"]).arg(api), 0, &[]);
    let profile: Profile = serde_json::from_slice(&fs::read(path).unwrap()).unwrap();
    let [kernel] = &profile.kernels[..] else { panic!("{profile:?}") };
    // Each launch loads and stores 128 bytes.
    assert_eq!((kernel.launches, kernel.counters.global_requests, kernel.counters.global_sectors), (4, 8, 32));
    assert!(kernel.name.starts_with("add") && kernel.lines.iter().any(|line| line.file.ends_with("api.cu")));
}

#[test]
fn an_inner_emulate_has_its_own_card() {
    let Some(api) = built("api", "-lcuda") else { return };
    let mut command = emulate("--devices 2").unwrap();
    command.arg(program()).args(["emulate", "--arch", "sm_80", "--"]).arg(api).arg("describes_itself");
    expect(&mut command, 0, &["1 of emulated A100"]);
}

#[test]
fn a_signal_reaches_the_command() {
    if emulate("").is_none() {
        return;
    }
    let mut command = Command::new(program());
    command.env("LLTM_CACHE_DIR", program().with_file_name("test-cache")).stdout(Stdio::piped()).stderr(Stdio::null());
    let script = "trap 'exit 42' TERM; echo ready; while :; do sleep 0.05; done";
    let mut child = command.args(["emulate", "--", "sh", "-c", script]).spawn().unwrap();
    BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
    assert!(Command::new("sh").args(["-c", &format!("kill -TERM {}", child.id())]).status().unwrap().success());
    assert_eq!(child.wait().unwrap().code(), Some(42));
}

#[test]
fn a_damaged_cache_is_mended() {
    let Some(mut command) = emulate("") else { return };
    let cache = tempfile::tempdir_in(program().parent().unwrap()).unwrap();
    command.env("LLTM_CACHE_DIR", cache.path()).args(["sh", "-c", "echo ${LD_PRELOAD##*:}"]);
    let library = expect(&mut command, 0, &[]).stdout.trim().to_owned();
    let whole = fs::read(&library).unwrap();
    fs::write(&library, vec![0; whole.len()]).unwrap();
    expect(&mut command, 0, &[]);
    assert!(fs::read(&library).unwrap() == whole);
}

/// `cargo run` puts folders before the driver's, and cudarc asks for `libcuda.so` first. The virtual GPU must not
/// hide that from a program, or it would not have shown that ours once took a stray library for the driver.
#[test]
fn a_stray_library_in_cargos_folders_is_found_first_and_the_main_job_still_runs() {
    let Some(mut compile) = emulate("") else { return };
    let folder = tempfile::tempdir_in(program().parent().unwrap()).unwrap();
    let opens_as_cudarc_does =
        "#include <dlfcn.h>\nint main() { return dlsym(dlopen(\"libcuda.so\", RTLD_LAZY), \"cuInit\") ? 0 : 101; }";
    let (stray, naive) = (folder.path().join("libcuda.so"), folder.path().join("naive"));
    expect(compile.args(["cc", "-xc", "-", "-ldl", "-o"]).arg(&naive).write_stdin(opens_as_cudarc_does), 0, &[]);
    let as_cargo_runs = || {
        let mut command = emulate("").unwrap();
        command.args(["sh", "-c", "LD_LIBRARY_PATH=$0:$LD_LIBRARY_PATH exec \"$@\""]).arg(folder.path());
        command
    };
    expect(as_cargo_runs().arg(&naive), 0, &[]);
    expect(emulate("").unwrap().args(["cc", "-shared", "-xc", "/dev/null", "-o"]).arg(stray), 0, &[]);
    expect(as_cargo_runs().arg(&naive), 101, &[]);
    expect(as_cargo_runs().arg(program()).args(MAIN_JOB), 0, &["Forward: ", "emulated"]);
}

/// A library with only the symbol that the program refers to takes the CUDA half's place.
#[test]
fn without_libtorchs_cuda_half_only_the_flag_works() {
    let folder = tempfile::tempdir().unwrap();
    let source = folder.path().join("empty.cpp");
    std::fs::write(&source, "namespace at::cuda { int warp_size() { return 0; } }").unwrap();
    let mut compiler = std::process::Command::new("g++");
    crate::support::succeed(
        compiler.args(["-shared", "-fPIC", "-o"]).args([folder.path().join("libtorch_cuda.so"), source]),
    );
    let mut folders = vec![folder.path().to_owned()];
    folders.extend(std::env::split_paths(&std::env::var_os("LD_LIBRARY_PATH").unwrap_or_default()));
    for (arguments, code, phrase) in [
        ("doctor", 0, "CPU only"),
        ("cuda --emulate -b 2 -f 3 -s 4 -r 2 --clock graph-replay", 0, "(emulated on CPU, not GPU time)"),
        ("check --emulate -b 2 --kernel tests/fixtures/kernels/per-element-v1.cu", 0, "per-element-v1.cu: Ok"),
    ] {
        expect(bench(arguments).env("LD_LIBRARY_PATH", std::env::join_paths(&folders).unwrap()), code, &[phrase]);
    }
}
