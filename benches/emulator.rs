//! The virtual GPU's speed: warp instructions a second in the built-in kernels, and seconds for whole products.
//!
//!     scripts/cargo bench --bench emulator -- [--against ANOTHER_LLTM_BENCH]

use std::{
    path::{Path, PathBuf},
    process::Command,
    time::{Duration, Instant},
};

use clap::Parser;
use lltm::unstable::{
    cell::{
        Cell, Dtype, PerInput, Shape,
        cuda::Source,
        op::{Recipe, incoming, inputs},
    },
    check::{Passes, Rigour, Verified},
    gpu::{
        Target,
        emulator::{Observation, observe},
    },
    report::{
        statistics::median,
        table::{Style, Table},
    },
};

const SHAPES: [Shape; 3] = [Shape::new(16, 32, 128), Shape::new(7, 131, 127), Shape::new(64, 64, 256)];
const BUDGET: Duration = Duration::from_secs(3);
const PROGRAM: &str = env!("CARGO_BIN_EXE_lltm-bench");
const ROUNDS: usize = 5;

#[derive(Parser)]
struct Args {
    /// Another build, which takes turns with this one on the products.
    #[arg(long)]
    against: Option<PathBuf>,
    /// Cargo passes it.
    #[arg(long, hide = true)]
    bench: bool,
}

/// Of one forward and one backward.
fn instructions_per_second(cell: &Cell, verified: &Verified) -> lltm::Result<f64> {
    let direct = cell.direct(None).expect("it has kernels");
    let case = verified.case();
    let inputs = inputs(&case.inputs);
    let incoming = incoming(&case.incoming);
    let began = Instant::now();
    let run = || direct.backward(inputs, &direct.forward(inputs, true)?, incoming, PerInput::all(true));
    let (gradients, findings) = observe(Observation::default(), run)?;
    gradients.map(|_| findings.instructions as f64 / began.elapsed().as_secs_f64())
}

fn built_in_kernels() -> lltm::Result<Table> {
    tch::set_num_threads(1);
    let settings = "FORWARD_PLAN=fused,BACKWARD_PLAN=fused".parse()?;
    let cell = |checked| Cell::cuda(Target::emulator(checked), &Source::built_in(), &settings);
    let cells = [cell(false)?, cell(true)?];
    let mut table = Table::new(["shape", "dtype", "unchecked, millions a second", "checked"]);
    for (shape, dtype) in SHAPES.into_iter().flat_map(|shape| [(shape, Dtype::F32), (shape, Dtype::F64)]) {
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(42, Passes::Both)?;
        let verified = [Verified::new(&cells[0], &trial)?, Verified::new(&cells[1], &trial)?];
        let began = Instant::now();
        let mut rates = [Vec::new(), Vec::new()];
        while began.elapsed() < BUDGET {
            for ((cell, verified), rates) in cells.iter().zip(&verified).zip(&mut rates) {
                rates.push(instructions_per_second(cell, verified)?);
            }
        }
        let medians = rates.map(|rates| format!("{:.0}", median(&rates) / 1e6));
        table.row([shape.to_string(), dtype.to_string()].into_iter().chain(medians));
    }
    Ok(table)
}

fn emulate(program: &Path, folder: &Path, arguments: &[&str]) -> String {
    let output = Command::new(program).current_dir(folder).arg("emulate").args(arguments).output().expect("it starts");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).into()
}

fn products(against: Option<PathBuf>) -> Table {
    let folder = tempfile::tempdir().expect("a temporary folder");
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/emulator.cu");
    emulate(PROGRAM.as_ref(), folder.path(), &["--", "nvcc", "-O2", "-arch=sm_90", source, "-o", "product"]);
    let mut table = Table::new(["512³ product", "seconds", "the other build's", "ratio"]);
    for (name, arguments) in [
        ("tiled, checked", &["--", "./product", "tiled"][..]),
        ("tiled, profiled", &["--profile=counts.json", "--", "./product", "tiled"]),
        ("tensor cores, checked", &["--", "./product", "tensor-cores"]),
    ] {
        let seconds = |program: &Path| {
            let printed = emulate(program, folder.path(), arguments);
            printed.lines().next().and_then(|line| line.parse::<f64>().ok()).expect("it prints its time first")
        };
        let rounds = (0..ROUNDS).map(|_| (seconds(PROGRAM.as_ref()), against.as_deref().map(seconds)));
        let (ours, theirs): (Vec<_>, Vec<_>) = rounds.unzip();
        let theirs: Vec<f64> = theirs.into_iter().flatten().collect();
        let ratios = theirs.iter().zip(&ours).map(|(theirs, ours)| theirs / ours).collect();
        let shown =
            |values: Vec<f64>| if values.is_empty() { String::new() } else { format!("{:.2}", median(&values)) };
        table.row([name.into(), shown(ours), shown(theirs), shown(ratios)]);
    }
    table
}

fn main() -> lltm::Result<()> {
    let against = Args::parse().against.map(|path| std::path::absolute(path).expect("a path"));
    println!("{}\n", built_in_kernels()?.render(Style::Markdown));
    println!("{}", products(against).render(Style::Markdown));
    Ok(())
}
