//! Times the kernels alone, with no autograd: every plan, and on the CPU every instruction set.
//!
//!     scripts/cargo bench --bench kernels -- [-c] [-d] [--threads N]

mod shapes;

use clap::Parser;
use lltm::unstable::{
    bench,
    cell::{Cell, cpu, cuda, op::Recipe},
    check::{Passes, Rigour, Verified},
    gpu,
    op::Mode,
    report::{Results, summary, table::Style},
    timing::{Runs, Sampling, WallClock},
};
use tch::Device;

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    common: shapes::Args,
    /// Settings to time beside the defaults, in place of the usual ones. It may be repeated
    #[arg(long, value_name = "NAME=VALUE,...")]
    config: Vec<String>,
}

fn main() -> shapes::Outcome<()> {
    let Args { common, config: mut variants } = Args::parse();
    let (device, dtype) = common.apply()?;
    if variants.is_empty() {
        variants.extend(["fused", "library"].map(|plan| format!("FORWARD_PLAN={plan},BACKWARD_PLAN={plan}")));
        let narrower_sets = cpu::instruction_sets().into_iter().skip(1).filter(|_| device == Device::Cpu);
        variants.extend(narrower_sets.map(|set| format!("ISA={set}")));
    }
    variants.insert(0, String::new());
    let cell = |settings: &String| match device {
        Device::Cuda(index) => Cell::cuda(gpu::Target::Gpu(index), &cuda::Source::built_in(), &settings.parse()?),
        _ => Cell::fused(device, &settings.parse()?),
    };
    let cells =
        [Ok(Cell::naive(device))].into_iter().chain(variants.iter().map(cell)).collect::<Result<Vec<_>, _>>()?;
    let sampling = Sampling::new(Runs::Budget { seconds: 2.0, least: 3, most: 5_000 });
    for shape in common.shapes() {
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(42, Passes::Both)?;
        let verified = cells.iter().map(|cell| Verified::new(cell, &trial)).collect::<Result<Vec<_>, _>>()?;
        let records = bench::time(
            &verified,
            Mode::Direct,
            bench::Beside::Control,
            &mut WallClock::new(device),
            &sampling,
            &mut drop,
        )?;
        println!("{}\n", summary::table(&Results { records, ..Results::default() }).render(Style::Markdown));
    }
    Ok(())
}
