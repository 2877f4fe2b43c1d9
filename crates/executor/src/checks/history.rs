//! Finds races from the history of each line of memory. Lanes run in step here, so it goes by what orders two
//! accesses and not by which came first.
//!
//! This is happens-before detection after FastTrack (Flanagan and Freund, PLDI 2009), with scopes and barriers as in
//! BARRACUDA (Eizenberg et al., PLDI 2017). A record is dropped only when a later one would conflict with all that it
//! would, so no number of readers hides a race.
//!
//! As in PTX's memory model, an access is *strong* if it is atomic, volatile or has a scope, and otherwise *plain*.
//! Two accesses to the same bytes conflict if one writes, neither is ordered before the other, and they are not both
//! strong with scopes that include each other's thread.

use std::cmp::Reverse;

use super::{Access, Cache, Clock, Engine, Queue, Run, Scope, Site, WarpOrder, clock::LaneClocks};
use crate::lanes::each_lane;

/// The time of a `cp.async` that has not been waited for.
pub const PENDING: u32 = u32::MAX;
/// A shorter history is not worth compacting.
const CROWDED: usize = 64;

/// What one warp, or one queue, did to a line at one site.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Record {
    pub bytes: u128,
    /// 0 for several blocks that have ended.
    pub block: u32,
    pub time: u32,
    /// Or the queue.
    lanes: u32,
    /// The site, the warp and the flags. They share a word, so that two records fit a cache line.
    packed: u32,
}

impl Record {
    const WRITES: u32 = 1;
    const STRONG: u32 = 2;
    const BROADCAST: u32 = 4;
    const QUEUED: u32 = 8;
    /// Those bytes had been read for it, so another write of the same value is a lost update.
    const UPDATES: u32 = 16;
    const WARP_SHIFT: u32 = 5;
    const SITE_SHIFT: u32 = 10;

    /// With no bytes or lanes yet.
    #[inline(always)]
    pub fn new(order: &WarpOrder, time: u32, site: usize, access: Access, is_strong: bool) -> Self {
        let flags = u32::from(access != Access::Read) * Self::WRITES + u32::from(is_strong) * Self::STRONG;
        let packed = (site as u32) << Self::SITE_SHIFT | u32::from(order.warp) << Self::WARP_SHIFT | flags;
        Self { bytes: 0, block: order.block, time, lanes: 0, packed }
    }

    #[inline(always)]
    pub fn of(self, run: Run) -> Self {
        let packed = self.packed | (u32::from(run.is_broadcast) * Self::BROADCAST);
        Self { bytes: run.bytes, lanes: run.lanes, packed, ..self }
    }

    #[inline(always)]
    fn has(self, flag: u32) -> bool {
        self.packed & flag != 0
    }

    pub fn site(self) -> usize {
        (self.packed >> Self::SITE_SHIFT) as usize
    }

    pub fn warp(self) -> u16 {
        (self.packed >> Self::WARP_SHIFT) as u16 % 32
    }

    pub fn writes(self) -> bool {
        self.has(Self::WRITES)
    }

    pub fn is_strong(self) -> bool {
        self.has(Self::STRONG)
    }

    pub fn is_update(self) -> bool {
        self.has(Self::UPDATES)
    }

    pub fn queue(self) -> Option<Queue> {
        self.has(Self::QUEUED).then_some(Queue(self.lanes))
    }

    #[inline(always)]
    fn is_plain_write(self) -> bool {
        self.packed & (Self::WRITES | Self::STRONG) == Self::WRITES
    }

    #[inline(always)]
    fn is_plain_read(self) -> bool {
        !self.has(Self::WRITES | Self::STRONG | Self::QUEUED)
    }

    #[inline(always)]
    fn is_by(self, order: &WarpOrder) -> bool {
        self.block == order.block && self.warp() == order.warp && !self.has(Self::QUEUED)
    }

    /// The lanes that touched this byte, and all their bytes. A queue counts as lane 0.
    fn piece_at(self, byte: u32) -> (u32, u128) {
        if self.has(Self::BROADCAST | Self::QUEUED) {
            return (if self.has(Self::QUEUED) { 1 } else { self.lanes }, self.bytes);
        }
        let width = self.bytes.count_ones() / self.lanes.count_ones();
        let rank = (self.bytes & ((1 << byte) - 1)).count_ones() / width;
        let lane = each_lane(self.lanes).nth(rank as usize).unwrap_or(0);
        (1 << lane, u128::MAX >> (u128::BITS - width) << (byte - byte % width))
    }

