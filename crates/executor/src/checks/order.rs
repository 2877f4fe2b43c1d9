//! Which earlier accesses a thread is ordered after, by PTX's memory model.
//!
//! Barriers of whole blocks and warps are kept as plain times. Fences, atomics and partial barriers pass vector clocks.

use std::collections::HashMap;

use super::{
    Clock, Queue, Scope,
    clock::{LaneClocks, Part, Who},
};
use crate::lanes::each_lane;

/// What a barrier passes on besides its own ordering.
#[derive(Debug, Clone, Default)]
pub struct Knowledge {
    pub acquired: LaneClocks,
    /// What relaxed and volatile reads have seen released. A later fence acquires it.
    pub observed: LaneClocks,
    /// The part of that which came from counting after a fence, as the last block of a reduction does.
    pub counted: LaneClocks,
    /// What fences have covered, and a later atomic or volatile write then releases: to the block, and to the device.
    pub fenced_for_block: LaneClocks,
    pub fenced_for_device: LaneClocks,
}

impl Knowledge {
    pub fn has_fenced(&self) -> bool {
        !self.fenced_for_block.is_empty() || !self.fenced_for_device.is_empty()
    }

    fn parts(&mut self) -> [&mut LaneClocks; 5] {
        let Self { acquired, observed, counted, fenced_for_block, fenced_for_device } = self;
        [acquired, observed, counted, fenced_for_block, fenced_for_device]
    }

    /// Every lane learns what any of the other's lanes knows.
    #[inline]
    pub fn join(&mut self, other: &mut Self) {
        for (own, theirs) in self.parts().into_iter().zip(other.parts()) {
            theirs.pool(u32::MAX, u32::MAX);
            own.common.join(&theirs.common);
        }
    }
}

#[derive(Debug, Default)]
pub struct WarpOrder {
    /// Blocks are numbered from 1, in the order in which they start.
    pub block: u32,
    pub warp: u16,
    pub last_barrier: u32,
    pub knowledge: Knowledge,
    pub(super) last_warp_barrier: u32,
    /// When each lane last met each other one, at a `__syncwarp` of only some lanes.
    meetings: Option<Box<[[u32; 32]; 32]>>,
}

impl WarpOrder {
    pub fn new(block: u32, warp: u16) -> Self {
        Self { block, warp, ..Self::default() }
    }

    pub fn thread(&self, lane: usize) -> u16 {
        32 * self.warp + lane as u16
    }

    /// Whether all that a warp did at this time is ordered before what any lane does now.
    #[inline(always)]
    pub(super) fn follows_warp(&self, block: u32, warp: u16, time: u32) -> bool {
        (block == self.block && (time < self.last_barrier || (warp == self.warp && time < self.last_warp_barrier)))
            || self.knowledge.acquired.common.knows_warp(block, warp, time)
    }

    /// The same for one thread and one lane, where [`follows_warp`](Self::follows_warp) does not hold.
    pub(super) fn follows_thread(&self, lane: usize, block: u32, thread: u16, time: u32) -> bool {
        let met = |meetings: &[[u32; 32]; 32]| time < meetings[lane][usize::from(thread % 32)];
        let is_own_warp = block == self.block && thread / 32 == self.warp;
        (is_own_warp && (thread == self.thread(lane) || self.meetings.as_deref().is_some_and(met)))
            || self.knowledge.acquired.holds_for(lane, |clock| clock.knows_thread(block, thread, time))
    }

    pub fn has_waited_for_earlier_grid(&self, lane: usize) -> bool {
        self.knowledge.acquired.holds_for(lane, |clock| clock.knows_queue(0, Queue::EARLIER_GRID, 0))
    }

    pub fn meet(&mut self, lanes: u32, alive: u32, now: u32) {
        self.knowledge.parts().into_iter().for_each(|part| part.pool(lanes, alive));
        if alive & !lanes == 0 {
            self.last_warp_barrier = now;
            return;
        }
        let meetings = self.meetings.get_or_insert_default();
        let joined = std::array::from_fn(|other| match lanes >> other & 1 {
            1 => now,
            _ => each_lane(lanes).map(|lane| meetings[lane][other]).max().unwrap_or(0),
        });
        each_lane(lanes).for_each(|lane| meetings[lane] = joined);
    }

    /// All that these lanes have done, or are ordered after.
    pub fn snapshot(&self, lanes: u32, alive: u32, now: u32) -> Clock {
        let mut clock = self.knowledge.acquired.of(lanes);
        let mut raise = |part, time| clock.raise(Who { block: self.block, part }, time);
        raise(Part::Whole, self.last_barrier);
        raise(Part::Warp(self.warp), if lanes == alive { now } else { self.last_warp_barrier });
        for lane in each_lane(lanes).filter(|_| lanes != alive) {
            raise(Part::Thread(self.thread(lane)), now);
            for (other, &met) in self.meetings.iter().flat_map(|meetings| meetings[lane].iter().enumerate()) {
                raise(Part::Thread(self.thread(other)), met);
            }
        }
        clock
    }

    /// The acquiring half of a fence.
    pub fn acquire_observed(&mut self, lanes: u32, alive: u32) {
        let Knowledge { acquired, observed, .. } = &mut self.knowledge;
        acquired.add(lanes, alive, &observed.of(lanes));
    }

    /// The releasing half of a fence.
    pub fn cover(&mut self, lanes: u32, alive: u32, now: u32, scope: Scope) {
        let mut covered = self.snapshot(lanes, alive, now);
        let Knowledge { observed, fenced_for_block, fenced_for_device, .. } = &mut self.knowledge;
        // What was observed is already visible to the device, so whoever acquires this sees it too.
        covered.join(&observed.of(lanes));
        if scope == Scope::Block { fenced_for_block } else { fenced_for_device }.add(lanes, alive, &covered);
    }
}

/// What strong writes have released, by host address: to the device, or to one block.
#[derive(Default)]
pub struct Releases(HashMap<(u64, Option<u32>), Clock>);

impl Releases {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// A strong write passes on what its lanes' fences have covered.
    pub fn publish(&mut self, address: u64, order: &WarpOrder, lanes: u32) {
        let Knowledge { fenced_for_block, fenced_for_device, .. } = &order.knowledge;
        for (audience, clock) in [(None, fenced_for_device.of(lanes)), (Some(order.block), fenced_for_block.of(lanes))]
        {
            if !clock.is_empty() {
                self.0.entry((address, audience)).or_default().join(&clock);
            }
        }
    }

    /// What a strong read by this block finds.
    pub fn at(&self, address: u64, block: u32) -> Clock {
        let mut found = Clock::default();
        [None, Some(block)]
            .iter()
            .filter_map(|&audience| self.0.get(&(address, audience)))
            .for_each(|clock| found.join(clock));
        found
    }
}
