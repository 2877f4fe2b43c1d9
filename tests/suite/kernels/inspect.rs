//! `inspect`, and what it must find in the built-in kernels.

use std::{fmt::Write, fs, path::PathBuf, process::Command};

use lltm::unstable::cell::{
    Dtype, Shape,
    cuda::{Multiprocessor, Rung, Source, resources},
};

use super::{Kernel, nvcc};
use crate::support::{bench, expect, skip, succeed};

/// A file of the toolkit, from the folder that holds nvcc.
fn beside_nvcc(name: &str) -> Option<PathBuf> {
    let found = Some(nvcc()?.with_file_name(name)).filter(|path| path.exists());
    if found.is_none() {
        skip(&format!("needs {name} beside nvcc"));
    }
    found
}

/// The cells of an entry's row, after its name.
fn row<'a>(table: &'a str, entry: &str) -> Vec<&'a str> {
    let line = table.lines().find(|line| line.starts_with(entry)).unwrap_or_else(|| panic!("no {entry} in {table}"));
    line.split("  ").map(str::trim).filter(|cell| !cell.is_empty()).skip(1).collect()
}

#[test(slow)]
fn built_in_kernels_stay_in_registers_and_in_their_own_precision() {
    let Some(cuobjdump) = beside_nvcc("cuobjdump") else { return };
    let listing_of = |source: &Source, architecture| {
        let image = tempfile::NamedTempFile::new().unwrap();
        fs::write(&image, source.unit().machine_code(architecture).unwrap().image).unwrap();
        let folder = cuobjdump.parent().unwrap();
        succeed(Command::new(&cuobjdump).env("NVDISASM_PATH", folder).arg("-sass").arg(image.path()))
    };
    for ((rung, count), architecture) in
        Rung::BUILT_IN.into_iter().zip([4, 4, 8, 30]).flat_map(|one| [(one, 80), (one, 90)])
    {
        let source = rung.source();
        let shape = Shape::new(16, 32, 128);
        let kernels = resources(&source, architecture, shape).unwrap();
        let listing = listing_of(&source, architecture);
        assert_eq!(kernels.len(), count);
        for kernel in kernels {
            assert_eq!((kernel.spill_bytes, kernel.local_bytes), (0, 0), "sm_{architecture}: {kernel:?}");
            let code = listing.split("Function : ").find(|code| code.starts_with(&kernel.entry)).unwrap();
            let is_double = |word: &&str| {
                let mut parts = word.split('.');
                ["DADD", "DMUL", "DFMA", "DSETP"].contains(&parts.next().unwrap()) || parts.any(|part| part == "F64")
            };
            let doubles = code.split_whitespace().filter(is_double).collect::<Vec<_>>();
            let dtype = kernel.role.unwrap().dtype;
            assert_eq!(doubles.is_empty(), dtype != Dtype::F64, "{}: {doubles:?}", kernel.entry);
            let is_left_empty = architecture < 90 && kernel.entry.contains("_cluster_");
            assert_eq!(
                code.contains("HMMA"),
                dtype.is_16_bit() && !kernel.entry.contains("_gates_") && !is_left_empty,
                "{}",
                kernel.entry
            );
        }
    }
}

#[test]
fn occupancy_is_what_nvidias_calculator_gives() {
    let Some(header) = beside_nvcc("../include/cuda_occupancy.h") else { return };
    let mut questions = String::new();
    let mut ours = Vec::new();
    for known @ Multiprocessor { architecture, warps, shared_bytes: capacity, .. } in Multiprocessor::KNOWN {
        for threads in [1_u32, 32, 33, 96, 128, 160, 256, 416, 1024] {
            for registers in [8, 32, 33, 40, 64, 65, 72, 129, 168, 255] {
                for shared in [0, 1, 3073, 6272, 6273, 20_000, 49_152, 65_536, 101_377, 232_448] {
                    writeln!(questions, "{architecture} {warps} {capacity} {threads} {registers} {shared}").unwrap();
                    let resident = known.occupancy(threads, registers, shared).0 * f64::from(warps);
                    ours.push((resident.round() as u32 / threads.div_ceil(32)).to_string());
                }
            }
        }
    }
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join("occupancy");
    let input = folder.path().join("questions");
    let mut build = Command::new("g++");
    succeed(
        build
            .args(["tests/fixtures/kernels/occupancy.cpp", "-I"])
            .arg(header.parent().unwrap())
            .arg("-o")
            .arg(&program),
    );
    fs::write(&input, &questions).unwrap();
    let theirs = succeed(Command::new(program).stdin(fs::File::open(input).unwrap()));
    assert_eq!(theirs.lines().count(), ours.len());
    for ((question, theirs), ours) in questions.lines().zip(theirs.lines()).zip(ours) {
        assert_eq!(ours, theirs, "{question}");
    }
}