    /// Without the lanes whose bytes are all among these.
    fn without(mut self, covered: u128) -> Self {
        let whole = self;
        let mut overlap = self.bytes & covered;
        while overlap != 0 {
            let (lanes, bytes) = whole.piece_at(overlap.trailing_zeros());
            overlap &= !bytes;
            if whole.has(Self::BROADCAST | Self::QUEUED) {
                self.bytes &= !covered;
            } else if bytes & !covered == 0 {
                self.bytes &= !bytes;
                self.lanes &= !lanes;
            }
        }
        self
    }
}

/// Why two accesses are not known to be ordered.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    Unordered,
    /// The later thread has seen the earlier one's flag, and has not acquired it.
    Observed,
    /// The same, by counting after a fence of its own.
    Counted,
    /// A read through the read-only cache follows a write.
    ReadOnlyCache,
    /// The async proxy reads what no `fence.proxy.async` has shown it.
    NoProxyFence,
}

#[derive(Debug, Clone, Copy)]
pub struct Conflict {
    pub line: u64,
    /// Within the line.
    pub bytes: u128,
    pub lane: usize,
    pub earlier: Record,
    pub earlier_lane: usize,
    pub cause: Cause,
}

/// The warp that is making an access.
pub struct Judge<'a> {
    pub order: &'a WarpOrder,
    pub sites: &'a [Site],
    pub conflicts: &'a mut Vec<Conflict>,
    pub is_global: bool,
    /// For the async proxy's reads of shared memory: the writes that a proxy fence has covered.
    pub proxy_fenced: Option<&'a Clock>,
    /// For asynchronous work: the block and the queue whose wait ends it.
    pub queue: Option<(u32, Queue)>,
}

impl Judge<'_> {
    /// Whether a write may have been computed from this read. Triton moves values between threads on their way back to
    /// global memory. A shared array is filled anew after each barrier.
    #[inline(always)]
    fn may_update(&self, read: Record) -> bool {
        let order = self.order;
        match self.is_global {
            true => read.block == order.block,
            false => read.is_by(order) && read.time >= order.last_barrier.max(order.last_warp_barrier),
        }
    }

    /// For accesses that share a byte, and of which one writes.
    #[inline(always)]
    fn compare(&mut self, line: u64, earlier: Record, new: Record, others: &[Record]) {
        let is_special = earlier.has(Record::QUEUED)
            || self.proxy_fenced.is_some()
            || (!new.writes() && self.sites[new.site()].cache == Cache::ReadOnly);
        if is_special || !self.is_plainly_ordered(earlier, new) {
            self.compare_lanes(line, earlier, new, others);
        }
    }

    #[inline(always)]
    fn is_plainly_ordered(&self, earlier: Record, new: Record) -> bool {
        let has_same_lanes = || {
            (earlier.lanes, earlier.bytes) == (new.lanes, new.bytes)
                && (earlier.packed | new.packed) & Record::BROADCAST == 0
                && earlier.is_by(self.order)
                && earlier.time != PENDING
        };
        self.order.follows_warp(earlier.block, earlier.warp(), earlier.time) || has_same_lanes()
    }

    #[inline(never)]
    fn compare_lanes(&mut self, line: u64, earlier: Record, new: Record, others: &[Record]) {
        let order = self.order;
        let [earlier_site, site] = [earlier, new].map(|record| &self.sites[record.site()]);
        let reaches = |site: &Site| site.scope != Some(Scope::Block) || earlier.block == new.block;
        if earlier.is_strong() && new.is_strong() && reaches(earlier_site) && reaches(site) {
            return;
        }
        let is_stale = site.cache == Cache::ReadOnly && !new.writes();
        let Record { block, time, .. } = earlier;
        let knows_all = |clock: &Clock| match earlier.queue() {
            Some(queue) => clock.knows_queue(block, queue, time),
            None => clock.knows_warp(block, earlier.warp(), time),
        };
        let follows_all = match earlier.queue() {
            Some(_) => knows_all(&order.knowledge.acquired.common),
            None => order.follows_warp(block, earlier.warp(), time),
        };
        let is_generic = matches!(earlier_site.engine, Engine::Lanes | Engine::Matrix);
        let unfenced = self.proxy_fenced.filter(|fenced| is_generic && !knows_all(fenced));
        if follows_all && !is_stale && unfenced.is_none() {
            return;
        }
        let mut overlap = earlier.bytes & new.bytes;
        while overlap != 0 {
            let byte = overlap.trailing_zeros();
            let (lanes, own_bytes) = new.piece_at(byte);
            let (earlier_lanes, earlier_bytes) = earlier.piece_at(byte);
            let bytes = own_bytes & earlier_bytes;
            overlap &= !bytes;
            for lane in each_lane(lanes) {
                let cause = |earlier_lane: usize| {
                    let thread = 32 * earlier.warp() + earlier_lane as u16;
                    let knows = |clock: &Clock| match earlier.queue() {
                        Some(queue) => clock.knows_queue(block, queue, time),
                        None => clock.knows_thread(block, thread, time),
                    };
                    let is_in = |clocks: &LaneClocks| clocks.holds_for(lane, knows);
                    let follows = follows_all
                        || match earlier.queue() {
                            Some(_) => is_in(&order.knowledge.acquired),
                            None => time != PENDING && order.follows_thread(lane, block, thread, time),
                        };
                    match follows {
                        _ if is_stale => Some(Cause::ReadOnlyCache),
                        true => unfenced.filter(|fenced| !knows(fenced)).map(|_| Cause::NoProxyFence),
                        false if self.read_together(earlier, lane, byte, others) => None,
                        false if self.has_observed(earlier, lane, byte, others) => None,
                        false if is_in(&order.knowledge.counted) => Some(Cause::Counted),
                        false if is_in(&order.knowledge.observed) => Some(Cause::Observed),
                        false => Some(Cause::Unordered),
                    }
                };
                if let Some((earlier_lane, cause)) =
                    each_lane(earlier_lanes).find_map(|lane| Some((lane, cause(lane)?)))
                {
                    self.conflicts.push(Conflict { line, bytes, lane, earlier, earlier_lane, cause });
                }
            }
        }
    }

    /// A strong write comes before all that follows a strong read of it, as when the last block resets its counter.
    fn has_observed(&self, earlier: Record, lane: usize, byte: u32, others: &[Record]) -> bool {
        let is_observer = |other: &Record| {
            let follows = |own: usize| {
                self.order.follows_warp(other.block, other.warp(), other.time)
                    || self.order.follows_thread(lane, other.block, 32 * other.warp() + own as u16, other.time)
            };
            other.is_strong()
                && other.block != earlier.block
                && other.time >= earlier.time
                && other.bytes >> byte & 1 != 0
                && self.sites[other.site()].access != Access::Write
                && each_lane(other.piece_at(byte).0).any(follows)
        };
        earlier.writes() && earlier.is_strong() && others.iter().rev().any(is_observer)
    }

    /// Lanes that read a byte in one instruction get one value, so any of them may then overwrite it.
    fn read_together(&self, earlier: Record, lane: usize, byte: u32, others: &[Record]) -> bool {
        let is_twin = |other: &Record| {
            (other.site(), other.time) == (earlier.site(), earlier.time)
                && other.is_by(self.order)
                && other.bytes >> byte & 1 != 0
                && other.piece_at(byte).0 >> lane & 1 != 0
        };
        !earlier.writes() && earlier.is_by(self.order) && others.iter().any(is_twin)
    }
}

