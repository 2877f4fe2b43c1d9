//! Indices that wrap past 32 bits, in kernels whose blocks take many rounds to get there.

use lltm::{
    Error, Result,
    unstable::{
        cell::{
            Cell, Settings,
            cuda::{Rung, Source},
            op::HUGE_SHAPES,
        },
        gpu::Target,
    },
};

use super::{Kernel, PER_ELEMENT, nvcc};
use crate::support::{expect, has_gpu, skip};

/// Only its addresses matter.
const COPY: &str = "#include \"lltm.h\"
LLTM_CONTRACT(2);
__device__ float partial_sums[132];
template <typename T>
__device__ void forward(const LltmForward<T>& a) {
  const long long count = (long long)a.batch * a.state;
  const int first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
  BODY
}
LLTM_FORWARD(forward, types(f32), block(64), grid(GRID));
";
const CAPPED: &str = "min(ceil_div(batch * state, 64), 132)";

fn copy(grid: &str, body: &str) -> Kernel {
    Kernel::named("my.cu", COPY.replace("GRID", grid).replace("BODY", body))
}

fn judge(kernel: &Kernel) -> Result<()> {
    let cell = Cell::cuda(Target::emulator(true), &Source::read(&kernel.path)?, &Settings::default())?;
    HUGE_SHAPES.into_iter().try_for_each(|shape| cell.check_addresses(shape).map(|has_run| assert!(has_run)))
}

fn has_emulator() -> bool {
    if has_gpu() {
        skip("only the emulator has addresses with no memory");
    }
    !has_gpu() && nvcc().is_some()
}

/// `INDEX` is `int` in the wrong kernel, and `long long` in its twin.
#[track_caller]
fn wraps(grid: &str, body: &str, phrase: &str) {
    match judge(&copy(grid, &body.replace("INDEX", "int"))) {
        Err(Error::Failed(message)) => assert!(message.contains(phrase), "{message}"),
        other => panic!("{other:?}"),
    }
    judge(&copy(grid, &body.replace("INDEX", "long long"))).unwrap();
}

#[test]
fn in_a_grid_stride_loop() {
    if !has_emulator() {
        return;
    }
    let by_row = "for (long long i = first; i < count; i += stride) {
      const INDEX row = i / a.state, column = i % a.state;
      a.new_h[row * a.state + column] = a.old_h[i];
    }";
    wraps(CAPPED, by_row, "before the start of `new_h`");
    wraps("1", by_row, "before the start of `new_h`");
    wraps(
        CAPPED,
        "for (INDEX i = first; i < (INDEX)a.batch * a.state; i += stride) a.new_h[i] = 0;",
        "touches no memory",
    );
}

#[test]
fn in_nested_loops_and_in_a_sum_over_the_batch() {
    if !has_emulator() {
        return;
    }
    let block_for_each_row = "const INDEX depth = a.state + a.features;
    for (INDEX unit = threadIdx.x; unit < 3 * a.state; unit += blockDim.x) {
      for (int k = 0; k < depth; ++k) a.new_h[(long long)blockIdx.x * a.state] += a.weights[unit * depth + k];
    }";
    wraps("batch", block_for_each_row, "before the start of `weights`");
    let sum = "if (first < a.state) for (INDEX row = 0; row < a.batch; ++row) a.new_h[first] += a.old_h[row * a.state + first];";
    wraps("ceil_div(state, 64)", sum, "before the start of `old_h`");
}

#[test]
fn a_kernel_that_needs_its_own_grid_is_not_blamed_for_a_larger_one() {
    if !has_emulator() {
        return;
    }
    let body = "for (long long i = first; i < count; i += stride * 64LL) partial_sums[blockIdx.x] += a.old_h[i];";
    judge(&copy(CAPPED, body)).unwrap();
}

#[test]
fn every_starter_is_judged() {
    if !has_emulator() {
        return;
    }
    for rung in [Rung::Naive, Rung::Tiled, Rung::TensorCores] {
        judge(&Kernel::named("my.cu", rung.starter())).unwrap();
    }
}

#[test]
fn a_check_that_runs_out_of_instructions_is_not_a_pass() {
    let start = "if (column >= a.state) return;\n  FOR_EACH_ROW(row, a.batch) {\n    T gate[3];";
    let endless = format!("while (a.batch > 1 << 20 || a.state > 1 << 14) a.new_h[0] = *(volatile T*)a.bias;\n{start}");
    let kernel = Kernel::edited(PER_ELEMENT, &[(start, &endless)]);
    let found = expect(
        &mut kernel.command("check forward --emulate --dtype f32 --time-limit 0.2"),
        2,
        &["forward_f32 is not judged"],
    );
    assert!(!found.stdout.contains("my.cu: Ok"), "{}", found.stdout);
    kernel.passes("forward --dtype f32 --skip-huge", &[]);
}
