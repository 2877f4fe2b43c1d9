//! Times lltm-bench beside PyTorch eager, TorchScript and `torch.compile`, in turns.
//!
//!     scripts/cargo bench --bench peers -- [-c] [-d] [--threads N]

mod shapes;

use std::{
    io::{BufRead, BufReader, Write},
    path::PathBuf,
    process::{Child, ChildStdout, Command, Stdio},
    time::{Duration, Instant},
};

use clap::Parser;
use lltm::unstable::{
    bench::{CellWorkload, Mode, costs, describe_device},
    cell::{Cell, Dtype, Settings, Shape, cpu, cuda},
    check::{Passes, Recipe, Rigour, Verified},
    gpu,
    report::{
        statistics::median,
        table::{Style, Table},
        text::duration,
    },
    timing::{Runs, Sampling, WallClock, measure},
};
use serde_json::json;
use shapes::Outcome;
use tch::Device;

const PEERS: [&str; 4] = ["eager", "TorchScript", "torch.compile", "CUDA graphs"];
const TURN_SECONDS: f64 = 0.04;
/// OpenMP workers spin after their work, and would take the cores from the other process.
const SETTLE: Duration = Duration::from_millis(25);

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    common: shapes::Args,
    /// Turns for each contestant
    #[arg(long, default_value_t = 15)]
    rounds: usize,
}

/// The median seconds of forward, backward and both, in one turn.
type Turn = [f64; 3];

fn summarise(samples: impl Iterator<Item = (f64, f64)>) -> Turn {
    let samples: Vec<Turn> = samples.map(|(forward, backward)| [forward, backward, forward + backward]).collect();
    [0, 1, 2].map(|phase| median(&samples.iter().map(|sample| sample[phase]).collect::<Vec<_>>()))
}

struct Python(Child, BufReader<ChildStdout>);

impl Python {
    fn start() -> Outcome<Self> {
        let mut command = Command::new(std::env::var_os("LLTM_PYTHON").unwrap_or("python3".into()));
        let mut child = command.arg("benches/peers.py").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let answers = BufReader::new(child.stdout.take().ok_or("no pipe from Python")?);
        Ok(Self(child, answers))
    }

    fn ask<T: serde::de::DeserializeOwned>(&mut self, request: serde_json::Value) -> Outcome<T> {
        writeln!(self.0.stdin.as_mut().ok_or("no pipe to Python")?, "{request}")?;
        let mut answer = String::new();
        self.1.read_line(&mut answer)?;
        Ok(serde_json::from_str(&answer).map_err(|_| "benches/peers.py stopped; its error is above")?)
    }
}

fn main() -> Outcome<()> {
    let Args { common, rounds } = Args::parse();
    let (device, dtype) = common.apply()?;
    let cell = match device {
        Device::Cuda(index) => Cell::cuda(gpu::Target::Gpu(index), &cuda::Source::built_in(), &Settings::default())?,
        _ => Cell::fused(device, &Settings::default())?,
    };
    let peak = (device == Device::Cpu).then(|| arithmetic_peak(dtype));
    let peak_text = peak.map(|peak| format!(", FMA peak {:.0} GFLOP/s", peak / 1e9)).unwrap_or_default();
    let place = describe_device(device);
    println!("{}, {dtype}, {} threads, wall clock{peak_text}{}\n", place.device, place.threads, place.caveat());

    let mut python = Python::start()?;
    for shape in common.shapes() {
        let results = contest(&mut python, &cell, shape, dtype, rounds)?;
        let operations = costs(shape, dtype).iter().map(|cost| cost.0).sum();
        println!("{shape}{}\n\n{}\n", place.caveat(), table(&results, peak, operations, !place.emulated));
    }
    python.0.wait()?;
    Ok(())
}

fn arithmetic_peak(dtype: Dtype) -> f64 {
    let rate = |_| {
        let started = Instant::now();
        cpu::saturate_arithmetic(dtype) / started.elapsed().as_secs_f64()
    };
    (0..200).map(rate).fold(0.0, f64::max)
}

