//! The barriers of a block and of a cluster, and the end of a thread, which they must not wait for.

use lltm_protocol::{
    Severity,
    trace::{self, Phase},
};

use super::{
    context::{Context, Step},
    findings::Key,
    instructions::WarpgroupFence,
    registers::{ALL_LANES, Slot},
};
use crate::{
    Fault, FaultKind,
    checks::{Clock, Knowledge},
    lanes::each_lane,
};

const BARRIERS: usize = 16;

#[derive(Default)]
pub struct BlockBarriers {
    named: [Barrier; BARRIERS],
    /// How often each has let its warps go.
    rounds: [u32; BARRIERS],
    /// For each warp that a barrier has let go, and that has not gone on yet.
    releases: [Option<Release>; 32],
    pub live_warps: u32,
    first_ended_thread: Option<u16>,
    /// For each warp, the times at which it has committed groups of `wgmma`.
    pub product_commits: [Vec<u32>; 32],
    pub warpgroup_fences: [WarpgroupFence; 8],
}

#[derive(Default)]
struct Barrier {
    first: Option<Arrival>,
    arrived_warps: u32,
    /// A mask of warps.
    waiting: u32,
    release: Release,
}

#[derive(Clone, Copy)]
struct Arrival {
    pc: usize,
    thread: u16,
    request: Request,
}

#[derive(Clone, Default)]
struct Release {
    /// When the whole block met; 0 if only some warps did.
    time: u32,
    knowledge: Knowledge,
    voters: u32,
    votes: u32,
}

#[derive(Clone, Copy)]
pub struct Request {
    pub barrier: usize,
    /// The threads that take part; all of the block's if it is absent.
    pub threads: Option<u32>,
    pub waits: bool,
    /// Every thread must reach this same instruction.
    pub is_aligned: bool,
    pub reduction: Option<(Reduction, Slot)>,
}

#[derive(Clone, Copy)]
pub enum Reduction {
    Count,
    All,
    Any,
}

pub struct Wait {
    pub pc: usize,
    pub on: Awaited,
    /// Where the result of a reduction goes, for the lanes that asked for one.
    results: Vec<(Reduction, Slot, u32)>,
}

#[derive(Clone, Copy)]
pub enum Awaited {
    Barrier(usize),
    Cluster,
    /// So many groups of `wgmma`, from each warp of the warpgroup.
    Products(usize),
    /// So many arrivals at the warpgroup's `wgmma.fence`.
    Warpgroup(usize),
}

impl Wait {
    pub fn new(pc: usize, on: Awaited) -> Self {
        Self { pc, on, results: Vec::new() }
    }
}

#[derive(Default)]
pub struct ClusterBarrier {
    phase: u32,
    arrived_warps: u32,
    gathered: Clock,
    released: Clock,
}

impl ClusterBarrier {
    /// Until then, no block knows that the others have started.
    pub fn has_been_passed(&self) -> bool {
        self.phase > 0
    }
}

impl BlockBarriers {
    pub fn restart(&mut self, warps: u32) {
        if self.live_warps != 0 || self.named.iter().any(|barrier| barrier.first.is_some()) {
            *self = Self::default();
        }
        self.live_warps = warps;
        self.rounds = Default::default();
        self.first_ended_thread = None;
        self.product_commits.iter_mut().for_each(Vec::clear);
        self.warpgroup_fences = Default::default();
    }

    /// Why a warp that waits at this barrier is never let go.
    pub fn shortfall(&self, barrier: usize) -> String {
        let Barrier { first, arrived_warps, .. } = &self.named[barrier];
        let expected = first.and_then(|first| first.request.threads).unwrap_or(32 * self.live_warps);
        format!("barrier {barrier} waits for {expected} threads, and only {} can arrive", 32 * arrived_warps)
    }
}

