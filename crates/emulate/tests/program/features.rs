//! The rest of the toolkit that real programs use. The cases are in `features.cu` and `blas.cu`.

use crate::{built, emulate, expect, scratch};

#[track_caller]
fn run(program: &str, arguments: &str, code: i32, phrases: &[&str]) {
    let libraries = if program == "blas" { "-lcublas -lcublasLt" } else { "-lcuda -lnvrtc -lnvidia-ml" };
    let mut command = emulate("--strict");
    expect(command.arg(built(program, libraries)).args(arguments.split(' ')), code, &[phrases, &["passed"]].concat());
}

#[test]
fn graphs_are_built_and_edited_by_their_nodes() {
    run("features", "graph_nodes", 0, &[]);
    run("features", "graph_memory", 0, &[]);
}

#[test]
fn memory_comes_from_pools_and_mappings() {
    run("features", "pools", 0, &[]);
    run("features", "virtual_memory fixed", 0, &[]);
    run("features", "virtual_memory", 1, &["illegal-address"]);
    run("features", "copies_in_three_dimensions", 0, &[]);
}

#[test]
fn code_is_compiled_and_linked_at_run_time() {
    run("features", "compiles_machine_code", 0, &[]);
    run("features", "links", 0, &[]);
}

#[test]
fn files_are_compiled_apart_and_linked_as_cmake_does() {
    let folder = scratch();
    let script = "nvcc -dc $0 -o first.o && nvcc -dc -DSECOND $0 -o second.o && nvcc -dlink first.o second.o -o link.o \
                  && c++ *.o -lcudadevrt -lcudart_static -o apart && ./apart && ./apart overrun";
    let mut command = emulate("");
    command.current_dir(folder.path()).args(["sh", "-c", script]);
    command.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/apart.cu"));
    expect(&mut command, 1, &["the answer is 42", "past the end", "apart.cu:9"]);
}

#[test]
fn cublas_gives_the_answers_of_plain_loops() {
    for case in ["products", "rounds_to_tf32", "vectors", "epilogues"] {
        run("blas", case, 0, &[]);
    }
}

#[test]
fn cublas_has_its_operands_checked() {
    run("blas", "overruns", 1, &["read of B (5 by 4)", "48 bytes past the end", "in cublasSgemm, at blas.cu:"]);
    run("blas", "overruns fixed", 0, &[]);
    run("blas", "runs_on_another_stream", 1, &["race", "cublasSscal on the default stream", "cudaMemsetAsync"]);
    run("blas", "runs_on_another_stream fixed", 0, &[]);
    run("blas", "solves", 2, &["not supported: cublasStrsv"]);
}