/// The accesses to one line that a later one can still race with.
#[derive(Default, Clone)]
pub struct History {
    /// Plain writes come first, since they are all that most reads need to see.
    records: Vec<Record>,
    plain_writes: u16,
    /// What the other records may include.
    has_plain_read: bool,
    has_strong_write: bool,
    has_block_scope: bool,
}

impl History {
    pub fn clear(&mut self) {
        self.records.clear();
        *self = Self { records: std::mem::take(&mut self.records), ..Self::default() };
    }

    /// What it takes beside itself, with the allocator's overhead.
    #[inline(always)]
    pub fn heap_bytes(&self) -> usize {
        self.records.capacity() * size_of::<Record>() + 16 * usize::from(self.records.capacity() > 0)
    }

    /// Tells the judge of the conflicts, and keeps the record.
    #[inline(always)]
    pub fn add(&mut self, line: u64, mut new: Record, judge: &mut Judge) {
        let has_block_scope = new.is_strong() && judge.sites[new.site()].scope == Some(Scope::Block);
        let meets_all = match (new.writes(), new.is_strong()) {
            (false, false) => self.has_strong_write,
            (true, false) => true,
            (writes, true) => has_block_scope || self.has_block_scope || (writes && self.has_plain_read),
        };
        let known = judge.conflicts.len();
        let met = if meets_all { &self.records[..] } else { &self.records[..self.plain_writes.into()] };
        for &earlier in met {
            if earlier.bytes & new.bytes != 0 && (earlier.packed | new.packed) & Record::WRITES != 0 {
                judge.compare(line, earlier, new, met);
                if !earlier.writes() && judge.may_update(earlier) {
                    new.packed |= Record::UPDATES;
                }
            }
        }
        if let Some((block, queue)) = judge.queue {
            new = Record { block, lanes: queue.0, packed: new.packed | Record::QUEUED, ..new };
        }
        if new.is_plain_write() {
            return self.add_plain_write(new, judge.conflicts.len() > known);
        }
        self.has_plain_read |= !new.is_strong();
        self.has_strong_write |= new.writes();
        self.has_block_scope |= has_block_scope;
        match self.records.last_mut() {
            Some(last) if *last == (Record { time: last.time, ..new }) => last.time = new.time,
            _ => self.push(new, judge.order),
        }
    }

