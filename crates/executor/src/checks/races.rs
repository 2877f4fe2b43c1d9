//! Finds races from the history of each piece of memory. Lanes run in step here, so it goes by what orders two
//! accesses and not by which came first.
//!
//! This is happens-before detection after FastTrack (Flanagan and Freund, PLDI 2009). A history holds an access as
//! an epoch, which is one thread and one time, and the accessing warp's clock says whether that epoch is ordered
//! before it. Scopes and barriers follow BARRACUDA (Eizenberg et al., PLDI 2017). Where FastTrack grows a vector clock
//! for concurrent reads, this keeps two of them. That can miss a race with a third reader, and never makes one up.
//!
//! As in PTX's memory model, an access is *strong* if it is atomic, volatile or has a scope, and otherwise *plain*.
//! Two accesses to the same bytes race if one writes, neither is ordered before the other, and they are not both
//! strong with scopes that include each other's thread.

use std::collections::HashMap;

use super::{Access, Clock, Scope, Site, WarpOrder};
use crate::{lanes::each_lane, ptx::Space};

const PAGE_HISTORIES: usize = 512;
/// Past this, more of global memory gets no history.
const MOST_HISTORY_BYTES: usize = 768 << 20;
/// The time of an asynchronous copy that has not been waited for.
const PENDING: u32 = u32::MAX;

/// One earlier access: its epoch, and where in the program it was made.
#[derive(Clone, Copy, Default)]
struct Record {
    /// 0 for no access.
    block: u32,
    time: u32,
    accessor: Accessor,
}

/// A thread, whether its access was a strong write, and a site. They share a word, as each history holds three.
#[derive(Clone, Copy, Default)]
struct Accessor(u32);

impl Accessor {
    /// A block has at most 1,024 threads.
    const THREAD_BITS: u32 = 10;
    const STRONG_WRITE: u32 = 1 << Self::THREAD_BITS;
    const SITE_SHIFT: u32 = Self::THREAD_BITS + 1;

    /// For thread 0.
    fn new(site: usize, is_strong_write: bool) -> Self {
        Self((site as u32) << Self::SITE_SHIFT | if is_strong_write { Self::STRONG_WRITE } else { 0 })
    }

    fn with_thread(self, thread: u16) -> Self {
        Self(self.0 | u32::from(thread))
    }
}

impl Record {
    fn thread(self) -> u16 {
        (self.accessor.0 % (1 << Accessor::THREAD_BITS)) as u16
    }

    fn is_strong_write(self) -> bool {
        self.accessor.0 & Accessor::STRONG_WRITE != 0
    }

    fn site(self) -> usize {
        (self.accessor.0 >> Accessor::SITE_SHIFT) as usize
    }
}

/// The accesses to one piece of memory since its last plain write, and that write.
#[derive(Clone, Copy, Default)]
struct History {
    plain_write: Record,
    /// Two are kept, so that a thread's own read cannot hide another's.
    read: Record,
    read_or_strong_write: Record,
}

/// What some lanes of one warp do at one site, within one [`Shadow`].
pub struct WarpAccess<'a> {
    /// Its index among the program's.
    pub site: usize,
    pub is_strong: bool,
    /// For each lane, in bytes from the start of the shadow.
    pub offsets: &'a [u64; 32],
    /// The mask of those that take part.
    pub lanes: u32,
    pub order: &'a WarpOrder,
    /// Records of earlier blocks do not count. They are those of shared memory's earlier owners.
    pub first_block: u32,
}

/// The histories of one range of memory, a page at a time.
pub struct Shadow {
    /// A history covers `1 << shift` bytes, which no access to this memory is narrower than.
    shift: u32,
    is_shared: bool,
    pages: Vec<Option<Box<[History; PAGE_HISTORIES]>>>,
}

impl Shadow {
    pub fn new(bytes: u64, narrowest_access: u32, is_shared: bool) -> Self {
        let shift = narrowest_access.ilog2();
        Self { shift, is_shared, pages: vec![None; (bytes >> shift) as usize / PAGE_HISTORIES + 1] }
    }
}

pub enum Finding {
    Uninitialised,
    Race { block: u32, thread: u16, site: usize },
    UnfinishedCopy { block: u32, thread: u16, site: usize },
}

pub struct Races {
    now: u32,
    sites: Vec<Site>,
    replicates_work: bool,
    /// What writes have released at a host address: to the device, or to one block.
    released: HashMap<(u64, Option<u32>), Clock>,
    history_bytes: usize,
    pub ran_out_of_memory: bool,
}

impl Races {
    pub fn new(sites: &[Site], replicates_work: bool) -> Self {
        Self {
            now: 0,
            sites: sites.to_vec(),
            replicates_work,
            released: HashMap::new(),
            history_bytes: 0,
            ran_out_of_memory: false,
        }
    }

    /// A time after that of every access so far.
    pub fn tick(&mut self) -> u32 {
        self.now = (self.now + 1).min(PENDING - 1);
        self.now
    }

