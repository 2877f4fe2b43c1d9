//! The accesses to each block that the host has not waited for. They are kept by address, so a tensor meets those
//! of the tensors that had its memory before.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    ops::Range,
    sync::{Arc, Mutex, Weak},
};

use lltm_executor::Allocation;
use lltm_protocol::{Access, ByteSet, Fault, Touched};

use super::{
    Clock, Timeline,
    pages::{self, Pages},
    report,
};
use crate::{
    caller,
    heap::{Block, Kind, heap},
    journal, lock,
    work::{Label, Turn},
};

/// A new record replaces those that it covers among so many of the latest.
const SEARCHED_FOR_COVERED: usize = 16;
/// The key of module variables, which are not all known as blocks.
const VARIABLES: u64 = 0;

/// What a kernel has told other work.
#[derive(Clone, Copy, Default)]
pub struct Signals {
    pub has_released: bool,
    pub lets_next_kernel_start: bool,
}

#[derive(Clone)]
pub struct Record {
    pub touched: Touched,
    pub label: Arc<Label>,
    pub allocation: Weak<Allocation>,
    sequence: u64,
    signals: Signals,
    /// Those that are closed to the host on its account.
    pages: Vec<Range<u64>>,
}

/// One timeline's records, oldest first.
struct Lane {
    timeline: Arc<Timeline>,
    records: VecDeque<Record>,
}

#[derive(Default)]
struct BlockHistory {
    lanes: Vec<Lane>,
    pages: Option<Pages>,
}

struct History {
    blocks: BTreeMap<u64, BlockHistory>,
    /// The blocks that may have closed pages.
    guarded: BTreeSet<u64>,
}

static HISTORY: Mutex<History> = Mutex::new(History { blocks: BTreeMap::new(), guarded: BTreeSet::new() });

fn conflict(first: &Touched, second: &Touched) -> Option<u64> {
    let one_writes = first.access != Access::Read || second.access != Access::Read;
    (one_writes && !(first.is_strong && second.is_strong)).then(|| first.bytes.first_common(&second.bytes)).flatten()
}

fn is_flag(touched: &Touched) -> bool {
    touched.is_strong && touched.access != Access::Read
}

/// Whether everything that conflicts with the older access conflicts with the newer too.
fn replaces(newer: &Touched, older: &Touched) -> bool {
    let is_plain_write = newer.access == Access::Write && !newer.is_strong;
    (is_plain_write || (newer.access, newer.is_strong) == (older.access, older.is_strong))
        && newer.bytes.covers(&older.bytes)
}

impl BlockHistory {
    fn drop_known(&mut self) {
        self.lanes.retain_mut(|lane| {
            let known = lane.timeline.known();
            lane.records.drain(..lane.records.partition_point(|record| record.sequence <= known));
            !lane.records.is_empty()
        });
    }

    /// Adds the kernels that released a flag in these bytes, which the reader may have waited for by itself.
    fn add_releasers(&self, polled: &Touched, clock: &mut Clock) {
        for lane in &self.lanes {
            let raised = |record: &&Record| {
                record.signals.has_released
                    && is_flag(&record.touched)
                    && record.touched.bytes.first_common(&polled.bytes).is_some()
            };
            lane.records.iter().rfind(raised).inspect(|record| clock.raise(&lane.timeline, record.sequence));
        }
    }

    /// The latest race with each timeline.
    fn races(&self, turn: &Turn, touched: &Touched, clock: &Clock) -> Vec<Fault> {
        let stamp = turn.stamp;
        let race_with = |lane: &Lane| {
            let is_own = Arc::ptr_eq(&lane.timeline, &stamp.timeline);
            let reached = match is_own && touched.is_early && stamp.may_overlap {
                true => stamp.sequence.saturating_sub(2),
                false => clock.reached(&lane.timeline),
            };
            let unordered = lane.records.iter().rev().take_while(|record| record.sequence > reached);
            // After a kernel with no trigger, a launch starts once its blocks have ended. CUB's merge sort relies on that.
            let mut suspects = unordered.filter(|record| !is_own || record.signals.lets_next_kernel_start);
            let (record, address) = suspects.find_map(|record| Some((record, conflict(touched, &record.touched)?)))?;
            Some(report::race(turn, touched, record, &lane.timeline, address))
        };
        self.lanes.iter().filter_map(race_with).collect()
    }

    fn add(&mut self, timeline: &Arc<Timeline>, record: Record) {
        let index = self.lanes.iter().position(|lane| Arc::ptr_eq(&lane.timeline, timeline)).unwrap_or_else(|| {
            self.lanes.push(Lane { timeline: timeline.clone(), records: VecDeque::new() });
            self.lanes.len() - 1
        });
        let records = &mut self.lanes[index].records;
        for older in (records.len().saturating_sub(SEARCHED_FOR_COVERED)..records.len()).rev() {
            if replaces(&record.touched, &records[older].touched)
                && record.signals.has_released >= records[older].signals.has_released
            {
                records.remove(older);
            }
        }
        records.push_back(record);
    }
}