    #[inline(always)]
    fn push(&mut self, new: Record, order: &WarpOrder) {
        if self.records.len() == self.records.capacity() {
            self.make_room(order);
        }
        self.records.push(new);
    }

    /// After a conflict, what it overwrote is trimmed, so that one slip is not reported again at each later access.
    fn add_plain_write(&mut self, new: Record, has_conflicted: bool) {
        if has_conflicted {
            self.records.iter_mut().for_each(|record| *record = record.without(new.bytes));
        }
        // An older write by the same lanes to the same bytes is among those that are covered.
        self.records.retain(|record| record.bytes & !new.bytes != 0);
        let writes = self.records.iter().take_while(|record| record.is_plain_write()).count();
        if self.records.len() == writes {
            (self.has_plain_read, self.has_strong_write, self.has_block_scope) = (false, false, false);
        }
        if self.records.len() == self.records.capacity() {
            self.records.reserve_exact(self.records.len().max(1));
        }
        self.records.push(new);
        let last = self.records.len() - 1;
        self.records.swap(writes, last);
        self.plain_writes = writes as u16 + 1;
        if writes >= 8 * CROWDED {
            self.drop_overwritten();
        }
    }

    /// Keeps only the newest write of each byte. Each was ordered after the older ones, or was reported.
    #[cold]
    fn drop_overwritten(&mut self) {
        self.records[..self.plain_writes.into()].sort_by_key(|record| (Reverse(record.block), Reverse(record.time)));
        let mut newer = 0;
        self.records.retain(|record| {
            let is_visible = record.bytes & !newer != 0;
            newer |= if record.is_plain_write() { record.bytes } else { 0 };
            is_visible || !record.is_plain_write()
        });
        self.count_writes();
    }

    fn count_writes(&mut self) {
        self.plain_writes = self.records.iter().take_while(|record| record.is_plain_write()).count() as u16;
    }

    #[inline(never)]
    fn make_room(&mut self, order: &WarpOrder) {
        let before = self.records.len();
        if before >= CROWDED {
            let is_own_read = |record: &Record| record.is_plain_read() && record.block == order.block;
            let recent = self.records.iter().filter(|record| is_own_read(record) && record.time >= order.last_barrier);
            let read_again = recent.fold(0, |bytes, record| bytes | record.bytes);
            let is_superseded = |record: &Record| {
                is_own_read(record) && record.time < order.last_barrier && record.bytes & !read_again == 0
            };
            self.records.retain(|record| !is_superseded(record));
        }
        if before >= CROWDED && 4 * self.records.len() > 3 * before {
            // The site may differ, but not the flags or the warp.
            let key =
                |record: &Record| (record.block, record.packed % (1 << Record::SITE_SHIFT), record.lanes, record.bytes);
            self.records[self.plain_writes.into()..]
                .sort_unstable_by_key(|record| (key(record), Reverse(record.time), record.packed));
            self.records.dedup_by(|next, kept| !next.is_plain_write() && key(next) == key(kept));
        }
        self.records.reserve_exact(self.records.len().max(1));
    }

    /// Ends the `cp.async` of this warp to these bytes.
    pub fn land(&mut self, bytes: u128, order: &WarpOrder, now: u32) {
        for index in 0..self.plain_writes.into() {
            let record = self.records[index];
            if record.time != PENDING || record.bytes & bytes == 0 || !record.is_by(order) {
                continue;
            }
            let rest = record.without(bytes);
            self.records[index] = Record { time: now, ..record.without(rest.bytes) };
            if rest.bytes != 0 {
                self.records.insert(self.plain_writes.into(), rest);
                self.plain_writes += 1;
            }
        }
        if self.records.iter().any(|record| record.bytes == 0) {
            self.records.retain(|record| record.bytes != 0);
            self.count_writes();
        }
    }

    /// Nothing can be ordered after the blocks so far, so it no longer matters which of them made an access.
    pub(super) fn merge_if_longer_than(&mut self, most: usize) {
        if self.records.len() <= most {
            return;
        }
        for record in &mut self.records {
            let kept = u32::MAX << Record::SITE_SHIFT | Record::WRITES | Record::STRONG | Record::UPDATES;
            *record =
                Record { block: 0, time: 0, lanes: 1, packed: record.packed & kept | Record::BROADCAST, ..*record };
        }
        self.records.sort_unstable_by_key(|record| (!record.is_plain_write(), record.packed));
        self.records.dedup_by(|next, kept| {
            kept.bytes |= if next.packed == kept.packed { next.bytes } else { 0 };
            next.packed == kept.packed
        });
        self.records.shrink_to_fit();
        self.count_writes();
    }
}
