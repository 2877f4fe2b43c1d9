//! Times lltm-bench beside PyTorch eager, TorchScript, `torch.compile` and JAX, in turns.
//!
//!     scripts/cargo bench --bench peers -- [-c] [--dtype bf16] [--threads N] [--random 30]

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
    check::{Audited, Passes, Rigour, Trial, Verified},
    gpu,
    op::{Implementation, Mode, Op},
    report::{
        Phase,
        statistics::{Design, Estimate, median},
        table::{Style, Table},
        text::duration,
    },
    timing::{EmptyLaunch, Runs, Sampling, WallClock, Workload, measure},
    worker::python::{Entry, IdleWorker, Module, Setup},
};
use shapes::Outcome;
use tch::Device;

struct Contender {
    name: &'static str,
    file: &'static str,
    function: &'static str,
    standing: Standing,
}

#[derive(Clone, Copy, PartialEq)]
enum Standing {
    Peer,
    /// Our own op, called from Python.
    Ours,
    /// Another computation of the same size. It is not checked or ranked.
    Yardstick,
}

const TORCH: &str = "benches/peers.py";
const CONTENDERS: [Contender; 4] = [
    Contender { name: "eager", file: TORCH, function: "eager", standing: Standing::Peer },
    Contender { name: "TorchScript", file: TORCH, function: "scripted", standing: Standing::Peer },
    Contender { name: "torch.compile", file: TORCH, function: "compiled", standing: Standing::Peer },
    Contender { name: "op", file: TORCH, function: "op", standing: Standing::Ours },
];
const ON_CPU: [Contender; 1] =
    [Contender { name: "JAX", file: "benches/peers_jax.py", function: "Cell", standing: Standing::Peer }];
const ON_GPU: [Contender; 2] = [
    Contender { name: "CUDA graphs", file: TORCH, function: "graphed", standing: Standing::Peer },
    Contender { name: "cuDNN's LSTM (a yardstick)", file: TORCH, function: "lstm", standing: Standing::Yardstick },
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
    /// Start only these of the other processes, by the start of their names, such as JAX,eager,cuDNN
    #[arg(long, value_delimiter = ',')]
    only: Vec<String>,
}

/// Median seconds in one turn.
struct Turn {
    /// Forward and backward, unless they are one program.
    apart: Option<[f64; 2]>,
    both: f64,
}

fn summarise(phases: &[Phase]) -> Turn {
    let runs = phases[0].samples.len();
    let both: Vec<f64> = (0..runs).map(|run| phases.iter().map(|phase| phase.samples[run]).sum()).collect();
    let apart = phases.get(1).map(|backward| [median(&phases[0].samples), median(&backward.samples)]);
    Turn { apart, both: median(&both) }
}

fn main() -> Outcome<()> {
    let Args { common, rounds, only } = Args::parse();
    let (device, dtype) = common.apply()?;
    let cell = match device {
        Device::Cuda(index) => Cell::cuda(gpu::Target::Gpu(index), &cuda::Source::built_in(), &Settings::default())?,
        _ => Cell::fused(device, &Settings::default())?,
    };
    let mut peak = (device == Device::Cpu).then(|| arithmetic_peak(dtype));
    let place = describe_device(device);
    println!("{}, {dtype}, {} threads, wall clock{}\n", place.device, place.threads, place.caveat());

    let all = CONTENDERS.iter().chain(if device.is_cuda() { &ON_GPU[..] } else { &ON_CPU });
    if !only.iter().all(|start| all.clone().any(|one| one.name.starts_with(start))) {
        return Err("--only takes names from the table's first column".into());
    }
    let is_chosen = |one: &&Contender| only.is_empty() || only.iter().any(|start| one.name.starts_with(start));
    let contenders: Vec<_> = all.filter(is_chosen).collect();
    let mut is_complete = true;
    for shape in common.shapes() {
        let trial = Recipe::new(shape, dtype, Rigour::Timing).trial(42, Passes::Both)?;
        let results = contest(&cell, &contenders, shape, &trial, rounds)?;
        is_complete &= contenders.iter().all(|one| results.iter().any(|(name, _)| name == one.name));
        let operations =
            LltmOp.costs(&trial.first.case).map_or(0.0, |costs| costs.forward.flops + costs.backward.flops);
        // On a shared machine, one reading can be half of the truth.
        peak = peak.map(|so_far| so_far.max(arithmetic_peak(dtype)));
        let peak_text = peak.map(|peak| format!(", FMA peak {:.0} GFLOP/s", peak / 1e9)).unwrap_or_default();
        println!("{shape}{peak_text}{}\n\n{}\n", place.caveat(), table(&results, peak, operations, !place.emulated));
    }
    if is_complete { Ok(()) } else { Err("a contender was skipped, so a table is incomplete".into()) }
}

fn arithmetic_peak(dtype: Dtype) -> f64 {
    let rate = |_| {
        let started = Instant::now();
        cpu::saturate_arithmetic(dtype) / started.elapsed().as_secs_f64()
    };
    (0..200).map(rate).fold(0.0, f64::max)
}

/// A contender that is running, and the trial that it has passed.
struct Started<'a> {
    name: &'static str,
    module: Module,
    trial: Option<&'a Trial>,
}

