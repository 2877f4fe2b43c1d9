//! The peak memory that forward and backward add, for `py` and `cpp`, each in a process of its own.
//!
//!     scripts/cargo bench --bench memory -- [-d] [--shapes 16x32x128x128,16x32x128x1280]

mod shapes;

use std::{env, fs, process::Command};

use clap::Parser;
use lltm::unstable::{
    cell::{
        Cell, Dtype, Settings, Shape,
        op::{INPUT_NAMES, Values, generate},
    },
    memory::peak_resident,
    op::{Call, Case, Implementation},
};
use shapes::Outcome;
use tch::Device;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    common: shapes::Args,
    /// Measure this implementation, in this process
    #[arg(long, hide = true, requires = "index")]
    only: Option<String>,
    #[arg(long, hide = true)]
    index: Option<usize>,
}

fn main() -> Outcome<()> {
    let Args { common, only, index } = Args::parse();
    let (Device::Cpu, dtype) = common.apply()? else { return Err("this measures the CPU's memory only".into()) };
    if let Some((name, index)) = only.zip(index) {
        let cell =
            if name == "py" { Cell::naive(Device::Cpu) } else { Cell::fused(Device::Cpu, &Settings::default())? };
        print!("{:.1}", added_bytes(&cell, common.shapes()[index], dtype)? / f64::from(1 << 20));
        return Ok(());
    }
    println!("| shape | py, MiB | cpp, MiB |\n|---|--:|--:|");
    for (index, shape) in common.shapes().iter().enumerate() {
        let child = |name| -> Outcome<String> {
            let mut command = Command::new(env::current_exe()?);
            command.args(env::args().skip(1)).args(["--only", name, "--index", &index.to_string()]);
            // Freed blocks go back at once, or those of the set-up would hide what the run needs.
            let output = command.env("MALLOC_MMAP_THRESHOLD_", "65536").output()?;
            Ok(String::from_utf8(if output.status.success() { output.stdout } else { output.stderr })?)
        };
        println!("| {shape} | {} | {} |", child("py")?, child("cpp")?);
    }
    Ok(())
}

fn added_bytes(cell: &Cell, shape: Shape, dtype: Dtype) -> Outcome<f64> {
    let prepare = |shape| generate(shape, dtype, Values::Normal, 42);
    let run = |case: &Case| cell.call(&Call::through_autograd(case, &INPUT_NAMES)).map(drop).map_err(lltm::Error::from);
    // A tiny run first, so that loading libtorch's code is not counted.
    run(&prepare(Shape::new(2, 2, 2).over(shape.steps.map(|_| 2)))?)?;
    let prepared = prepare(shape)?;
    // This resets the peak to what is resident now.
    fs::write("/proc/self/clear_refs", "5")?;
    let before = peak_resident().ok_or("no VmHWM in /proc/self/status")?;
    (0..3).try_for_each(|_| run(&prepared))?;
    Ok(peak_resident().unwrap_or(f64::NAN) - before)
}
