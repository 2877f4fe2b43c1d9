//! `lltm-bench emulate`, and this program under it. The rest is tested in the crate `lltm-emulate`.

use super::emulate;
use crate::support::{bench, expect, program};

const MAIN_JOB: [&str; 11] = ["cuda", "-b", "16", "-f", "32", "-s", "128", "-r", "3", "--scale", "us"];

#[test]
fn the_subcommand_passes_on_its_exit_codes() {
    expect(bench("emulate -- sh -c").arg("exit 7"), 7, &["not a GPU's"]);
    expect(&mut bench("emulate --arch sm_70 -- true"), 2, &["sm_75, sm_80"]);
    expect(&mut bench("emulate --profile no-such-folder/counts.json -- true"), 2, &["its folder does not exist"]);
    expect(&mut bench("emulate -- no-such-program"), 3, &["cannot run no-such-program"]);
}

/// `cargo run` puts folders before the driver's, and cudarc asks for `libcuda.so` first. The virtual GPU must not
/// hide that from a program, or it would not have shown that ours once took a stray library for the driver.
#[test]
fn a_stray_library_in_cargos_folders_is_found_first_and_the_main_job_still_runs() {
    let Some(mut compile) = emulate("") else { return };
    let folder = tempfile::tempdir_in(program().parent().unwrap()).unwrap();
    let opens_as_cudarc_does =
        "#include <dlfcn.h>\nint main() { return dlsym(dlopen(\"libcuda.so\", RTLD_LAZY), \"cuInit\") ? 0 : 101; }";
    let stray = folder.path().join("libcuda.so");
    let naive = folder.path().join("naive");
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
