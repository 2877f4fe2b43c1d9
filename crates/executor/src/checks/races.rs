//! Finds races from the history of each piece of memory. Lanes run in step here, so it goes by what orders two
//! accesses and not by which came first.

use std::collections::HashMap;

use super::{Clock, WarpOrder};
use crate::{
    execute::{Access, Program, Scope, Site, each_lane},
    ptx::Space,
};

const PAGE_HISTORIES: usize = 512;
/// Past this, more of global memory gets no history.
const MOST_HISTORY_BYTES: usize = 768 << 20;
/// The time of an asynchronous copy that has not been waited for.
const PENDING: u32 = u32::MAX;

#[derive(Clone, Copy, Default)]
struct Record {
    /// 0 for no access.
    block: u32,
    time: u32,
    /// The thread in 10 bits, then whether it is an atomic or volatile write, then the site.
    packed: u32,
}

impl Record {
    const STRONG_WRITE: u32 = 1 << 10;

    fn thread(self) -> u16 {
        (self.packed % Self::STRONG_WRITE) as u16
    }

    fn is_strong_write(self) -> bool {
        self.packed & Self::STRONG_WRITE != 0
    }

    fn site(self) -> usize {
        (self.packed >> 11) as usize
    }
}

#[derive(Clone, Copy, Default)]
struct History {
    plain_write: Record,
    /// Two are kept, so that a thread's own read cannot hide another's.
    read: Record,
    read_or_strong_write: Record,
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
    pub fn new(program: &Program) -> Self {
        Self {
            now: 0,
            sites: program.sites.clone(),
            replicates_work: program.replicates_work,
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

    /// Judges and records the lanes' accesses at these offsets. Histories from blocks before `first_block` are those
    /// of shared memory's earlier owners. Gives the first lane that is at fault.
    #[inline(always)]
    pub fn check(
        &mut self,
        shadow: &mut Shadow,
        (site_index, is_strong): (usize, bool),
        (offsets, lanes): (&[u64; 32], u32),
        (order, first_block): (&WarpOrder, u32),
    ) -> Option<(usize, Finding)> {
        let site = self.sites[site_index];
        let is_strong_write = is_strong && site.access != Access::Read;
        let packed = (site_index as u32) << 11 | if is_strong_write { Record::STRONG_WRITE } else { 0 };
        let (count, is_shared) = ((site.bytes >> shadow.shift).max(1) as usize, shadow.is_shared);
        let mut first_finding = None;
        for lane in each_lane(lanes) {
            let first = (offsets[lane] >> shadow.shift) as usize;
            let page = &mut shadow.pages[first / PAGE_HISTORIES];
            if page.is_none() {
                *page = self.new_page(is_shared);
            }
            let Some(page) = page else { continue };
            let record = Record { block: order.block, time: self.now, packed: packed | u32::from(order.thread(lane)) };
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
                    let (block, thread, site) = (plain_write.block, plain_write.thread(), plain_write.site());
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
        let (sites, same_block) =
            ([earlier, later].map(|record| self.sites[record.site()]), earlier.block == later.block);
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
        let (first, count) = ((offset >> shadow.shift) as usize, (bytes >> shadow.shift).max(1) as usize);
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