fn key_of(block: Option<Block>) -> u64 {
    block.filter(|block| block.kind != Kind::Variable).map_or(VARIABLES, |block| block.start)
}

/// Reports the operation's races, and keeps its accesses for the operations to come.
pub fn record(turn: &Turn, mut footprint: Vec<Touched>, signals: Signals) {
    footprint.retain(|touched| !touched.bytes.is_empty());
    let blocks: Vec<Option<Block>> = {
        let heap = heap();
        footprint.iter().map(|touched| heap.containing(touched.bytes.hull().start)).collect()
    };
    let places = || footprint.iter().zip(blocks.iter().copied());
    let has_told_host = signals.has_released
        && places().any(|(touched, block)| is_flag(touched) && block.is_some_and(|block| block.kind.is_host_visible()));
    let mut clock = turn.stamp.clock.clone();
    let mut races = Vec::new();
    let mut locked = lock(&HISTORY);
    let History { blocks: histories, guarded } = &mut *locked;
    for (polled, block) in places().filter(|(touched, _)| touched.is_strong && touched.access != Access::Write) {
        histories.entry(key_of(block)).or_default().add_releasers(polled, &mut clock);
    }
    for (touched, block) in places() {
        let history = histories.entry(key_of(block)).or_default();
        history.drop_known();
        races.extend(history.races(turn, touched, &clock));
    }
    for (touched, block) in footprint.into_iter().zip(blocks) {
        let history = histories.entry(key_of(block)).or_default();
        let mut closed = Vec::new();
        if let Some(block) = block.filter(|block| block.can_be_guarded() && !touched.is_strong && !has_told_host) {
            closed = pages::chosen_for(&touched.bytes, block);
            history.pages.get_or_insert_with(|| Pages::new(block)).close(&closed, touched.access);
            guarded.insert(block.start);
        }
        let allocation = turn.scene.allocation_at(touched.bytes.hull().start).map(Arc::downgrade).unwrap_or_default();
        let sequence = turn.stamp.sequence;
        let record = Record { touched, label: turn.label.clone(), allocation, sequence, signals, pages: closed };
        history.add(&turn.stamp.timeline, record);
    }
    drop(locked);
    races.iter().for_each(journal::report);
    // The host's polling of the flag cannot be seen.
    if has_told_host {
        super::learn(&turn.stamp.clock);
    }
}

/// Opens the pages of the operations that the host has waited for.
pub fn release_pages() {
    let History { blocks, guarded } = &mut *lock(&HISTORY);
    guarded.retain(|start| {
        let Some(history) = blocks.get_mut(start) else { return false };
        history.drop_known();
        let records = history.lanes.iter().flat_map(|lane| &lane.records);
        if let Some(pages) = &mut history.pages {
            pages.keep_closed(records.map(|record| (&record.pages[..], record.touched.access)));
        }
        !history.lanes.is_empty()
    });
}

/// For a block that has been freed.
pub fn forget(block: Block) {
    let history = lock(&HISTORY).blocks.remove(&block.start);
    if let Some(mut pages) = history.and_then(|history| history.pages) {
        pages.keep_closed([]);
    }
}

/// The host has met a closed page, which this opens. The access is None if the processor does not tell.
pub fn host_touched(address: u64, access: Option<Access>) {
    let (block, allocation) = {
        let heap = heap();
        (heap.containing(address), heap.allocation_at(address))
    };
    let mut locked = lock(&HISTORY);
    let history = block.and_then(|block| locked.blocks.get_mut(&block.start));
    let Some(BlockHistory { lanes, pages: Some(pages) }) = history else { return pages::open_stray(address) };
    let access = access.unwrap_or_else(|| pages.refused_access(address));
    let byte = ByteSet::from(address..address + 1);
    let race = lanes.iter().find_map(|lane| {
        let mut pending = lane.records.iter().rev().take_while(|record| record.sequence > lane.timeline.known());
        let record = pending.find(|record| {
            let one_writes = access != Access::Read || record.touched.access != Access::Read;
            one_writes && !record.pages.is_empty() && record.touched.bytes.covers(&byte)
        })?;
        Some((record.clone(), lane.timeline.clone()))
    });
    // One report is enough for a loop over the block.
    if race.is_some() {
        pages.keep_closed([]);
    }
    pages.open(address);
    drop(locked);
    if let Some((record, timeline)) = race {
        let place = caller::of_host_code();
        journal::report(&report::host_race(access, address, allocation.as_deref(), &record, &timeline, place));
    }
}