#[test]
fn each_limiter_is_named() {
    let hopper = Multiprocessor::of(90).unwrap();
    assert_eq!(hopper.occupancy(256, 32, 0), (1.0, "warps"));
    assert_eq!(hopper.occupancy(32, 32, 0), (0.5, "blocks"));
    assert_eq!(hopper.occupancy(256, 128, 0), (0.25, "registers"));
    assert_eq!(hopper.occupancy(256, 32, 200_000), (0.125, "shared memory"));
}

#[test(slow)]
fn the_table_follows_the_settings() {
    let Some(_) = nvcc() else { return };
    let table = expect(&mut bench("inspect --config BACKWARD_ROWS=4,FORWARD_GATE_THREADS=96"), 0, &[]).stdout;
    assert_eq!(table.lines().count(), 39, "{table}");
    assert_eq!(row(&table, "backward_fused_f32")[3], "8448");
    assert_eq!(row(&table, "forward_gates_f64")[..2], ["sm_90", "96"]);
    expect(&mut bench("inspect --config BACKWARD_ROWS=4,FORWARD_GATE_THREADS=96 --markdown"), 0, &["| kernel", "|---"]);
}

#[test]
fn spills_and_dynamic_shared_memory_show() {
    let Some(nvcc) = nvcc() else { return };
    let kernel = Kernel::starter(&[
        ("ceil_div(batch, FORWARD_ROWS)));", "ceil_div(batch, FORWARD_ROWS)), shared(state * element_bytes));"),
        ("LLTM_PARAM(FORWARD_THREADS, 32,", "LLTM_PARAM(FORWARD_THREADS, 1024,"),
        ("LLTM_PARAM(FORWARD_ROWS, 4,", "LLTM_PARAM(FORWARD_ROWS, 12,"),
    ]);
    let mut command = kernel.command("inspect --arch 8.6 -s 20000");
    let table = expect(command.env("NVCC", nvcc), 0, &["forward_fused_f64 cannot launch on sm_86"]).stdout;
    let [single, double] = ["forward_fused_f32", "forward_fused_f64"].map(|entry| row(&table, entry));
    assert_eq!([single[3], single[6]], ["80000", "67%"]);
    assert_eq!([double[3], double[6], double[7]], ["160000", "0%", "shared memory"]);
    assert!(double[4] != "0" && double[5] != "0", "{table}");
}

#[test]
fn bad_requests_are_named() {
    expect(&mut bench("inspect --arch sm_61"), 2, &["sm_61", "sm_75, sm_80"]);
    expect(&mut bench("inspect --arch hopper"), 2, &["hopper", "such as sm_90"]);
    expect(&mut bench("inspect --config TILE=2"), 2, &["`TILE` cannot be set", "FORWARD_ROWS"]);
    expect(&mut bench("inspect --config FORWARD_THREADS=48"), 2, &["LLTM_REQUIRE(FORWARD_THREADS % 32 == 0"]);
}

#[test(slow)]
fn plain_kernels_are_listed_alone_or_beside_a_files_launches() {
    let plain = "template <int N> __global__ void __launch_bounds__(N) scale(float* x) { x[threadIdx.x] *= 2; }
        template __global__ void scale<64>(float*);
        __global__ void shift(float* x) { __shared__ float tile[100]; tile[threadIdx.x] = *x; __syncthreads(); *x = tile[9]; }";
    for (before, rows) in [(String::new(), 2), (fs::read_to_string(super::PER_ELEMENT).unwrap(), 10)] {
        let table = expect(&mut Kernel::named("my.cu", before + plain).command("inspect"), 0, &["or else 256"]).stdout;
        assert_eq!(
            [row(&table, "scale<64>")[1], row(&table, "shift")[1], row(&table, "shift")[3]],
            ["64", "256", "400"]
        );
        assert_eq!(table.lines().count(), 1 + rows, "{table}");
    }
    expect(&mut Kernel::named("my.cu", "int main() {}".into()).command("inspect"), 2, &["it has no kernel"]);
}
