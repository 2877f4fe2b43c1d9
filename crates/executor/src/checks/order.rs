//! Which earlier accesses a thread is ordered after.
//!
//! A launch has one counter of time, which advances at each synchronisation. Barriers of whole blocks and warps are
//! kept as plain times. Fences, atomics and partial barriers pass vector clocks. Those are kept for each warp, not
//! each lane, which can hide a race within a warp but never makes one up.

use std::{cell::OnceCell, rc::Rc};

use super::Scope;
use crate::lanes::each_lane;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Who {
    block: u32,
    part: Part,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Part {
    Whole,
    Warp(u16),
    Thread(u16),
}

/// For some blocks, warps and threads, the time before which all their accesses are known. Sorted, and shared.
#[derive(Debug, Clone, Default)]
pub struct Clock(Option<Rc<Times>>);

#[derive(Debug, Clone, Default)]
struct Times {
    entries: Vec<(Who, u32)>,
    /// By block. After a grid's barrier, nearly every access asks, and this answers without a search.
    bounds: OnceCell<Vec<Bounds>>,
}

/// All of a block's accesses before `whole` are known, and none from `latest` on.
#[derive(Debug, Clone, Copy, Default)]
struct Bounds {
    whole: u32,
    latest: u32,
}

impl Times {
    /// Empty if the blocks are few and far between.
    fn bounds(&self) -> Vec<Bounds> {
        let blocks = self.entries.last().map_or(0, |(who, _)| who.block as usize + 1);
        let mut bounds = vec![Bounds::default(); if blocks <= 8 * self.entries.len() { blocks } else { 0 }];
        for &(who, time) in &self.entries {
            if let Some(Bounds { whole, latest }) = bounds.get_mut(who.block as usize) {
                (*whole, *latest) = (if who.part == Part::Whole { time } else { *whole }, time.max(*latest));
            }
        }
        bounds
    }
}

impl Clock {
    pub fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    fn raise(&mut self, who: Who, time: u32) {
        if time > self.time(who) {
            let Times { entries, bounds } = Rc::make_mut(self.0.get_or_insert_default());
            bounds.take();
            match entries.binary_search_by_key(&who, |entry| entry.0) {
                Ok(index) => entries[index].1 = time,
                Err(index) => entries.insert(index, (who, time)),
            }
        }
    }

    fn time(&self, who: Who) -> u32 {
        let Some(Times { entries, .. }) = self.0.as_deref() else { return 0 };
        entries.binary_search_by_key(&who, |entry| entry.0).map_or(0, |index| entries[index].1)
    }

    /// Whether it knows an access by this block's thread at this time.
    #[inline(always)]
    fn knows(&self, block: u32, thread: u16, time: u32) -> bool {
        let Some(times) = &self.0 else { return false };
        match times.bounds.get_or_init(|| times.bounds()).get(block as usize) {
            Some(bounds) if time < bounds.whole || time >= bounds.latest => time < bounds.whole,
            _ => self.search(block, thread, time),
        }
    }

    fn search(&self, block: u32, thread: u16, time: u32) -> bool {
        let parts = [Part::Whole, Part::Warp(thread / 32), Part::Thread(thread)];
        parts.into_iter().any(|part| time < self.time(Who { block, part }))
    }

    pub fn join(&mut self, other: &Self) {
        const FEW: usize = 48;
        match (&self.0, &other.0) {
            (_, None) => {}
            (None, _) => self.clone_from(other),
            (Some(own), Some(theirs)) if Rc::ptr_eq(own, theirs) => {}
            (_, Some(theirs)) if theirs.entries.len() <= FEW => {
                theirs.entries.iter().for_each(|&(who, time)| self.raise(who, time))
            }
            (Some(own), Some(theirs)) => {
                // The stable sort merges the two runs in one pass.
                let mut merged = [&own.entries[..], &theirs.entries[..]].concat();
                merged.sort_by_key(|&(who, time)| (who, std::cmp::Reverse(time)));
                merged.dedup_by_key(|entry| entry.0);
                let unchanged = [theirs, own].into_iter().find(|known| known.entries == merged).cloned();
                self.0 = Some(unchanged.unwrap_or_else(|| Times { entries: merged, ..Times::default() }.into()));
            }
        }
    }
}

/// What a barrier passes on besides its own ordering.
#[derive(Debug, Clone, Default)]
pub struct Knowledge {
    pub acquired: Clock,
    /// What fences have covered, and a later atomic or volatile write then releases: to the block, and to the device.
    pub fenced_for_block: Clock,
    pub fenced_for_device: Clock,
}

impl Knowledge {
    pub fn join(&mut self, other: &Self) {
        self.acquired.join(&other.acquired);
        self.fenced_for_block.join(&other.fenced_for_block);
        self.fenced_for_device.join(&other.fenced_for_device);
    }
}

#[derive(Debug, Default)]
pub struct WarpOrder {
    /// Blocks are numbered from 1, in the order in which they start.
    pub block: u32,
    pub warp: u16,
    pub last_barrier: u32,
    pub knowledge: Knowledge,
    last_warp_barrier: u32,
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

    /// Whether an access by this block's thread at this time is ordered before what the lane does now.
    #[inline(always)]
    pub fn follows(&self, lane: usize, block: u32, thread: u16, time: u32) -> bool {
        if block == self.block {
            if time < self.last_barrier || thread == self.thread(lane) {
                return true;
            }
            let met = |meetings: &[[u32; 32]; 32]| time < meetings[lane][usize::from(thread % 32)];
            if thread / 32 == self.warp && (time < self.last_warp_barrier || self.meetings.as_deref().is_some_and(met))
            {
                return true;
            }
        }
        self.knowledge.acquired.knows(block, thread, time)
    }

    pub fn meet(&mut self, lanes: u32, alive: u32, now: u32) {
        if lanes == alive {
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
        let mut clock = self.knowledge.acquired.clone();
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

    pub fn fence(&mut self, lanes: u32, alive: u32, now: u32, scope: Scope) {
        let covered = self.snapshot(lanes, alive, now);
        let Knowledge { fenced_for_block, fenced_for_device, .. } = &mut self.knowledge;
        if scope == Scope::Block { fenced_for_block } else { fenced_for_device }.join(&covered);
    }
}
