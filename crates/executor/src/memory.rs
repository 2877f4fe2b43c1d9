//! What global memory exists, and which of it has been written.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

use lltm_protocol::{ByteSet, LINE_BYTES, line_masks};

/// So many freed allocations are remembered, to tell a use after free from any other bad address.
const MOST_FREED: usize = 256;

/// What an allocation holds at first, and what may be done with it.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Contents {
    /// Reading a byte before it is written is a fault.
    Uninitialised,
    /// Every byte counts as written.
    Initialised,
    /// A write is a fault.
    ReadOnly,
    /// Addresses with no memory behind them: loads give zero, and stores are dropped.
    Sparse,
}

/// Gives the place in the program, such as `main.cu:12`. It is called only for a report.
pub type Caller = Arc<dyn Fn() -> Option<String> + Send + Sync>;

/// A range of memory that kernels may use.
pub struct Allocation {
    /// Its first address, as kernels know it.
    pub start: u64,
    /// Where its bytes lie in this process. It equals `start` modulo [`LINE_BYTES`].
    pub host: u64,
    /// Its size.
    pub bytes: u64,
    /// What a report calls it, as in "past the end of a tensor".
    pub name: String,
    /// What it held at first.
    pub contents: Contents,
    /// Where it was allocated.
    pub allocated_at: Option<Caller>,
    wholly_written: AtomicBool,
    /// A bit for each byte, from the start of its first line.
    written: OnceLock<Box<[[AtomicU64; 2]]>>,
}

impl Allocation {
    /// One whose bytes lie at `start`, unless `host` is changed.
    ///
    /// # Safety
    /// Unless it is sparse, the memory at `host` must stay mapped, and writable if it is not read-only, for as long as
    /// a launch may run with a [`Memory`] that holds it.
    pub unsafe fn new(start: u64, bytes: u64, name: impl Into<String>, contents: Contents) -> Self {
        Self {
            start,
            host: start,
            bytes,
            name: name.into(),
            contents,
            allocated_at: None,
            wholly_written: AtomicBool::new(contents != Contents::Uninitialised),
            written: OnceLock::new(),
        }
    }

    /// The address after its last byte.
    pub fn end(&self) -> u64 {
        self.start + self.bytes
    }

    /// The numbers of the lines that it touches.
    pub(crate) fn lines(&self) -> Range<u64> {
        self.start / LINE_BYTES..self.end().div_ceil(LINE_BYTES)
    }

    fn clamp(&self, addresses: &Range<u64>) -> Range<u64> {
        addresses.start.max(self.start)..addresses.end.min(self.end())
    }

    pub(crate) fn is_wholly_written(&self) -> bool {
        self.wholly_written.load(Relaxed)
    }

    fn bits(&self, line: u64) -> &[AtomicU64; 2] {
        let bits = self.written.get_or_init(|| self.lines().map(|_| Default::default()).collect());
        &bits[(line - self.lines().start) as usize]
    }

    /// The mask of this line's bytes that have been written.
    #[inline]
    pub(crate) fn written_in(&self, line: u64) -> u128 {
        if self.is_wholly_written() {
            return u128::MAX;
        }
        let [low, high] = self.bits(line);
        u128::from(high.load(Relaxed)) << 64 | u128::from(low.load(Relaxed))
    }

    #[inline]
    pub(crate) fn mark_line(&self, line: u64, mask: u128) {
        if !self.is_wholly_written() {
            for (word, mask) in self.bits(line).iter().zip([mask as u64, (mask >> 64) as u64]) {
                if mask & !word.load(Relaxed) != 0 {
                    word.fetch_or(mask, Relaxed);
                }
            }
        }
    }

    /// No launch may be running on it.
    pub(crate) fn unmark_line(&self, line: u64, mask: u128) {
        if mask == 0 || self.contents != Contents::Uninitialised {
            return;
        }
        if self.wholly_written.swap(false, Relaxed) {
            self.lines().flat_map(|line| self.bits(line)).for_each(|word| word.store(u64::MAX, Relaxed));
        }
        for (word, mask) in self.bits(line).iter().zip([mask as u64, (mask >> 64) as u64]) {
            word.fetch_and(!mask, Relaxed);
        }
    }

