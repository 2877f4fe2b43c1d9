//! Kernel files that use what CUDA has beyond plain C, and the code that a GPU really gets.

use super::{Kernel, PER_ELEMENT, nvcc, wrong::SMALL};
use crate::support::expect;

pub const NEW_H: &str = "a.new_h[at] = tanh(cell) * o;";
const CONTRACT: &str = "LLTM_CONTRACT(1);";
const FIRST_LINE: &str = "const int column = own_column(), depth = a.state + a.features;";

pub fn with_new_h(replacement: &str) -> Kernel {
    Kernel::edited(PER_ELEMENT, &[(NEW_H, replacement)])
}

/// Each thread finds `one` in this way, and multiplies `new_h` by it. A block is one warp.
#[track_caller]
fn is_checked(header: &str, code: &str) {
    let Some(_) = nvcc() else { return };
    let kernel = |one: &str| {
        let include = format!("#include <{header}>\n{CONTRACT}");
        let code = format!("{code}\n{FIRST_LINE}");
        let new_h = NEW_H.replace(';', &format!(" * T({one});"));
        Kernel::edited(
            PER_ELEMENT,
            &[(CONTRACT, &include), (FIRST_LINE, &code), (NEW_H, &new_h), ("HIGH, 2,", "HIGH, 4,")],
        )
    };
    kernel("one").passes(SMALL, &[]);
}

#[test]
fn half_precision() {
    is_checked(
        "cuda_fp16.h",
        "const __half n = a.state; const float one = __low2float(__half2half2(n) / __half2half2(n));",
    );
    is_checked("cuda_bf16.h", "const __nv_bfloat16 n = a.state; const float one = __hfma(n, n, 1) - n * n;");
}

#[test]
fn tensor_cores() {
    is_checked(
        "mma.h",
        "using namespace nvcuda::wmma;
        fragment<matrix_a, 16, 16, 16, half, row_major> left; fill_fragment(left, 0.25f);
        fragment<matrix_b, 16, 16, 16, half, row_major> right; fill_fragment(right, 0.25f);
        fragment<accumulator, 16, 16, 16, float> sum; fill_fragment(sum, 0);
        mma_sync(sum, left, right, sum);
        const float one = sum.x[3];",
    );
}

#[test(slow)]
fn cooperative_groups_and_cub() {
    is_checked(
        "cooperative_groups.h",
        "const auto tile = cooperative_groups::tiled_partition<8>(cooperative_groups::this_thread_block());
        tile.sync();
        const int one = tile.shfl(tile.thread_rank(), 1);",
    );
    is_checked(
        "cub/block/block_scan.cuh",
        "using Scan = cub::BlockScan<int, WIDE, cub::BLOCK_SCAN_RAKING, HIGH>;
        __shared__ typename Scan::TempStorage storage;
        int before, all;
        Scan(storage).ExclusiveSum(1, before, all);
        const int one = all - 31 + before - (threadIdx.y * WIDE + threadIdx.x);",
    );
}

#[test]
fn asynchronous_copies_inline_ptx_and_fences() {
    is_checked(
        "cuda_pipeline.h",
        "__shared__ T copies[HIGH][WIDE];
        T* copy = &copies[threadIdx.y][threadIdx.x];
        __pipeline_memcpy_async(copy, a.weights, sizeof(T));
        __pipeline_commit();
        __pipeline_wait_prior(0);
        __threadfence();
        int one;
        asm(\"popc.b32 %0, %1;\" : \"=r\"(one) : \"r\"(int(*copy == *a.weights)));",
    );
}

#[test]
fn a_conversion_saturates_as_on_a_card() {
    with_new_h("a.new_h[at] = (int)(3e10f + float(o)) == 2147483647 ? tanh(cell) * o : 0;").passes(SMALL, &[]);
}

#[test]
fn an_approximate_instruction_errs_and_is_named() {
    let kernel = with_new_h("a.new_h[at] = (sizeof(T) == 4 ? __tanhf(cell) : tanh(cell)) * o;");
    kernel.is_rejected(SMALL, &["`new_h` is wrong", &format!("`tanh.approx.f32` at {}", kernel.place("__tanhf"))]);
    let wrong_anyway = with_new_h("a.new_h[at] = __tanhf(cell);").is_rejected(SMALL, &["`new_h` is wrong"]);
    assert!(!wrong_anyway.stdout.contains("approximate"), "{}", wrong_anyway.stdout);
}

#[test]
fn the_branch_that_a_gpu_gets_is_the_one_that_is_checked() {
    let kernel = with_new_h(&format!("\n#ifdef LLTM_EMULATOR\n{NEW_H}\n#else\na.new_h[at] = tanh(cell);\n#endif\n"));
    kernel.is_rejected(SMALL, &["`new_h` is wrong"]);
}

#[test(slow)]
fn what_the_emulator_lacks_is_named_and_nothing_runs_in_its_place() {
    let lacking = "if (a.state > 0) a.new_h[at] = tex1Dfetch<float>(cudaTextureObject_t(a.bias), 0);";
    let kernel = with_new_h(lacking);
    let phrases = ["the emulator lacks the instruction `tex.1d", &kernel.place(lacking)];
    expect(&mut kernel.command(&format!("check --emulate {SMALL}")), 2, &phrases);

    // The first starter has its own copy of the contract, which also tests the macro.
    for (file, new_h) in [(PER_ELEMENT, NEW_H), (super::STARTER, super::wrong::NEW_H)] {
        let branches = format!("\n#ifdef LLTM_EMULATOR\n{new_h}\n#else\n{}\n#endif\n", lacking.replace("[at]", "[0]"));
        let kernel = Kernel::edited(file, &[(new_h, &branches)]);
        let found = expect(&mut kernel.command(&format!("check --emulate {SMALL}")), 2, &phrases[..1]);
        assert!(!found.stdout.contains(".cu: Ok"), "{}", found.stdout);
    }
}

#[test(slow)]
fn the_cards_own_branch_and_limits_apply() {
    let kernel = with_new_h(&format!("\n#if __CUDA_ARCH__ >= 800\n{NEW_H}\n#endif\n"));
    kernel.passes(&format!("{SMALL} --arch sm_86"), &[]);
    kernel.replays(&kernel.is_rejected(&format!("{SMALL} --arch sm_75"), &["never written"]), &["never written"]);

    let large = "__shared__ volatile T large[20000]; large[column + WIDE * threadIdx.y] = o;";
    expect(&mut with_new_h(large).command("check --emulate"), 2, &["too much static shared memory"]);
}

#[test(slow)]
fn products_in_tf32_pass_only_when_they_are_allowed() {
    let product = "fma(joined(a, row, k), __ldg(a.weights + unit * depth + k), gate[g])";
    let cut = "template <typename T> __device__ T cut(T x) { return __uint_as_float(__float_as_uint(x) & MASK); }\n";
    let with_mask = |mask: &str| {
        let definition = cut.replace("MASK", mask) + "__device__ int own_column";
        let rounded = "fma(cut(joined(a, row, k)), cut(__ldg(a.weights + unit * depth + k)), gate[g])";
        Kernel::edited(PER_ELEMENT, &[("__device__ int own_column", &definition), (product, rounded)])
    };
    let tf32 = with_mask("0xffffe000");
    tf32.is_rejected("-b 4", &["is wrong"]);
    tf32.passes("--tf32", &[]);
    with_mask("0xfffe0000").is_rejected("-b 4 --tf32", &["is wrong"]);
}
