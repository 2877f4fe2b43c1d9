//! Replays blocks on one multiprocessor: four schedulers, their pipes, each warp's scoreboards, barriers and memory.

use std::collections::VecDeque;

use lltm_protocol::{
    Access, LINE_BYTES,
    trace::{Barrier, Effect, Event, Line},
};

use crate::{
    barriers::Barriers,
    fetch::Fetcher,
    hardware::{CLUSTER_LATENCY, Hardware, L1_LATENCY, SCHEDULERS, SPECIAL_LATENCY},
    instruction::{Kind, Pipe, SCOREBOARDS},
    memory::{Memory, Request, Served, Usage},
    stream::Stream,
    timing::Timing,
};

/// Assumed: the requests that a scheduler can have waiting for L1.
const QUEUED_REQUESTS: usize = 5;
/// Assumed: cycles to fetch from another address, beside a branch's own stall.
const TAKEN_BRANCH_CYCLES: f64 = 6.0;
/// Assumed: cycles from a request's start until its registers have been read.
const OPERAND_CYCLES: f64 = 10.0;
/// The most results of one scoreboard that are told apart.
const SCOREBOARD_DEPTH: usize = 8;
/// Lines, between the addresses of blocks that repeat one trace. Local memory lies above them all.
const REPETITION_SHIFT: u64 = 1 << 41;
const LOCAL_SHIFT: u64 = 1 << 56;

/// What one instruction cost, over the whole replay.
#[derive(Clone, Copy, Default)]
pub struct Cost {
    pub issued: f64,
    pub memory: Usage,
    /// The cycles that warps waited for it.
    pub waited: f64,
}

pub struct Replayed {
    /// When each block ended, in order.
    pub ends: Vec<f64>,
    pub cycles: f64,
    /// For each machine instruction.
    pub costs: Vec<Cost>,
}

#[derive(Clone, Copy, Default)]
struct Scoreboard {
    /// When its latest results are there, the newest first.
    clear_at: [f64; SCOREBOARD_DEPTH],
    /// The instruction whose result is the last to come.
    holder: usize,
}

impl Scoreboard {
    fn hold(&mut self, until: f64, holder: usize) {
        self.clear_at.copy_within(..SCOREBOARD_DEPTH - 1, 1);
        if until > self.clear_at[0] {
            (self.clear_at[0], self.holder) = (until, holder);
        }
    }
}

struct Warp<'a> {
    stream: &'a Stream<'a>,
    block: usize,
    scheduler: usize,
    run: usize,
    /// The instruction that it issues next.
    next: usize,
    entered_line_at: f64,
    taken_events: usize,
    scoreboards: [Scoreboard; SCOREBOARDS],
    copies_land_at: f64,
    /// When it could issue, but for a barrier.
    unblocked_at: f64,
}

/// A warp, as its scheduler sees it.
#[derive(Clone, Copy)]
struct Candidate {
    warp: usize,
    ready_at: f64,
    pipe: Pipe,
}

#[derive(Default)]
struct Scheduler {
    candidates: Vec<Candidate>,
    /// The one that issued last, which goes on for as long as it can. Then the others have their turns.
    favourite: usize,
    /// It issues nothing before this.
    wakes_at: f64,
    last_issue: f64,
    pipe_free_at: [f64; Pipe::COUNT],
    /// When its latest requests leave its queue.
    requests: VecDeque<f64>,
    products_end_at: f64,
}

impl Scheduler {
    fn earliest(&self, candidate: &Candidate) -> f64 {
        candidate.ready_at.max(self.pipe_free_at[candidate.pipe as usize])
    }

    /// The candidate that can issue now. If there is none, it sleeps until there may be.
    fn choose(&mut self) -> Option<usize> {
        let mut soonest = f64::INFINITY;
        let count = self.candidates.len();
        for index in (self.favourite..count).chain(0..self.favourite.min(count)) {
            let earliest = self.earliest(&self.candidates[index]);
            if earliest <= self.wakes_at {
                self.favourite = index;
                return Some(index);
            }
            soonest = soonest.min(earliest);
        }
        self.wakes_at = soonest;
        None
    }
}