    pub(crate) fn mark_written(&self, addresses: Range<u64>) {
        if addresses.start <= self.start && addresses.end >= self.end() {
            self.wholly_written.store(true, Relaxed);
        } else if !self.is_wholly_written() {
            line_masks(self.clamp(&addresses)).for_each(|(line, mask)| self.mark_line(line, mask));
        }
    }
}

/// The allocations at one moment. A clone is cheap, and shares the record of what has been written.
///
/// Work that runs later than it was submitted needs a clone from when it was: libtorch frees a tensor as soon as its
/// last kernel is queued.
#[derive(Clone, Default)]
pub struct Memory {
    /// By address.
    live: Arc<Vec<Arc<Allocation>>>,
    freed: Arc<Vec<Arc<Allocation>>>,
    /// The memory of the other devices, by their numbers, so that a report can say whose an address is.
    pub foreign: Vec<(usize, Memory)>,
}

impl Memory {
    /// Adds an allocation, which must overlap no other.
    pub fn insert(&mut self, allocation: impl Into<Arc<Allocation>>) {
        let allocation = allocation.into();
        let index = self.live.partition_point(|known| known.start < allocation.start);
        Arc::make_mut(&mut self.live).insert(index, allocation);
    }

    /// Forgets the allocation that starts here, as when an allocator takes it over to hand out in parts.
    pub fn remove(&mut self, start: u64) -> Option<Arc<Allocation>> {
        let index = self.live.binary_search_by_key(&start, |known| known.start).ok()?;
        Some(Arc::make_mut(&mut self.live).remove(index))
    }

    /// Returns whether an allocation started here.
    pub fn free(&mut self, start: u64) -> bool {
        self.remove(start).map(|allocation| self.count_as_freed(allocation)).is_some()
    }

    fn remove_overlapping(&mut self, allocation: &Allocation) {
        while let Some(start) = self.overlapping(allocation.start..allocation.end()).first().map(|newer| newer.start) {
            self.remove(start);
        }
    }

    /// Makes a freed allocation live again, in place of any newer ones at its addresses.
    pub fn revive(&mut self, allocation: Arc<Allocation>) {
        self.remove_overlapping(&allocation);
        self.insert(allocation);
    }

    /// Makes its addresses freed ones, even if newer allocations have them now, as for a graph that outlives it.
    pub fn count_as_freed(&mut self, allocation: Arc<Allocation>) {
        self.remove_overlapping(&allocation);
        let freed = Arc::make_mut(&mut self.freed);
        freed.drain(..freed.len().saturating_sub(MOST_FREED - 1));
        freed.push(allocation);
    }

    /// The live allocations that hold any of these addresses.
    pub fn overlapping(&self, addresses: Range<u64>) -> &[Arc<Allocation>] {
        let first = self.live.partition_point(|known| known.end() <= addresses.start);
        let rest = &self.live[first..];
        &rest[..rest.partition_point(|known| known.start < addresses.end)]
    }

    /// For what a copy, a fill or one of libtorch's operations has written.
    pub fn mark_written(&self, start: u64, bytes: u64) {
        let addresses = start..start.saturating_add(bytes);
        self.overlapping(addresses.clone()).iter().for_each(|allocation| allocation.mark_written(addresses.clone()));
    }

    /// For what a copy has filled with bytes that were never written.
    pub fn mark_unwritten(&self, addresses: Range<u64>) {
        for allocation in self.overlapping(addresses.clone()) {
            line_masks(allocation.clamp(&addresses)).for_each(|(line, mask)| allocation.unmark_line(line, mask));
        }
    }

    /// Those of the addresses that lie in an allocation, and that nothing has written.
    pub fn unwritten(&self, addresses: Range<u64>) -> ByteSet {
        let mut found = ByteSet::default();
        for allocation in self.overlapping(addresses.clone()).iter().filter(|found| !found.is_wholly_written()) {
            for (line, mask) in line_masks(allocation.clamp(&addresses)) {
                found.push_line(line, mask & !allocation.written_in(line));
            }
        }
        found
    }

    /// Those that have not been freed, by address.
    pub fn live(&self) -> &[Arc<Allocation>] {
        &self.live
    }

    /// The latest freed allocation that held this address.
    pub(crate) fn freed_at(&self, address: u64) -> Option<&Arc<Allocation>> {
        self.freed.iter().rev().find(|freed| (freed.start..freed.end()).contains(&address))
    }
}
