//! Counts a kernel's machine instructions from a trace of its PTX, and estimates its time on a card.
//!
//! `docs/methods/estimates.md` explains the model, and gives its errors.

mod barriers;
mod cache;
mod code;
mod fetch;
mod footprint;
mod hardware;
mod instruction;
mod launch;
mod memory;
mod placement;
mod region;
mod replay;
mod roofline;
mod sample;
mod stream;
mod timing;
mod walk;

use std::{collections::HashMap, ops::Range};

pub use code::MachineCode;
pub use hardware::{Hardware, MeasuredError, Multiprocessor};
use instruction::Kind;
use lltm_protocol::{
    Estimate, KernelProfile, Launch, Profiling, Resources,
    trace::{Effect, Event, Role, Trace, Tracing, WarpTrace},
};
use placement::Placement;
pub use roofline::library;
use sample::Sample;
use stream::Stream;

/// What a launch's profile needs to know of its kernel.
pub struct Kernel<'a> {
    /// Demangled.
    pub name: &'a str,
    /// For the launch's card.
    pub code: &'a MachineCode,
    /// Of its `__shared__` arrays.
    pub static_shared_bytes: u32,
    /// Whether it has loads with which a block could wait for another.
    pub may_poll: bool,
}

/// One launch of a kernel whose machine code is at hand.
pub struct Subject<'a> {
    name: &'a str,
    code: &'a MachineCode,
    launch: &'a Launch,
    /// Static and dynamic, of one block.
    shared_bytes: u32,
    /// If so, no block can be left out.
    may_wait_for_others: bool,
    sample: Sample,
}

/// All that these warps ran, over what their traces hold.
fn untraced_factor<'a>(warps: impl IntoIterator<Item = &'a WarpTrace>) -> f64 {
    let add =
        |(traced, untraced), warp: &WarpTrace| (traced + warp.instructions, untraced + warp.untraced_instructions);
    let (traced, untraced) = warps.into_iter().fold((0, 0), add);
    1.0 + untraced as f64 / traced.max(1) as f64
}

impl<'a> Subject<'a> {
    /// `keep_busy` gives those of some places in the grid whose blocks do not return at once.
    pub fn new(kernel: Kernel<'a>, launch: &'a Launch, keep_busy: impl Fn(Vec<u64>) -> Vec<u64>) -> Self {
        let shared_bytes = kernel.static_shared_bytes + launch.dynamic_shared_bytes;
        Self {
            name: kernel.name,
            code: kernel.code,
            launch,
            shared_bytes,
            may_wait_for_others: launch.cooperative || kernel.may_poll,
            sample: Sample::new(launch, kernel.code.registers, shared_bytes, &keep_busy),
        }
    }

    /// What the executor is to trace.
    pub fn tracing(&self) -> Tracing {
        Tracing {
            blocks: self.sample.traced().collect(),
            skips_others: self.launch.options.skips_blocks && !self.may_wait_for_others,
            shared_widths: self.code.shared_widths(),
        }
    }

