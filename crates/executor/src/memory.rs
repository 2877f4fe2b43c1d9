//! What global memory exists, and which of it has been written. Device memory is host memory.

use std::{
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
};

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

/// A range of memory that kernels may use.
#[derive(Debug)]
pub struct Allocation {
    /// Its first address.
    pub start: u64,
    /// Its size.
    pub bytes: u64,
    /// What a report calls it, as in "past the end of a tensor".
    pub name: String,
    /// What it held at first.
    pub contents: Contents,
    wholly_written: AtomicBool,
    /// A bit for each byte.
    written: OnceLock<Box<[AtomicU64]>>,
}

impl Allocation {
    /// # Safety
    /// Unless it is sparse, the memory must stay mapped, and writable if it is not read-only, for as long as a
    /// launch may run with a [`Memory`] that holds it.
    pub unsafe fn new(start: u64, bytes: u64, name: impl Into<String>, contents: Contents) -> Self {
        let wholly_written = AtomicBool::new(contents != Contents::Uninitialised);
        Self { start, bytes, name: name.into(), contents, wholly_written, written: OnceLock::new() }
    }

    /// The address after its last byte.
    pub fn end(&self) -> u64 {
        self.start + self.bytes
    }

    pub(crate) fn is_wholly_written(&self) -> bool {
        self.wholly_written.load(Relaxed)
    }

    pub(crate) fn mark_written(&self, offsets: Range<u64>) {
        if offsets == (0..self.bytes) {
            self.wholly_written.store(true, Relaxed);
        } else if !self.is_wholly_written() {
            let bits = self.written.get_or_init(|| (0..self.bytes.div_ceil(64)).map(|_| AtomicU64::new(0)).collect());
            for (word, mask) in bit_masks(offsets) {
                bits[word].fetch_or(mask, Relaxed);
            }
        }
    }

    pub(crate) fn first_unwritten(&self, offsets: Range<u64>) -> Option<u64> {
        if self.is_wholly_written() {
            return None;
        }
        let Some(bits) = self.written.get() else { return Some(offsets.start) };
        bit_masks(offsets).find_map(|(word, mask)| {
            let missing = mask & !bits[word].load(Relaxed);
            (missing != 0).then(|| 64 * word as u64 + u64::from(missing.trailing_zeros()))
        })
    }
}

/// Each word of a bitmap that the range touches, with the range's bits in it.
fn bit_masks(bits: Range<u64>) -> impl Iterator<Item = (usize, u64)> {
    (bits.start / 64..bits.end.div_ceil(64)).map(move |word| {
        let low = bits.start.max(64 * word) - 64 * word;
        let high = bits.end.min(64 * word + 64) - 64 * word;
        (word as usize, ((1u128 << high) - (1u128 << low)) as u64)
    })
}

/// The allocations at one moment. A clone is cheap, and shares the record of what has been written.
///
/// Work that runs later than it was submitted needs a clone from when it was: libtorch frees a tensor as soon as its
/// last kernel is queued.
#[derive(Debug, Clone, Default)]
pub struct Memory {
    /// By address.
    live: Arc<Vec<Arc<Allocation>>>,
    freed: Arc<Vec<Arc<Allocation>>>,
}

impl Memory {
    /// Adds an allocation, which must overlap no other.
    pub fn insert(&mut self, allocation: Allocation) {
        let index = self.live.partition_point(|known| known.start < allocation.start);
        Arc::make_mut(&mut self.live).insert(index, Arc::new(allocation));
    }

    /// Forgets the allocation that starts here, as when an allocator takes it over to hand out in parts.
    pub fn remove(&mut self, start: u64) -> Option<Arc<Allocation>> {
        let index = self.live.binary_search_by_key(&start, |known| known.start).ok()?;
        Some(Arc::make_mut(&mut self.live).remove(index))
    }

    /// Returns whether an allocation started here.
    pub fn free(&mut self, start: u64) -> bool {
        let Some(allocation) = self.remove(start) else { return false };
        let freed = Arc::make_mut(&mut self.freed);
        freed.drain(..freed.len().saturating_sub(MOST_FREED - 1));
        freed.push(allocation);
        true
    }

    /// For what a copy, a fill or one of libtorch's operations has written.
    pub fn mark_written(&self, start: u64, bytes: u64) {
        let end = start.saturating_add(bytes);
        let first = self.live.partition_point(|known| known.end() <= start);
        for allocation in self.live[first..].iter().take_while(|known| known.start < end) {
            let offset = |address: u64| address.clamp(allocation.start, allocation.end()) - allocation.start;
            allocation.mark_written(offset(start)..offset(end));
        }
    }

    /// Those that have not been freed, by address.
    pub fn live(&self) -> &[Arc<Allocation>] {
        &self.live
    }

    /// The latest freed allocation that held this address.
    pub(crate) fn freed_at(&self, address: u64) -> Option<&Allocation> {
        self.freed.iter().rev().map(|freed| &**freed).find(|freed| (freed.start..freed.end()).contains(&address))
    }
}
