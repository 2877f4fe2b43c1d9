//! Times each of a step's three products beside NumPy's OpenBLAS, in f32, for each instruction set of this CPU.
//!
//!     scripts/cargo bench --bench products -- [--shapes 64x256x512,200x700x900] [--threads N]
//!
//! Ours is a pass that is asked for one product. Forward's time includes the gate maths, which is fused with it.
//! Backward's is less that of a pass with no product.
#![allow(unsafe_code)]

mod shapes;

use std::{
    env,
    process::Command,
    time::{Duration, Instant},
};

use clap::Parser;
use libloading::{Library, Symbol};
use lltm::unstable::{
    cell::{
        Cell, Dtype, PerInput, Shape, cpu,
        op::{Recipe, incoming, inputs},
    },
    check::{Passes, Rigour, Verified},
    report::{
        statistics::median,
        table::{Style, Table},
    },
};
use shapes::Outcome;
use tch::{Device, Kind, Tensor};

/// Our instruction sets, and OpenBLAS's kernels for them.
const CORES: [(&str, &str); 3] = [("avx512", "SkylakeX"), ("avx2", "Haswell"), ("neon", "ARMV8")];
const FIND_OPENBLAS: &str = "import numpy, pathlib; print(*pathlib.Path(numpy.__file__).parent.parent.glob('numpy.libs/libscipy_openblas64_*'))";
const ROUNDS: usize = 9;
const TURN: Duration = Duration::from_millis(50);
/// Each side's threads spin after their work.
const SETTLE: Duration = Duration::from_millis(120);

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    common: shapes::Args,
    /// OpenBLAS chooses its kernels as it loads, so each set has a process
    #[arg(long, hide = true)]
    set: Option<String>,
}

type Size = i64;
type Sgemm =
    unsafe extern "C" fn(i32, i32, i32, Size, Size, Size, f32, *const f32, Size, *const f32, Size, f32, *mut f32, Size);

/// `target = left * right`. A factor is a dense matrix, or the transpose of one.
fn multiply(sgemm: Sgemm, target: &Tensor, left: &Tensor, right: &Tensor) {
    const ROW_MAJOR: i32 = 101;
    const AS_STORED: i32 = 111;
    const TRANSPOSED: i32 = 112;
    let [(of_a, a, lda), (of_b, b, ldb)] = [left, right].map(|factor| match factor.is_contiguous() {
        true => (AS_STORED, factor.data_ptr().cast(), factor.size()[1]),
        false => (TRANSPOSED, factor.data_ptr().cast(), factor.size()[0]),
    });
    let (m, k, n) = (left.size()[0], left.size()[1], right.size()[1]);
    // SAFETY: these are the sizes and strides of f32 tensors that outlive the call.
    unsafe { sgemm(ROW_MAJOR, of_a, of_b, m, n, k, 1.0, a, lda, b, ldb, 0.0, target.data_ptr().cast(), n) }
}

type Work<'a> = &'a dyn Fn();

fn turn(work: Work) -> f64 {
    std::thread::sleep(SETTLE);
    work();
    let (started, mut times) = (Instant::now(), Vec::new());
    while times.len() < 3 || started.elapsed() < TURN {
        let started = Instant::now();
        work();
        times.push(started.elapsed().as_secs_f64());
    }
    median(&times)
}

fn add_rows(table: &mut Table, cell: &Cell, sgemm: Sgemm, shape: Shape) -> Outcome<()> {
    let trial = Recipe::new(shape, Dtype::F32, Rigour::Timing).trial(42, Passes::Both)?;
    Verified::new(cell, &trial)?;
    let (given, incoming) = (inputs(&trial.first.case.inputs), incoming(&trial.first.case.incoming));
    let direct = cell.direct(None).ok_or("the fused cell has direct passes")?;
    let kept = direct.forward(given, true)?;
    let forward = || drop(direct.forward(given, true).expect("it ran before"));
    let backward = |wanted| drop(direct.backward(given, &kept, incoming, wanted).expect("it ran in the check"));
    let no_product = || backward(PerInput::all(false));
    let of_inputs = || backward(PerInput { input: true, old_h: true, ..PerInput::all(false) });
    let of_weights = || backward(PerInput { weights: true, ..PerInput::all(false) });

    let joined = Tensor::cat(&[given.old_h, given.input], 1).detach();
    let weights = given.weights.detach();
    let d_gates = Tensor::randn([shape.batch as i64, 3 * shape.state as i64], (Kind::Float, Device::Cpu));
    let products: [(&str, Work, Option<Work>, _, _); 3] = [
        ("gates", &forward, None, &joined, &weights.tr()),
        ("d_old_h and d_input", &of_inputs, Some(&no_product), &d_gates, &weights),
        ("d_weights", &of_weights, Some(&no_product), &d_gates.tr(), &joined),
    ];
    for (name, ours, rest, left, right) in products {
        let expected = left.mm(right);
        let target = expected.zeros_like();
        let theirs = || multiply(sgemm, &target, left, right);
        let rounds: Vec<_> = (0..ROUNDS).map(|_| (turn(ours) - rest.map_or(0.0, turn), turn(&theirs))).collect();
        if !target.allclose(&expected, 1e-3, 1e-2, false) {
            return Err(format!("OpenBLAS's {name} is wrong at {shape}").into());
        }
        let (ours, theirs): (Vec<_>, Vec<_>) = rounds.into_iter().unzip();
        let [ours, theirs] = [ours, theirs].map(|times| 2e-9 * shape.products() / 3.0 / median(&times));
        table.row([
            shape.to_string(),
            name.into(),
            format!("{ours:.0}"),
            format!("{theirs:.0}"),
            format!("{:.2}x", ours / theirs),
        ]);
    }
    Ok(())
}

fn main() -> Outcome<()> {
    let Args { common, set } = Args::parse();
    if common.apply()? != (Device::Cpu, Dtype::F32) {
        return Err("this benchmark is of f32 on the CPU".into());
    }
    let Some(set) = set else {
        for (set, core) in CORES.into_iter().filter(|(set, _)| cpu::instruction_sets().contains(set)) {
            let mut child = Command::new(env::current_exe()?);
            child.args(env::args_os().skip(1)).args(["--set", set]).env("OPENBLAS_CORETYPE", core);
            if !child.env("OPENBLAS_NUM_THREADS", tch::get_num_threads().to_string()).status()?.success() {
                return Err(format!("the run for {set} failed").into());
            }
        }
        return Ok(());
    };
    let path = String::from_utf8(Command::new("python3").args(["-c", FIND_OPENBLAS]).output()?.stdout)?;
    if path.trim().is_empty() {
        return Err("python3 has no NumPy 2 with its own OpenBLAS; scripts/cargo provides one".into());
    }
    // SAFETY: it is NumPy's OpenBLAS, whose function has this signature with 64-bit sizes.
    let library = unsafe { Library::new(path.trim()) }?;
    // SAFETY: as above.
    let sgemm: Symbol<Sgemm> = unsafe { library.get(b"scipy_cblas_sgemm64_") }?;
    let cell = Cell::fused(Device::Cpu, &format!("ISA={set}").parse()?)?;
    let mut table = Table::new([&set, "product", "ours, GFLOP/s", "OpenBLAS", "ratio"]);
    for shape in common.shapes().into_iter().filter(|shape| shape.steps.is_none()) {
        add_rows(&mut table, &cell, *sgemm, shape)?;
    }
    println!("{}\n", table.render(Style::Markdown));
    Ok(())
}