impl Context<'_, '_> {
    /// The end of a collective operation that all the warp's lanes have reached.
    pub fn arrive_at_barrier(&mut self, request: Request, lanes: u32) -> Step {
        let lane = lanes.trailing_zeros() as usize;
        let pc = self.pc;
        if request.barrier >= BARRIERS || request.threads.is_some_and(|count| count == 0 || count % 32 != 0) {
            let cause = "crash: a barrier's number must be below 16, and its count of threads a multiple of 32";
            return Err(self.fault(lane, FaultKind::Crash, cause));
        }
        let arrival = Arrival { pc, thread: self.warp.order.thread(lane), request };
        let first = *self.block().barriers.named[request.barrier].first.get_or_insert(arrival);
        let must_be_alike = request.is_aligned && first.request.is_aligned && request.threads.is_none();
        // The compiler may copy a barrier, as when it unrolls a loop.
        let place = |pc| self.grid.kernel.lines(pc);
        if must_be_alike && self.grid.is_checked && first.pc != pc && place(first.pc) != place(pc) {
            let other = self.grid.describe(self.cluster.blocks[self.warp.rank].index, arrival.thread, pc);
            self.note(Key::new(FaultKind::Divergence, pc), |context| {
                context.divergent(first, &format!("{other} waits at another one"))
            });
        }
        if request.waits {
            let wait = self.warp.wait.get_or_insert(Wait::new(pc, Awaited::Barrier(request.barrier)));
            wait.results.extend(request.reduction.map(|(reduction, slot)| (reduction, slot, lanes)));
        }
        if self.warp.exchange.unfinished != 0 {
            return Ok(());
        }
        let round = self.block().barriers.rounds[request.barrier];
        let phase = Phase { barrier: trace::Barrier::Named(request.barrier as u8), round };
        self.count_barrier(phase);
        if request.waits {
            self.trace_wait(phase);
        }
        let now = self.tick().filter(|_| request.threads.is_some());
        let warp = &mut *self.warp;
        let barriers = &mut self.cluster.blocks[warp.rank].barriers;
        let barrier = &mut barriers.named[request.barrier];
        barrier.arrived_warps += 1;
        barrier.waiting |= u32::from(request.waits) << warp.order.warp;
        if request.reduction.is_some() {
            barrier.release.voters += warp.alive.count_ones();
            barrier.release.votes +=
                each_lane(warp.alive).filter(|&lane| warp.exchange.values[lane] != 0).count() as u32;
        }
        barrier.release.knowledge.join(&mut warp.order.knowledge);
        if let Some(now) = now {
            barrier.release.knowledge.acquired.add(
                ALL_LANES,
                ALL_LANES,
                &warp.order.snapshot(warp.alive, warp.alive, now),
            );
        }
        self.release_if_complete(request.barrier);
        Ok(())
    }

    fn count_barrier(&mut self, phase: Phase) {
        self.trace_arrival(phase);
        if let Some(tally) = &mut self.grid.tally {
            tally.counters[self.pc].barriers += 1;
        }
    }

    fn divergent(&self, waiting: Arrival, cause: &str) -> Box<Fault> {
        let block = self.cluster.blocks[self.warp.rank].index;
        self.grid.fault(
            block,
            waiting.thread,
            waiting.pc,
            FaultKind::Divergence,
            &format!("divergent barrier: {cause}"),
        )
    }

    fn release_if_complete(&mut self, number: usize) {
        let block = &self.cluster.blocks[self.warp.rank];
        let BlockBarriers { named, live_warps, first_ended_thread, .. } = &block.barriers;
        let Some(first) = named[number].first else { return };
        if named[number].arrived_warps < first.request.threads.map_or(*live_warps, |threads| threads / 32) {
            return;
        }
        let is_whole_block = first.request.threads.is_none();
        if let Some(thread) = first_ended_thread.filter(|_| is_whole_block && self.grid.is_checked) {
            let ended = self.grid.describe_thread(block.index, thread);
            // A thread that has ended counts as having arrived, on every card that is emulated.
            let key = Key { severity: Severity::Warning, ..Key::new(FaultKind::Divergence, first.pc) };
            self.note(key, |context| context.divergent(first, &format!("{ended} returned without reaching it")));
        }
        let time = self.tick().filter(|_| is_whole_block).unwrap_or(0);
        let barriers = &mut self.block().barriers;
        barriers.rounds[number] = barriers.rounds[number].wrapping_add(1);
        let Barrier { waiting, release, .. } = std::mem::take(&mut barriers.named[number]);
        each_lane(waiting).for_each(|warp| barriers.releases[warp] = Some(Release { time, ..release.clone() }));
    }