struct Block {
    barriers: Barriers,
    live_warps: usize,
    shift: u64,
    /// Its place among the resident blocks, whose local memory the next there takes over.
    slot: usize,
    /// A fence waits for all warps' writes, since a barrier may have ordered them before it.
    writes_land_at: f64,
}

pub struct Replay<'a> {
    hardware: &'a Hardware,
    timings: &'a [Timing],
    memory: Memory<'a>,
    fetcher: Option<Fetcher>,
    /// They are started in turn, again and again.
    traces: &'a [&'a [Stream<'a>]],
    schedulers: [Scheduler; SCHEDULERS],
    warps: Vec<Warp<'a>>,
    blocks: Vec<Block>,
    unstarted: u64,
    result: Replayed,
    local_lines: Vec<Line>,
}

impl<'a> Replay<'a> {
    pub fn new(hardware: &'a Hardware, timings: &'a [Timing], memory: Memory<'a>, traces: &'a [&'a [Stream]]) -> Self {
        Self {
            hardware,
            timings,
            memory,
            fetcher: Fetcher::new(hardware, timings.len()),
            traces,
            schedulers: Default::default(),
            warps: Vec::new(),
            blocks: Vec::new(),
            unstarted: 0,
            result: Replayed { ends: Vec::new(), cycles: 0.0, costs: vec![Cost::default(); timings.len()] },
            local_lines: Vec::new(),
        }
    }

    /// Runs so many blocks, of which so many at a time.
    pub fn run(mut self, blocks: u64, resident: u64) -> Replayed {
        self.unstarted = blocks;
        (0..resident as usize).for_each(|slot| self.start_block(slot, 0.0));
        while self.result.ends.len() < self.blocks.len() {
            let wakes_at = |index: usize| self.schedulers[index].wakes_at;
            let first =
                (1..SCHEDULERS).fold(0, |first, index| if wakes_at(index) < wakes_at(first) { index } else { first });
            if wakes_at(first) == f64::INFINITY {
                self.break_deadlock();
            } else if let Some(candidate) = self.schedulers[first].choose() {
                self.issue(first, candidate);
            }
        }
        self.result.cycles = self.result.ends.iter().copied().fold(self.memory.idle_at(), f64::max);
        self.result
    }

    /// A trace that was cut short, or followed wrongly, may wait for an arrival that comes after the wait.
    fn break_deadlock(&mut self) {
        let now = self.schedulers.iter().map(|scheduler| scheduler.last_issue).fold(0.0, f64::max);
        let warps: Vec<usize> = self.blocks.iter_mut().flat_map(|block| block.barriers.give_up()).collect();
        warps.into_iter().for_each(|warp| self.release(warp, now));
    }

    fn start_block(&mut self, slot: usize, now: f64) {
        let Some(unstarted) = self.unstarted.checked_sub(1) else { return };
        self.unstarted = unstarted;
        let block = self.blocks.len();
        let streams = self.traces[block % self.traces.len()];
        let shift = (block / self.traces.len()) as u64 * REPETITION_SHIFT;
        self.blocks.push(Block {
            barriers: Barriers::new(streams),
            live_warps: streams.len(),
            shift,
            slot,
            writes_land_at: 0.0,
        });
        for (index, stream) in streams.iter().enumerate() {
            let scheduler = (slot * streams.len() + index) % SCHEDULERS;
            let next = stream.runs[0].start as usize;
            let own = &mut self.schedulers[scheduler];
            own.candidates.push(Candidate { warp: self.warps.len(), ready_at: now, pipe: self.timings[next].pipe });
            own.wakes_at = own.wakes_at.min(now.max(own.last_issue + 1.0));
            self.warps.push(Warp {
                stream,
                block,
                scheduler,
                run: 0,
                next,
                entered_line_at: now,
                taken_events: 0,
                scoreboards: Default::default(),
                copies_land_at: 0.0,
                unblocked_at: 0.0,
            });
        }
    }

    fn release(&mut self, warp: usize, time: f64) {
        let Warp { scheduler, unblocked_at, .. } = self.warps[warp];
        let scheduler = &mut self.schedulers[scheduler];
        if let Some(candidate) = scheduler.candidates.iter_mut().find(|candidate| candidate.warp == warp) {
            candidate.ready_at = time.max(unblocked_at);
            scheduler.wakes_at = scheduler.wakes_at.min(candidate.ready_at.max(scheduler.last_issue + 1.0));
        }
    }

    fn issue(&mut self, scheduler: usize, candidate: usize) {
        let own = &mut self.schedulers[scheduler];
        let now = own.wakes_at;
        let index = own.candidates[candidate].warp;
        let place = self.warps[index].next;
        let timing = &self.timings[place];
        own.last_issue = now;
        own.wakes_at = now + 1.0;
        own.pipe_free_at[timing.pipe as usize] = now + timing.interval;
        let mut served = Served { started: now, ended: now + timing.latency };
        let mut goes_on_at = Some(now + f64::from(timing.control.stall));
        if !matches!(timing.kind, Kind::Compute(..)) {
            let held_until = self.perform(index, now, &mut served);
            goes_on_at = goes_on_at.zip(held_until).map(|(stalled, held)| stalled.max(held));
        }
        let warp = &mut self.warps[index];
        if let Some(scoreboard) = timing.control.result {
            warp.scoreboards[usize::from(scoreboard)].hold(served.ended, place);
        }
        if let Some(scoreboard) = timing.control.operands {
            warp.scoreboards[usize::from(scoreboard)].hold(served.started + OPERAND_CYCLES, place);
        }
        let mut ready_at = goes_on_at.unwrap_or(now);
        warp.next += 1;
        if warp.next == warp.stream.runs[warp.run].end as usize {
            warp.run += 1;
            let Some(run) = warp.stream.runs.get(warp.run) else { return self.retire(scheduler, candidate, now) };
            warp.next = run.start as usize;
            ready_at += TAKEN_BRANCH_CYCLES;
        }
        if let Some(fetcher) = &mut self.fetcher {
            ready_at = fetcher.fetch(place, warp.next, ready_at, &mut warp.entered_line_at);
        }
        let costs = &mut self.result.costs;
        costs[place].issued += 1.0;
        costs[place].waited += if timing.kind == Kind::Barrier { 0.0 } else { ready_at - now };
        let next = &self.timings[warp.next];
        let mut awaited = next.control.awaited;
        while awaited != 0 {
            let Scoreboard { clear_at, holder } = &warp.scoreboards[awaited.trailing_zeros() as usize];
            costs[*holder].waited += (clear_at[0] - ready_at).max(0.0);
            ready_at = ready_at.max(clear_at[0]);
            awaited &= awaited - 1;
        }
        warp.unblocked_at = ready_at;
        let ready_at = if goes_on_at.is_some() { ready_at } else { f64::INFINITY };
        self.schedulers[scheduler].candidates[candidate] = Candidate { warp: index, ready_at, pipe: next.pipe };
    }

    fn retire(&mut self, scheduler: usize, candidate: usize, now: f64) {
        let warp = self.schedulers[scheduler].candidates.remove(candidate).warp;
        let block = &mut self.blocks[self.warps[warp].block];
        block.live_warps -= 1;
        if block.live_warps == 0 {
            block.barriers = Barriers::default();
            let slot = block.slot;
            self.result.ends.push(now);
            self.start_block(slot, now);
        }
    }

    /// Does what is not arithmetic. Gives the time until which that holds the warp; none if a barrier is yet to say.
    fn perform(&mut self, index: usize, now: f64, served: &mut Served) -> Option<f64> {
        let warp = &mut self.warps[index];
        let timing = &self.timings[warp.next];
        let events = if timing.takes_events { warp.stream.events(warp.taken_events) } else { &[] };
        warp.taken_events += usize::from(timing.takes_events);
        let scheduler = &mut self.schedulers[warp.scheduler];
        let usage = &mut self.result.costs[warp.next].memory;
        match timing.kind {
            Kind::Local { bytes, offset, is_store } => {
                // Each word of the lanes' frames is one line.
                let first = u64::from(offset / 4) * LINE_BYTES;
                self.local_lines.clear();
                Line::cover(&mut self.local_lines, 0, first..first + u64::from(bytes.div_ceil(4)) * LINE_BYTES);
                let frame = (self.blocks[warp.block].slot * 32 + index % self.traces[0].len()) as u64;
                let request = Request {
                    lines: &self.local_lines,
                    shift: LOCAL_SHIFT + (frame << 20),
                    wavefronts: self.local_lines.len() as u16,
                    access: if is_store { Access::Write } else { Access::Read },
                    skips_l1: false,
                    is_strong: false,
                    is_local: true,
                };
                *served = self.memory.global(now, &request, usage);
            }
            Kind::Shuffle => *served = self.memory.shared(now, 1.0, 0, usage),
            Kind::AfterCopies => served.ended = warp.copies_land_at.max(now),
            Kind::Fence { is_for_device: true } => {
                return Some(self.blocks[warp.block].writes_land_at.max(now) + self.hardware.coherent_latency());
            }
            Kind::Fence { is_for_device: false } => return Some(now + L1_LATENCY),
            Kind::InvalidateL1 => self.memory.invalidate_l1(),
            Kind::Product { shared_bytes: Some(bytes), .. } => {
                // It is queued, and its warp goes on.
                scheduler.pipe_free_at[Pipe::Tensor as usize] = now;
                let read = self.memory.shared(now, f64::from(bytes) / LINE_BYTES as f64, 0, usage).ended;
                scheduler.products_end_at = (scheduler.products_end_at.max(now) + timing.interval).max(read);
                served.ended = scheduler.products_end_at + L1_LATENCY;
            }
            Kind::Await { scoreboard, left } => {
                let clear_at = &warp.scoreboards[usize::from(scoreboard)].clear_at;
                return Some(clear_at.get(usize::from(left)).copied().unwrap_or(now));
            }
            _ => {}
        }
        let held_until = self.take(index, events, now, served);
        let warp = &mut self.warps[index];
        if timing.kind == Kind::Copy {
            warp.copies_land_at = warp.copies_land_at.max(served.ended);
        }
        if timing.pipe == Pipe::Memory {
            let scheduler = &mut self.schedulers[warp.scheduler];
            scheduler.requests.push_back(served.started);
            if scheduler.requests.len() >= QUEUED_REQUESTS {
                scheduler.pipe_free_at[Pipe::Memory as usize] = scheduler.requests.pop_front().unwrap_or(now);
            }
        }
        held_until
    }

    fn take(&mut self, index: usize, events: &[Event], now: f64, served: &mut Served) -> Option<f64> {
        let mut held_until = Some(now);
        for event in events {
            let warp = &mut self.warps[index];
            let block = &mut self.blocks[warp.block];
            let usage = &mut self.result.costs[warp.next].memory;
            let part = match event.effect {
                Effect::Shared { wavefronts, remote_sectors } => {
                    self.memory.shared(now, wavefronts.into(), remote_sectors, usage)
                }
                Effect::Global { ref lines, wavefronts, access, skips_l1, is_strong } => {
                    let lines = &warp.stream.trace.lines[lines.start as usize..lines.end as usize];
                    let request =
                        Request { lines, shift: block.shift, wavefronts, access, skips_l1, is_strong, is_local: false };
                    let part = self.memory.global(now, &request, usage);
                    if access != Access::Read {
                        block.writes_land_at = block.writes_land_at.max(part.ended);
                    }
                    part
                }
                Effect::Arrive(phase) => {
                    let latency = if phase.barrier == Barrier::Cluster { CLUSTER_LATENCY } else { SPECIAL_LATENCY };
                    if let Some((warps, time)) = block.barriers.arrive(phase, served.ended.max(now + latency)) {
                        warps.into_iter().for_each(|warp| self.release(warp, time));
                    }
                    continue;
                }
                Effect::Wait(phase) => {
                    held_until = held_until.and_then(|held| Some(block.barriers.wait(phase, index)?.max(held)));
                    continue;
                }
                Effect::Division { .. } => continue,
            };
            *served = Served { started: served.started.max(part.started), ended: served.ended.max(part.ended) };
        }
        held_until
    }
}