fn contest(
    python: &mut Python,
    cell: &Cell,
    shape: Shape,
    dtype: Dtype,
    rounds: usize,
) -> Outcome<Vec<(String, Vec<Turn>)>> {
    let beside_this = || std::env::current_exe().map(|program| program.with_file_name("liblltm.so"));
    let library = std::env::var_os("LLTM_LIBRARY").map(PathBuf::from).map_or_else(beside_this, Ok)?;
    let (theirs, skipped): (Vec<String>, serde_json::Map<_, _>) = python.ask(json!({
        "shape": (shape.batch, shape.features, shape.state, shape.steps),
        "dtype": dtype.to_string(),
        "threads": tch::get_num_threads(),
        "gpu": cell.device().is_cuda(),
        "library": library,
    }))?;
    skipped.iter().for_each(|(name, reason)| println!("skipped {name} at {shape}: {reason}"));

    let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(42, Passes::Both)?;
    let verified = Verified::new(cell, &trial)?;
    let mut ours = [CellWorkload::new(&verified, Mode::Autograd)?, CellWorkload::new(&verified, Mode::Direct)?];
    let name = &cell.identity().name;
    let names = [name.clone(), format!("{name} --direct")].into_iter().chain(theirs);
    let mut results: Vec<(String, Vec<Turn>)> = names.map(|name| (name, Vec::new())).collect();
    let mut order: Vec<usize> = (0..results.len()).collect();
    // Round 0 is not kept. TorchScript optimises after its first few runs, which the two passes through it allow.
    for round in [0, 0].into_iter().chain(1..=rounds) {
        let warm_up_seconds = if round == 0 { 0.15 } else { TURN_SECONDS / 4.0 };
        for &index in &order {
            std::thread::sleep(SETTLE);
            let turn = if let Some(workload) = ours.get_mut(index) {
                let sampling =
                    Sampling { warm_up_seconds, runs: Runs::Budget { seconds: TURN_SECONDS, least: 1, most: 10_000 } };
                let phases =
                    measure(&mut [workload], &mut WallClock::new(cell.device()), &sampling, &mut drop)?.remove(0);
                summarise(phases[0].samples.iter().copied().zip(phases[1].samples.iter().copied()))
            } else {
                let request = json!({ "name": results[index].0, "warm_up": warm_up_seconds, "seconds": TURN_SECONDS });
                summarise(python.ask::<Vec<(f64, f64)>>(request)?.into_iter())
            };
            results[index].1.extend((round > 0).then_some(turn));
        }
        order.reverse();
    }
    verified.check_again()?;
    Ok(results)
}

fn table(results: &[(String, Vec<Turn>)], peak: Option<f64>, operations: f64, is_ranked: bool) -> String {
    let typical = |turns: &[Turn], phase: usize| median(&turns.iter().map(|turn| turn[phase]).collect::<Vec<_>>());
    let peers = results.iter().filter(|result| is_ranked && PEERS.contains(&result.0.as_str()));
    let fastest = peers.min_by(|a, b| typical(&a.1, 2).total_cmp(&typical(&b.1, 2)));
    let against = format!("against {}", fastest.map_or("no peer", |peer| &peer.0));
    let mut table = Table::new(["", "forward", "backward", "both", &against, "of FMA peak"]);
    for (name, turns) in results {
        // Ratios are taken round by round, so that the machine's drift cancels.
        let ratios = fastest.iter().flat_map(|peer| peer.1.iter().zip(turns)).map(|(peer, turn)| peer[2] / turn[2]);
        let ratio = if is_ranked { format!("{:.2}x", median(&ratios.collect::<Vec<_>>())) } else { String::new() };
        let share =
            peak.map(|peak| format!("{:.0}%", 100.0 * operations / typical(turns, 2) / peak)).unwrap_or_default();
        let times = [0, 1, 2].map(|phase| duration(typical(turns, phase)));
        table.row([name.clone()].into_iter().chain(times).chain([ratio, share]));
    }
    table.without_empty_columns().render(Style::Markdown)
}