    /// Returns whether the warp waits no longer.
    pub fn try_to_pass_barrier(&mut self) -> bool {
        let warp = &mut *self.warp;
        let cluster = &mut *self.cluster;
        let Some(wait) = &warp.wait else { return true };
        if let Awaited::Products(groups) = wait.on {
            return self.try_to_end_products(groups);
        } else if let Awaited::Warpgroup(arrivals) = wait.on {
            return self.try_to_pass_warpgroup_fence(arrivals);
        } else if let Awaited::Cluster = wait.on {
            if cluster.barrier.phase == warp.cluster_phase {
                return false;
            }
            warp.order.knowledge.acquired.add(ALL_LANES, ALL_LANES, &cluster.barrier.released);
        } else {
            let released = cluster.blocks[warp.rank].barriers.releases[usize::from(warp.order.warp)].take();
            let Some(Release { time, mut knowledge, voters, votes }) = released else { return false };
            warp.order.last_barrier = warp.order.last_barrier.max(time);
            warp.order.knowledge.join(&mut knowledge);
            for &(reduction, slot, lanes) in &wait.results {
                let result = match reduction {
                    Reduction::Count => votes,
                    Reduction::All => (votes == voters).into(),
                    Reduction::Any => (votes > 0).into(),
                };
                warp.registers.fill(slot, lanes, result.into());
            }
        }
        warp.wait = None;
        true
    }

    pub fn arrive_at_cluster_barrier(&mut self, orders_memory: bool) {
        if self.warp.exchange.unfinished != 0 {
            return;
        }
        self.count_barrier(Phase { barrier: trace::Barrier::Cluster, round: self.cluster.barrier.phase });
        let now = self.tick();
        let warp = &mut *self.warp;
        let barrier = &mut self.cluster.barrier;
        barrier.gathered.join(&warp.order.knowledge.fenced_for_device.of(ALL_LANES));
        if let Some(now) = now.filter(|_| orders_memory) {
            barrier.gathered.join(&warp.order.snapshot(warp.alive, warp.alive, now));
        }
        warp.cluster_phase = barrier.phase;
        barrier.arrived_warps += 1;
        self.release_cluster_if_complete();
    }

    pub fn wait_at_cluster_barrier(&mut self) {
        self.trace_wait(Phase { barrier: trace::Barrier::Cluster, round: self.warp.cluster_phase });
        self.warp.wait = Some(Wait::new(self.pc, Awaited::Cluster));
    }

    fn release_cluster_if_complete(&mut self) {
        let live_warps: u32 = self.cluster.blocks.iter().map(|block| block.barriers.live_warps).sum();
        let barrier = &mut self.cluster.barrier;
        if barrier.arrived_warps >= live_warps.max(1) {
            let released = std::mem::take(&mut barrier.gathered);
            *barrier = ClusterBarrier { phase: barrier.phase + 1, released, ..ClusterBarrier::default() };
        }
    }

    pub fn exit(&mut self, lanes: u32) -> Step {
        self.warp.alive &= !lanes;
        let thread = self.warp.order.thread(lanes.trailing_zeros() as usize);
        self.block().barriers.first_ended_thread.get_or_insert(thread);
        if self.warp.alive != 0 {
            return Ok(());
        }
        if let Some(recorder) = self.warp.recorder.take() {
            let place = self.grid.place_of(self.cluster.blocks[self.warp.rank].index);
            let warps = self.grid.traces.entry(place).or_default();
            let index = usize::from(self.warp.order.warp);
            warps.resize_with(warps.len().max(index + 1), Default::default);
            warps[index] = recorder.trace;
        }
        self.block().barriers.live_warps -= 1;
        self.release_cluster_if_complete();
        (0..BARRIERS).for_each(|number| self.release_if_complete(number));
        Ok(())
    }
}
