//! A whole launch's time from one multiprocessor's replay, and what limits it.

use std::{collections::HashMap, ops::Range};

use lltm_protocol::{Limiter, trace::Trace};

use crate::{
    Subject,
    footprint::Footprint,
    hardware::{Hardware, SCHEDULERS},
    instruction::Pipe,
    memory::Memory,
    replay::{Cost, Replay},
    stream::Stream,
    timing::Timing,
    untraced_factor,
};

/// A unit that is busy for less of the time than this is not what limits it.
const SATURATED: f64 = 0.6;

/// Assumed: the card starts one block a cycle at most.
const DISPATCH_CYCLES: f64 = 1.0;

const UNITS: [Limiter; 11] = [
    Limiter::Issue,
    Limiter::FloatPipe,
    Limiter::IntegerPipe,
    Limiter::DoublePipe,
    Limiter::HalfPipe,
    Limiter::SpecialPipe,
    Limiter::TensorPipe,
    Limiter::SharedMemory,
    Limiter::L1,
    Limiter::L2,
    Limiter::Dram,
];

pub struct LaunchTime {
    /// From the first block's start to the last one's end.
    pub running_seconds: f64,
    pub limiter: Limiter,
    /// For each machine instruction, its share of what limits the running.
    pub blame: Vec<f64>,
    pub bytes: f64,
}

/// The cycles for which an instruction kept a unit from other work.
fn busy(unit: Limiter, timing: &Timing, cost: &Cost) -> f64 {
    let of_pipe = |pipes: &[Pipe]| {
        if pipes.contains(&timing.pipe) { cost.issued * timing.interval / SCHEDULERS as f64 } else { 0.0 }
    };
    match unit {
        Limiter::Issue => cost.issued / SCHEDULERS as f64,
        Limiter::FloatPipe => of_pipe(&[Pipe::Float]) + of_pipe(&[Pipe::Multiply]) / 2.0,
        Limiter::IntegerPipe => of_pipe(&[Pipe::Integer]),
        Limiter::DoublePipe => of_pipe(&[Pipe::Double]),
        Limiter::HalfPipe => of_pipe(&[Pipe::Half]),
        Limiter::SpecialPipe => of_pipe(&[Pipe::Special]),
        Limiter::TensorPipe => of_pipe(&[Pipe::Tensor]),
        // They are one unit, which is named for its main use.
        Limiter::SharedMemory | Limiter::L1 => cost.memory.shared + cost.memory.l1,
        Limiter::L2 => cost.memory.l2,
        Limiter::Dram => cost.memory.dram,
        Limiter::Latency | Limiter::TooFewBlocks | Limiter::Launch => cost.waited,
    }
}

fn busiest(timings: &[Timing], costs: &[Cost], cycles: f64) -> Limiter {
    let total = |unit| timings.iter().zip(costs).map(|(timing, cost)| busy(unit, timing, cost)).sum::<f64>();
    let shared_lead: f64 = costs.iter().map(|cost| cost.memory.shared - cost.memory.l1).sum();
    let minor_use = if shared_lead > 0.0 { Limiter::L1 } else { Limiter::SharedMemory };
    let loads = UNITS.into_iter().filter(|&unit| unit != minor_use).map(|unit| (unit, total(unit)));
    let most = loads.max_by(|first, second| first.1.total_cmp(&second.1));
    most.filter(|(_, load)| *load >= SATURATED * cycles).map_or(Limiter::Latency, |(unit, _)| unit)
}

/// From one block's end to the next's, between the first wave and the last that had a full multiprocessor.
fn steady_cycles(ends: &[f64], resident: usize) -> f64 {
    let last = (ends.len() / resident - 2) * resident;
    let sum = |first: usize| ends[first..first + resident].iter().sum::<f64>();
    (sum(last) - sum(0)) / (last * resident) as f64
}

/// None if the launch ended before its traced blocks did.
pub fn time(
    subject: &Subject,
    hardware: &Hardware,
    trace: &Trace,
    streams: &HashMap<u64, Vec<Stream>>,
    allocations: &[Range<u64>],
) -> Option<LaunchTime> {
    let sample = &subject.sample;
    let card = subject.launch.card;
    // From both ends in turn, so that waves are alike where work grows along the grid.
    let from_both_ends = sample.spread.iter().zip(sample.spread.iter().rev()).flat_map(|(&first, &last)| [first, last]);
    let mut places: Vec<u64> = from_both_ends.take(sample.spread.len()).collect();
    if sample.share == 1 {
        // The launch lasts as long as its slowest block.
        let length = |place: &u64| trace.blocks[place].iter().map(|warp| warp.instructions).sum::<u64>();
        places = trace.blocks.keys().copied().max_by_key(length).into_iter().collect();
    }
    let replayed: Vec<&[Stream]> = places.iter().map(|place| Some(&streams.get(place)?[..])).collect::<Option<_>>()?;
    let longest = places.iter().map(|place| untraced_factor(&trace.blocks[place])).reduce(f64::max)?;
    let timings: Vec<Timing> = subject.code.instructions.iter().map(|found| Timing::new(found, hardware)).collect();
    let footprint = Footprint::new(trace, sample, allocations, hardware.l2_bytes);
    let shared_bytes = u64::from(subject.shared_bytes + card.reserved_shared_bytes()) * sample.resident;
    let memory = Memory::new(hardware, &footprint, sample, shared_bytes);
    let instructions: u64 = replayed.iter().copied().flatten().map(|stream| stream.trace.instructions).sum();
    let blocks = sample.replayed(instructions / replayed.len() as u64);
    let replay = Replay::new(hardware, &timings, memory, &replayed).run(blocks, sample.resident);

    let mut cycles = replay.cycles;
    if sample.share > blocks {
        cycles += steady_cycles(&replay.ends, sample.resident as usize) * (sample.share - blocks) as f64;
    }
    if sample.share > sample.resident && !subject.may_wait_for_others {
        // The replay's blocks stand for the grid's only as far as they are as long.
        let started = replayed.iter().copied().cycle().take(blocks as usize).flatten();
        let own: u64 = started.map(|stream| stream.trace.all_instructions()).sum();
        cycles *= sample.mean_instructions(trace) * blocks as f64 / own as f64;
    }
    let dispatch = |blocks: u64| blocks as f64 * DISPATCH_CYCLES;
    let cycles = (cycles * longest).max(dispatch(sample.blocks)) + dispatch(sample.idle_blocks);
    let running_seconds = cycles / hardware.clock;
    let unit = busiest(&timings, &replay.costs, replay.cycles);
    let limiter = match unit {
        _ if running_seconds < hardware.launch_seconds
            || cycles <= 1.25 * dispatch(sample.blocks + sample.idle_blocks) =>
        {
            Limiter::Launch
        }
        Limiter::L2 | Limiter::Dram if 4 * sample.busy_multiprocessors > card.multiprocessors.into() => unit,
        _ if 2 * sample.busy_multiprocessors <= card.multiprocessors.into() => Limiter::TooFewBlocks,
        _ => unit,
    };
    let mut blame: Vec<f64> =
        timings.iter().zip(&replay.costs).map(|(timing, cost)| busy(unit, timing, cost)).collect();
    let total = blame.iter().sum::<f64>().max(1.0);
    blame.iter_mut().for_each(|share| *share /= total);
    Some(LaunchTime { running_seconds, limiter, blame, bytes: footprint.bytes })
}