/// Those that start and are right. The rest are reported.
fn start_contenders<'a>(
    cell: &Cell,
    contenders: &[&Contender],
    shape: Shape,
    trial: &'a Trial,
    for_peers: &'a Trial,
) -> Outcome<Vec<Started<'a>>> {
    let beside_this = || std::env::current_exe().map(|program| program.with_file_name("liblltm.so"));
    let library = std::env::var_os("LLTM_LIBRARY").map(PathBuf::from).map_or_else(beside_this, Ok)?;
    let values = vec![
        ("library".into(), serde_json::to_string(&library)?),
        ("is_sequence".into(), if shape.steps.is_some() { "True" } else { "False" }.into()),
    ];
    let setup = Setup { target: cell.target(), is_peer: true, time_limit: TIME_LIMIT, ..Setup::default() };
    let mut started = Vec::new();
    // They import PyTorch at the same time.
    let workers = contenders.iter().map(|_| IdleWorker::importing(&setup)).collect::<Result<Vec<_>, _>>()?;
    for (&&Contender { name, file, function, standing }, worker) in contenders.iter().zip(workers) {
        let setup = Setup { values: if file == TORCH { values.clone() } else { Vec::new() }, ..setup.clone() };
        let entry = Entry { path: file.into(), name: Some(function.into()) };
        let module = Module::start_in(Some(worker), &setup, &entry, &LltmOp)?;
        let own = match standing {
            Standing::Peer => Some(for_peers),
            Standing::Ours => Some(trial),
            Standing::Yardstick => None,
        };
        let checked = own.map(|own| Verified::new(&module, own).map(drop)).transpose();
        match checked.and_then(|_| unjudged(&module, trial).map(drop)) {
            Ok(()) => started.push(Started { name, module, trial: own }),
            Err(cause) => {
                println!("skipped {name} at {shape}: {}", cause.to_string().lines().next().unwrap_or_default())
            }
        }
    }
    Ok(started)
}

/// A peer may have been checked in another dtype, or be no LLTM, so its timed runs have no true answers.
fn unjudged<'a>(module: &'a Module, trial: &'a Trial) -> lltm::Result<Audited<'a>> {
    Audited::never(module, trial.op.signature(), &trial.first.case, Mode::Autograd)
}

fn contest(
    cell: &Cell,
    contenders: &[&Contender],
    shape: Shape,
    trial: &Trial,
    rounds: usize,
) -> Outcome<Vec<(String, Vec<Turn>)>> {
    // Over a 16-bit sequence, plain PyTorch rounds the cell state and the sum of the steps' gradients, which our
    // tolerance does not allow. That is how people run it, and it is faster, so its code is checked in f32.
    let dtype = Dtype::of(trial.first.case.kind()).filter(|dtype| dtype.is_16_bit() && shape.steps.is_some());
    let in_f32 = dtype.map(|_| Recipe::new(shape, Dtype::F32, Rigour::Timing).trial(42, Passes::Both)).transpose()?;
    let contenders = start_contenders(cell, contenders, shape, trial, in_f32.as_ref().unwrap_or(trial))?;
    let ours = Verified::new(cell, trial)?;
    let name = &cell.identity().name;
    let naive = Cell::naive(cell.device());
    let py = Verified::new(&naive, trial)?;
    let mut workloads = vec![
        (name.clone(), ours.workload(Mode::Autograd)?),
        (format!("{name} --direct"), ours.workload(Mode::Direct)?),
        ("py".into(), py.workload(Mode::Autograd)?),
    ];
    for Started { name, module, .. } in &contenders {
        workloads.push(((*name).into(), Box::new(unjudged(module, trial)?)));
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
    for Started { module, trial, .. } in &contenders {
        trial.map(|trial| trial.run(module)).transpose()?;
    }
    ours.check_again()?;
    Ok(results)
}

fn table(results: &[(String, Vec<Turn>)], peak: Option<f64>, operations: f64, is_ranked: bool) -> String {
    let times = |turns: &[Turn]| turns.iter().map(|turn| turn.both).collect::<Vec<_>>();
    let typical = |turns: &[Turn]| median(&times(turns));
    let all = || CONTENDERS.iter().chain(&ON_CPU).chain(&ON_GPU);
    let peers = results
        .iter()
        .filter(|(name, _)| is_ranked && all().any(|one| one.standing == Standing::Peer && one.name == name));
    let fastest = peers.min_by(|a, b| typical(&a.1).total_cmp(&typical(&b.1)));
    let against = format!("against {}", fastest.map_or("no peer", |peer| &peer.0));
    let mut table = Table::new(["", "forward", "backward", "both", &against, "of FMA peak"]);
    for (name, turns) in results {
        let ratio = fastest.map(|(_, peer)| Estimate::of_ratio(&times(peer), &times(turns), Design::InTurns));
        let ratio = ratio.map(|ratio| format!("{:.2}x", ratio.value)).unwrap_or_default();
        let share = peak.map(|peak| format!("{:.0}%", 100.0 * operations / typical(turns) / peak)).unwrap_or_default();
        let [forward, backward] = [0, 1].map(|pass| {
            let times: Option<Vec<f64>> = turns.iter().map(|turn| Some(turn.apart?[pass])).collect();
            times.map(|times| duration(median(&times))).unwrap_or_default()
        });
        table.row([name.clone(), forward, backward, duration(typical(turns)), ratio, share]);
    }
    table.without_empty_columns().render(Style::Markdown)
}
