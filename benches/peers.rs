//! Times lltm-bench beside PyTorch eager, TorchScript and `torch.compile`, in turns.
//!
//!     scripts/cargo bench --bench peers -- [-c] [-d] [--threads N]

mod shapes;

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use clap::Parser;
use lltm::unstable::{
    bench::describe_device,
    cell::{
        Cell, Dtype, Settings, Shape, cpu, cuda,
        op::{LltmOp, Recipe},
    },
    check::{Passes, Rigour, Trial, Verified},
    gpu,
    op::{Implementation, Mode, Op},
    report::{
        Phase,
        statistics::median,
        table::{Style, Table},
        text::duration,
    },
    timing::{EmptyLaunch, Runs, Sampling, WallClock, Workload, measure},
    worker::python::{Entry, Module, Setup},
};
use shapes::Outcome;
use tch::Device;

/// A function of `benches/peers.py`.
struct Contender {
    name: &'static str,
    function: &'static str,
    /// Or else it is our own op, called from Python.
    is_peer: bool,
    needs_gpu: bool,
}

const CONTENDERS: [Contender; 5] = [
    Contender { name: "eager", function: "eager", is_peer: true, needs_gpu: false },
    Contender { name: "TorchScript", function: "scripted", is_peer: true, needs_gpu: false },
    Contender { name: "torch.compile", function: "compiled", is_peer: true, needs_gpu: false },
    Contender { name: "op", function: "op", is_peer: false, needs_gpu: false },
    Contender { name: "CUDA graphs", function: "graphed", is_peer: true, needs_gpu: true },
];
const TURN_SECONDS: f64 = 0.04;
/// OpenMP workers spin after their work, and would take the cores from the other process.
const SETTLE: Duration = Duration::from_millis(25);
const TIME_LIMIT: f64 = 120.0;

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

fn summarise(phases: &[Phase]) -> Turn {
    let runs = phases[0].samples.len();
    let both: Vec<f64> = (0..runs).map(|run| phases.iter().map(|phase| phase.samples[run]).sum()).collect();
    [median(&phases[0].samples), phases.get(1).map_or(0.0, |backward| median(&backward.samples)), median(&both)]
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

    for shape in common.shapes() {
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(42, Passes::Both)?;
        let results = contest(&cell, shape, &trial, rounds)?;
        let operations =
            LltmOp.costs(&trial.first.case).map_or(0.0, |costs| costs.forward.flops + costs.backward.flops);
        println!("{shape}{}\n\n{}\n", place.caveat(), table(&results, peak, operations, !place.emulated));
    }
    Ok(())
}

fn arithmetic_peak(dtype: Dtype) -> f64 {
    let rate = |_| {
        let started = Instant::now();
        cpu::saturate_arithmetic(dtype) / started.elapsed().as_secs_f64()
    };
    (0..200).map(rate).fold(0.0, f64::max)
}

/// Those that start and are right. The rest are reported.
fn start_contenders(cell: &Cell, shape: Shape, trial: &Trial) -> Outcome<Vec<(&'static str, Module)>> {
    let beside_this = || std::env::current_exe().map(|program| program.with_file_name("liblltm.so"));
    let library = std::env::var_os("LLTM_LIBRARY").map(PathBuf::from).map_or_else(beside_this, Ok)?;
    let values = vec![
        ("library".into(), serde_json::to_string(&library)?),
        ("is_sequence".into(), if shape.steps.is_some() { "True" } else { "False" }.into()),
    ];
    let setup =
        Setup { values, target: cell.target(), takes_sequences: true, time_limit: TIME_LIMIT, ..Setup::default() };
    let mut started = Vec::new();
    for Contender { name, function, .. } in CONTENDERS.iter().filter(|one| !one.needs_gpu || cell.device().is_cuda()) {
        let module =
            Module::start(&setup, &Entry { path: "benches/peers.py".into(), name: Some((*function).into()) }, &LltmOp)?;
        match trial.run(&module) {
            Ok(_) => started.push((*name, module)),
            Err(cause) => {
                println!("skipped {name} at {shape}: {}", cause.to_string().lines().next().unwrap_or_default())
            }
        }
    }
    Ok(started)
}

fn contest(cell: &Cell, shape: Shape, trial: &Trial, rounds: usize) -> Outcome<Vec<(String, Vec<Turn>)>> {
    let (contenders, ours, name) =
        (start_contenders(cell, shape, trial)?, Verified::new(cell, trial)?, &cell.identity().name);
    let theirs = contenders.iter().map(|(_, module)| Verified::new(module, trial)).collect::<Result<Vec<_>, _>>()?;
    let mut workloads = vec![
        (name.clone(), ours.workload(Mode::Autograd)?),
        (format!("{name} --direct"), ours.workload(Mode::Direct)?),
    ];
    for ((name, _), verified) in contenders.iter().zip(&theirs) {
        workloads.push(((*name).into(), verified.workload(Mode::Autograd)?));
    }
    if let Some(target) = cell.target() {
        workloads.push(("empty launch".into(), Box::new(EmptyLaunch::new(target)?)));
    }
    let mut results: Vec<(String, Vec<Turn>)> = workloads.iter().map(|(name, _)| (name.clone(), Vec::new())).collect();
    let mut order: Vec<usize> = (0..results.len()).collect();
    // Round 0 is not kept. TorchScript optimises after its first few runs, which the two passes through it allow.
    for round in [0, 0].into_iter().chain(1..=rounds) {
        let warm_up_seconds = if round == 0 { 0.15 } else { TURN_SECONDS / 4.0 };
        let sampling =
            Sampling { warm_up_seconds, runs: Runs::Budget { seconds: TURN_SECONDS, least: 1, most: 10_000 } };
        for &index in &order {
            std::thread::sleep(SETTLE);
            let workload: &mut dyn Workload = &mut *workloads[index].1;
            let phases = measure(&mut [workload], &mut WallClock::new(cell.device()), &sampling, &mut drop)?.remove(0);
            results[index].1.extend((round > 0).then(|| summarise(&phases)));
        }
        order.reverse();
    }
    theirs.iter().chain([&ours]).try_for_each(Verified::check_again)?;
    Ok(results)
}

fn table(results: &[(String, Vec<Turn>)], peak: Option<f64>, operations: f64, is_ranked: bool) -> String {
    let typical = |turns: &[Turn], phase: usize| median(&turns.iter().map(|turn| turn[phase]).collect::<Vec<_>>());
    let peers =
        results.iter().filter(|result| is_ranked && CONTENDERS.iter().any(|one| one.is_peer && one.name == result.0));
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
