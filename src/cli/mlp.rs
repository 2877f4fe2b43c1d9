//! `lltm-bench mlp`.

use clap::ArgAction;
use tch::Device;

use super::{
    options::{MachineArgs, whole},
    output::{self, TableArgs, Terminal},
    timed::{ProcessArgs, SaveArgs},
};
use crate::{
    Result, gpu, memory,
    models::{BACKWARD, FORWARD, MlpWorkload, timed::time_mlp},
    report::{Record, statistics, table::Table},
    run::Machine,
    runner::{Saver, processes},
};

/// Two samples, in memory and as JSON.
const BYTES_PER_RUN: f64 = 64.0;

#[derive(clap::Args)]
pub struct Args {
    /// Widths of the input and of the first two layers
    #[arg(short = 'n', long, value_name = "N,...", default_value = "256,2048", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = ArgAction::Set, allow_negative_numbers = true)]
    width: Vec<usize>,
    /// Batch sizes
    #[arg(short, long, value_name = "N,...", default_value = "32,128,256", value_parser = whole::<1>)]
    #[arg(value_delimiter = ',', action = ArgAction::Set, allow_negative_numbers = true)]
    batch_size: Vec<usize>,
    /// Timed runs of each shape
    #[arg(short, long, value_name = "N", default_value_t = 100, value_parser = whole::<1>)]
    #[arg(allow_negative_numbers = true)]
    runs: usize,
    #[command(flatten)]
    machine: MachineArgs,
    #[command(flatten)]
    processes: ProcessArgs,
    #[command(flatten)]
    save: SaveArgs,
}

#[derive(Clone, Copy, PartialEq)]
struct Shape {
    width: usize,
    batch: usize,
}

pub fn run(args: Args) -> Result<()> {
    let shapes = args.shapes()?;
    // A GPU is used if there is one; --cuda makes its absence an error.
    let gpu =
        Some(Machine::from(&args.machine).apply()?).filter(|device| device.is_cuda()).or_else(|| gpu::device(0).ok());
    let devices: Vec<Device> = [Device::Cpu].into_iter().chain(gpu).collect();
    let measure = |saver: &mut Saver| {
        let mut grid = devices.iter().flat_map(|&device| shapes.iter().map(move |&shape| (shape, device)));
        grid.try_for_each(|(Shape { width, batch }, device)| {
            saver.add([time_mlp(width, batch, device, args.runs, args.machine.seed, &Terminal)?])
        })
    };
    if args.processes.worker {
        return processes::serve(&Terminal, measure);
    }
    let mut saver = args.save.saver(args.machine.seed);
    let records = devices.len() * shapes.len();
    saver.require_room(records, 2.0 * records as f64 * args.runs as f64 * args.processes.processes as f64)?;
    processes::gather(args.processes.processes, &mut saver, &Terminal, measure)?;

    let (on_cpu, on_gpu) = saver.records().split_at(shapes.len());
    for phase in [FORWARD, BACKWARD] {
        let title = phase.to_uppercase();
        let total = |records: &[Record]| {
            let seconds: f64 = records.iter().flat_map(|record| record.samples(phase)).sum();
            format!("{seconds:.4} s.{}", records.first().map(Record::caveat).unwrap_or_default())
        };
        let gpu_total = if gpu.is_some() { total(on_gpu) } else { "skipped (no GPU)".into() };
        output::line(format!("---------- {title} ----------"))?;
        output::line(format!("{title} @ CPU ===> {}", total(on_cpu)))?;
        output::line(format!("{title} @ GPU ===> {gpu_total}"))?;
    }
    output::line("")?;
    TableArgs::default().print(&table(&shapes, saver.records()))
}

impl Args {
    /// The grid without repeats, once it is known to fit in memory.
    fn shapes(&self) -> Result<Vec<Shape>> {
        let mut shapes = Vec::new();
        let limit = memory::available();
        for &width in &self.width {
            for &batch in &self.batch_size {
                let bytes = MlpWorkload::bytes_needed(width as f64, batch as f64);
                memory::require(&format!("width {width} at batch size {batch}"), bytes, limit)?;
                if !shapes.contains(&Shape { width, batch }) {
                    shapes.push(Shape { width, batch });
                }
            }
        }
        let samples = self.runs as f64 * shapes.len() as f64 * BYTES_PER_RUN;
        memory::require(&format!("--runs {}", self.runs), samples, limit)?;
        Ok(shapes)
    }
}

/// `records` holds every shape for one device, then every shape for the next.
fn table(shapes: &[Shape], records: &[Record]) -> Table {
    let mut table = Table::new(["device", "width", "batch", "forward mean (ms)", "backward mean (ms)"]).keyed_by(3);
    for (shape, record) in shapes.iter().cycle().zip(records) {
        let mean = |phase| format!("{:.4}", 1e3 * statistics::mean(record.samples(phase)));
        let width = shape.width.to_string();
        let batch = shape.batch.to_string();
        table.row([record.device.clone(), width, batch, mean(FORWARD), mean(BACKWARD)]);
    }
    table
}