    /// `allocations` are the launch's global memory, in order.
    pub fn profile(&self, mut trace: Trace, allocations: &[Range<u64>]) -> KernelProfile {
        let sample = &self.sample;
        let placement = Placement::new(self.code, &trace.operations);
        let streams = stream::streams(self.code, &placement, &trace);
        let hardware = Hardware::of(self.launch.card).filter(|_| self.launch.options.profiling == Profiling::Estimate);
        let time = hardware.and_then(|hardware| launch::time(self, &hardware, &trace, &streams, allocations));
        let runs = self.runs(&trace, &streams);
        let kept_wavefronts = self.kept_wavefronts(&trace, &streams);

        // A prologue has the line of the kernel's brace.
        let first_known = placement.origins.iter().flatten().next().copied().unwrap_or(0);
        let origins = || placement.origins.iter().map(|origin| origin.unwrap_or(first_known) as usize);
        let mut flops = 0.0;
        for ((origin, instruction), runs) in origins().zip(&self.code.instructions).zip(runs) {
            let counters = &mut trace.operations[origin].counters;
            counters.machine_instructions += runs.round() as u64;
            match instruction.kind {
                Kind::Local { .. } => counters.local_accesses += runs.round() as u64,
                Kind::Compute(_, each_lane) => flops += runs * 32.0 * f64::from(each_lane),
                Kind::Product { multiply_adds, .. } => flops += runs * 2.0 * f64::from(multiply_adds),
                _ => {}
            }
        }
        let is_sampled = !sample.is_whole(&trace);
        let of_all_blocks = sample.mean_instructions(&trace) * sample.blocks as f64;
        let scale = if is_sampled { of_all_blocks / trace.instructions().max(1) as f64 } else { 1.0 };
        for (operation, kept) in trace.operations.iter_mut().zip(kept_wavefronts) {
            let counters = &mut operation.counters;
            for wavefronts in [&mut counters.shared_wavefronts, &mut counters.ideal_shared_wavefronts] {
                *wavefronts = (*wavefronts as f64 * kept).round() as u64;
            }
            *counters = counters.zip(*counters, |count, _| (count as f64 * scale).round() as u64);
        }

        let mut profile = trace.profile(self.name);
        profile.is_sampled = is_sampled;
        let threads = self.launch.block.iter().product::<u32>().next_multiple_of(32);
        profile.resources = Some(Resources {
            registers: self.code.registers,
            local_bytes: self.code.local_bytes,
            occupancy: sample.resident as f64 * f64::from(threads)
                / f64::from(self.launch.card.threads_per_multiprocessor),
        });
        let Some((time, hardware)) = time.zip(hardware) else { return profile };
        for (origin, share) in origins().zip(time.blame).filter(|(_, share)| *share > 0.0) {
            let operation = &trace.operations[origin];
            let place = (&operation.file, operation.line);
            if let Ok(index) = profile.lines.binary_search_by(|line| (&line.file, line.line).cmp(&place)) {
                *profile.lines[index].limiting_seconds.get_or_insert(0.0) += share * time.running_seconds;
            }
        }
        let estimated_seconds = hardware.launch_seconds + time.running_seconds;
        profile.estimate = Some(Estimate {
            estimated_seconds,
            limiter: time.limiter,
            seconds_by_limiter: [(time.limiter, estimated_seconds)].into(),
            is_roofline: false,
            flops: flops * scale,
            bytes: time.bytes,
        });
        profile
    }

    /// How often each machine instruction ran in the counted blocks, which are taken to be like the traced ones.
    fn runs(&self, trace: &Trace, streams: &HashMap<u64, Vec<Stream>>) -> Vec<f64> {
        let mut changes = vec![0i64; self.code.instructions.len() + 1];
        for run in streams.values().flatten().flat_map(|stream| &stream.runs) {
            changes[run.start as usize] += 1;
            changes[run.end as usize] -= 1;
        }
        let warps = || trace.blocks.values().flatten();
        let scale = if self.may_wait_for_others {
            // Blocks spin for different times here, so their instructions are no measure of their work.
            trace.counted_blocks as f64 / trace.blocks.len().max(1) as f64 * untraced_factor(warps())
        } else {
            let traced: u64 = warps().map(|warp| warp.instructions + warp.dropped_instructions).sum();
            trace.instructions() as f64 / traced.max(1) as f64
        };
        let running = changes.into_iter().scan(0, |count, change| {
            *count += change;
            Some(*count as f64 * scale)
        });
        running.collect()
    }

    /// For each operation, the share of its accesses to shared memory that the machine code makes. One wide access
    /// does the work of several, and a load that repeats another is dropped.
    fn kept_wavefronts(&self, trace: &Trace, streams: &HashMap<u64, Vec<Stream>>) -> Vec<f64> {
        let count = |events: &mut dyn Iterator<Item = &Event>| {
            let mut counts = vec![0.0; trace.operations.len()];
            let shared = events.filter(|event| matches!(event.effect, Effect::Shared { .. }));
            shared.for_each(|event| counts[event.operation as usize] += 1.0);
            counts
        };
        let traced = count(&mut trace.blocks.values().flatten().flat_map(|warp| &warp.events));
        let taken = count(&mut streams.values().flatten().flat_map(Stream::all_events));
        let widths = self.code.shared_widths();
        let kept = trace.operations.iter().enumerate().map(|(index, operation)| {
            let (Role::Load(bytes) | Role::Store(bytes), Some(line)) = (operation.role, operation.ptx_line) else {
                return 1.0;
            };
            match widths.get(&line) {
                None => 0.0,
                Some(&width) if width > bytes && traced[index] > 0.0 => taken[index] / traced[index],
                Some(_) => 1.0,
            }
        });
        kept.collect()
    }
}
