//! Closes pinned and managed pages to the host while the device may still be using them.

use std::ops::Range;

use lltm_protocol::{Access, ByteSet, LINE_BYTES};
use rustix::mm::{MprotectFlags, mprotect};

use crate::{heap::Block, mapping::page_bytes, signals};

/// Each run of pages is a mapping to the kernel, which limits their number.
const MOST_RUNS: usize = 64;

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Level {
    Open,
    ReadOnly,
    Closed,
}

impl Level {
    fn during(access: Access) -> Self {
        if access == Access::Read { Self::ReadOnly } else { Self::Closed }
    }

    fn apply(self, pages: Range<u64>) {
        let access = match self {
            Self::Open => MprotectFlags::READ | MprotectFlags::WRITE,
            Self::ReadOnly => MprotectFlags::READ,
            Self::Closed => MprotectFlags::empty(),
        };
        let bytes = (pages.end - pages.start) * page_bytes();
        // SAFETY: the pages are the host's view of a block. The emulator works on the other view.
        let _ = unsafe { mprotect((pages.start * page_bytes()) as _, bytes as usize, access) };
    }
}

/// Opens a page whose block keeps no record of it.
pub fn open_stray(address: u64) {
    let page = address / page_bytes();
    Level::Open.apply(page..page + 1);
}

/// The pages to close for these bytes. A system call fails on a closed page, so those that hold other bytes too are
/// taken only if there is no other.
pub fn chosen_for(bytes: &ByteSet, block: Block) -> Vec<Range<u64>> {
    let mut counts: Vec<(u64, u64)> = Vec::new();
    let size = page_bytes();
    for (line, mask) in bytes.lines() {
        let page = (line * LINE_BYTES) >> size.trailing_zeros();
        match counts.last_mut() {
            Some((last, count)) if *last == page => *count += u64::from(mask.count_ones()),
            _ => counts.push((page, mask.count_ones().into())),
        }
    }
    let is_whole = |&(page, count): &(u64, u64)| count >= size.min(block.end().saturating_sub(page * size));
    if counts.iter().any(is_whole) {
        counts.retain(is_whole);
    }
    let runs = counts.chunk_by(|before, after| before.0 + 1 == after.0);
    runs.map(|run| run[0].0..run[0].0 + run.len() as u64).take(MOST_RUNS).collect()
}

/// The protection of one block's pages.
pub struct Pages {
    first: u64,
    levels: Vec<Level>,
}

impl Pages {
    pub fn new(block: Block) -> Self {
        let count = block.bytes.div_ceil(page_bytes());
        Self { first: block.start / page_bytes(), levels: vec![Level::Open; count as usize] }
    }

    fn indices(&self, pages: &Range<u64>) -> Range<usize> {
        (pages.start - self.first) as usize..((pages.end - self.first) as usize).min(self.levels.len())
    }

    /// Gives each page of the range the level that `wanted` makes of its index and its present one.
    fn change(&mut self, indices: Range<usize>, wanted: impl Fn(usize, Level) -> Level) {
        let mut index = indices.start;
        while index < indices.end {
            let start = index;
            let level = wanted(index, self.levels[index]);
            while index < indices.end && self.levels[index] != level && wanted(index, self.levels[index]) == level {
                self.levels[index] = level;
                index += 1;
            }
            if index > start {
                level.apply(self.first + start as u64..self.first + index as u64);
            } else {
                index += 1;
            }
        }
    }

    pub fn close(&mut self, runs: &[Range<u64>], access: Access) {
        signals::install();
        let least = Level::during(access);
        for run in runs {
            self.change(self.indices(run), |_, level| if level < least { least } else { level });
        }
    }

    /// Opens every page as far as these accesses allow.
    pub fn keep_closed<'a>(&mut self, pending: impl IntoIterator<Item = (&'a [Range<u64>], Access)>) {
        let mut needed = vec![Level::Open; self.levels.len()];
        for (runs, access) in pending {
            for run in runs {
                let levels = needed[self.indices(run)].iter_mut();
                levels.filter(|level| **level != Level::Closed).for_each(|level| *level = Level::during(access));
            }
        }
        self.change(0..needed.len(), |index, level| if needed[index] < level { needed[index] } else { level });
    }

    /// The least access that the page at this address refuses.
    pub fn refused_access(&self, address: u64) -> Access {
        let level = self.levels[(address / page_bytes() - self.first) as usize];
        if level == Level::ReadOnly { Access::Write } else { Access::Read }
    }

    pub fn open(&mut self, address: u64) {
        self.levels[(address / page_bytes() - self.first) as usize] = Level::Open;
        open_stray(address);
    }
}
