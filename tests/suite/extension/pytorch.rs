//! Runs `tests/python/op_*.py` and `layer_*.py`.

use std::{env, path::PathBuf};

use crate::support::{on_gpu, python, succeed};

/// `cargo test` refreshes only the copy beside the test binary.
fn library() -> PathBuf {
    env::var_os("LLTM_LIBRARY").map_or_else(|| env::current_exe().unwrap().with_file_name("liblltm.so"), PathBuf::from)
}

fn run(script: &str, device: &str) {
    if device == "cuda" && !on_gpu() {
        return;
    }
    let Some(mut python) = python("torch") else { return };
    // Compiled graphs are cached without regard to the library that was traced.
    let cache = tempfile::tempdir().unwrap();
    python.env("TORCHINDUCTOR_CACHE_DIR", cache.path()).env("TORCHINDUCTOR_COMPILE_THREADS", "1");
    python.env("LLTM_LIBRARY", library()).env("LLTM_TEST_DEVICE", device);
    succeed(python.arg(format!("tests/python/{script}.py")));
}

#[test]
fn the_op_works_eagerly_on_the_cpu() {
    run("op_eager", "cpu");
}

#[test(slow)]
fn the_op_works_eagerly_on_a_gpu() {
    run("op_eager", "cuda");
}

#[test(slow)]
fn the_op_compiles_on_the_cpu() {
    run("op_compile", "cpu");
}

#[test(slow)]
fn the_op_compiles_on_a_gpu() {
    run("op_compile", "cuda");
}

#[test]
fn higher_derivatives_are_right_on_the_cpu() {
    run("op_derivatives", "cpu");
}

#[test]
fn higher_derivatives_are_right_on_a_gpu() {
    run("op_derivatives", "cuda");
}

#[test(slow)]
fn the_python_layer_agrees_with_a_plain_loop_on_the_cpu() {
    run("layer_answers", "cpu");
}

#[test(slow)]
fn the_python_layer_agrees_with_a_plain_loop_on_a_gpu() {
    run("layer_answers", "cuda");
}

#[test(slow)]
fn the_python_layer_is_scripted_and_exported_to_onnx() {
    if python("torch,onnx,onnxruntime,onnxscript").is_some() {
        run("layer_export", "cpu");
    }
}

#[test(slow)]
fn the_python_layer_trains_on_the_cpu() {
    run("layer_training", "cpu");
}

#[test(slow)]
fn the_python_layer_trains_on_a_gpu() {
    run("layer_training", "cuda");
}