    /// Judges and records the lanes' accesses. Gives the first lane that is at fault.
    #[inline(always)]
    pub fn check(&mut self, shadow: &mut Shadow, access: WarpAccess) -> Option<(usize, Finding)> {
        let WarpAccess { site: site_index, is_strong, offsets, lanes, order, first_block } = access;
        let site = self.sites[site_index];
        let is_strong_write = is_strong && site.access != Access::Read;
        let accessor = Accessor::new(site_index, is_strong_write);
        let count = (site.bytes >> shadow.shift).max(1) as usize;
        let is_shared = shadow.is_shared;
        let mut first_finding = None;
        for lane in each_lane(lanes) {
            let first = (offsets[lane] >> shadow.shift) as usize;
            let page = &mut shadow.pages[first / PAGE_HISTORIES];
            if page.is_none() {
                *page = self.new_page(is_shared);
            }
            let Some(page) = page else { continue };
            let record =
                Record { block: order.block, time: self.now, accessor: accessor.with_thread(order.thread(lane)) };
            let is_ordered = |earlier: Record| {
                earlier.block < first_block || order.follows(lane, earlier.block, earlier.thread(), earlier.time)
            };
            let race =
                |earlier| if is_ordered(earlier) { None } else { self.judge_unordered(earlier, record, is_strong) };
            for history in &mut page[first % PAGE_HISTORIES..][..count] {
                let History { plain_write, read, read_or_strong_write: other } = *history;
                let has_strong_write = other.is_strong_write() && other.block >= first_block;
                let mut finding = if plain_write.block < first_block {
                    (is_shared && site.access != Access::Write && !has_strong_write).then_some(Finding::Uninitialised)
                } else if plain_write.time == PENDING {
                    let block = plain_write.block;
                    let thread = plain_write.thread();
                    let site = plain_write.site();
                    Some(Finding::UnfinishedCopy { block, thread, site })
                } else {
                    race(plain_write)
                };
                if site.access != Access::Read {
                    finding = finding.or_else(|| race(read)).or_else(|| race(other));
                    match is_strong_write {
                        true => history.read_or_strong_write = record,
                        false => *history = History { plain_write: record, ..History::default() },
                    }
                } else if has_strong_write {
                    finding = finding.or_else(|| race(other));
                    history.read = if is_ordered(read) { record } else { read };
                } else if is_ordered(read) {
                    history.read = record;
                } else {
                    history.read_or_strong_write = record;
                }
                if let Some(finding) = finding {
                    first_finding.get_or_insert((lane, finding));
                }
            }
        }
        first_finding
    }

    #[cold]
    fn new_page(&mut self, is_shared: bool) -> Option<Box<[History; PAGE_HISTORIES]>> {
        self.history_bytes += size_of::<[History; PAGE_HISTORIES]>();
        let fits = is_shared || self.history_bytes <= MOST_HISTORY_BYTES;
        self.ran_out_of_memory |= !fits;
        fits.then(|| Box::new([History::default(); PAGE_HISTORIES]))
    }

    /// Two accesses with nothing between them are no race if each is atomic or volatile for the other's thread.
    fn judge_unordered(&self, earlier: Record, later: Record, later_is_strong: bool) -> Option<Finding> {
        let sites = [earlier, later].map(|record| self.sites[record.site()]);
        let same_block = earlier.block == later.block;
        let reaches = |site: Site| site.scope.is_some_and(|scope| same_block || scope == Scope::Device);
        // Triton gives spare threads copies of other threads' elements, and drops what they make of them.
        let are_writes = sites.iter().all(|site| site.access == Access::Write);
        let is_repeat = self.replicates_work && same_block && (are_writes || sites[1].space != Space::Shared);
        if is_repeat || (later_is_strong && sites.into_iter().all(reaches)) {
            return None;
        }
        Some(Finding::Race { block: earlier.block, thread: earlier.thread(), site: earlier.site() })
    }

    /// Marks a write that has been checked as still under way, or as done now.
    pub fn set_pending(&self, shadow: &mut Shadow, offset: u64, bytes: u32, is_pending: bool) {
        let first = (offset >> shadow.shift) as usize;
        let count = (bytes >> shadow.shift).max(1) as usize;
        if let Some(page) = &mut shadow.pages[first / PAGE_HISTORIES] {
            for history in &mut page[first % PAGE_HISTORIES..][..count] {
                history.plain_write.time = if is_pending { PENDING } else { self.now };
            }
        }
    }

    /// An atomic or volatile write passes on what fences have covered.
    pub fn release(&mut self, address: u64, order: &WarpOrder) {
        let knowledge = &order.knowledge;
        for (audience, clock) in
            [(None, &knowledge.fenced_for_device), (Some(order.block), &knowledge.fenced_for_block)]
        {
            if !clock.is_empty() {
                self.released.entry((address, audience)).or_default().join(clock);
            }
        }
    }

    /// Any atomic or volatile read acquires. CUDA's own examples leave out the reader's fence.
    pub fn acquire(&self, address: u64, order: &mut WarpOrder) {
        for audience in [None, Some(order.block)].into_iter().filter(|_| !self.released.is_empty()) {
            self.released.get(&(address, audience)).inspect(|clock| order.knowledge.acquired.join(clock));
        }
    }
}
