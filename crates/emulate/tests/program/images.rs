//! Finding the PTX in programs that were built in different ways.

use crate::{built, emulate, expect, scratch};

#[track_caller]
fn run(build_flags: &str, flags: &str, code: i32, phrases: &[&str]) {
    expect(emulate(flags).arg(built("small", build_flags)), code, phrases);
}

#[test]
fn the_code_that_runs_is_the_one_that_the_card_would_choose() {
    let machine_code_and_ptx = "-gencode=arch=compute_80,code=sm_80 -gencode=arch=compute_86,code=compute_86";
    run(machine_code_and_ptx, "--arch sm_89", 0, &["compiled for 800\ncudaSuccess"]);
    run(machine_code_and_ptx, "--arch sm_90", 0, &["compiled for 860\ncudaSuccess"]);
    run(machine_code_and_ptx, "--arch sm_75", 0, &["no code for sm_75", "cudaErrorNoKernelImageForDevice"]);
}

#[test]
fn every_compression_is_read() {
    for compression in ["--no-compress", "--compress-mode=speed", "--compress-mode=size"] {
        run(&format!("-arch=sm_80 {compression}"), "", 0, &["compiled for 800"]);
    }
}

#[test]
fn a_build_that_cannot_be_emulated_is_explained() {
    let folder = scratch();
    let program = folder.path().join("small");
    let cases = [
        ("-lineinfo -cudart=static", ["statically linked", "-cudart shared"]),
        ("-cudart=shared -gencode=arch=compute_90,code=sm_90", ["say_architecture() in small", "no PTX"]),
    ];
    for (flags, phrases) in cases {
        let mut build = emulate("");
        // The toolkit's own static runtime, and not the script that stands in for it.
        let script = r#"unset NVCC_APPEND_FLAGS; "$NVCC" -L"${NVCC%/*}/../lib" "$@""#;
        build.args(["sh", "-c", script, "sh", "tests/fixtures/small.cu"]).args(flags.split(' '));
        expect(build.arg("-o").arg(&program), 0, &[]);
        expect(emulate("").arg(&program), 2, &phrases);
    }
}
