//! Values that a card could give any bits: those of a racy read, or of memory that nothing has written.
//!
//! As in MemorySanitizer (Stepanov and Serebryany, CGO 2015), making one is no fault. Using it is.

use std::{collections::HashMap, ops::Range};

use lltm_protocol::{LINE_BYTES, line_masks};

/// Which bytes of a value are poisoned, and by what.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Taint {
    pub bytes: u8,
    /// Whether they have only been moved, as a struct's padding is.
    pub is_verbatim: bool,
    /// An index into the cluster's origins.
    pub origin: u16,
}

impl Taint {
    pub fn is_clean(self) -> bool {
        self.bytes == 0
    }

    /// That of a value which is computed from this one.
    pub fn spread(self, bytes: u8) -> Self {
        if self.is_clean() { self } else { Self { bytes, is_verbatim: false, ..self } }
    }

    pub fn union(self, other: Self) -> Self {
        match (self.is_clean(), other.is_clean()) {
            (true, _) => other,
            (_, true) => self,
            _ => Self { bytes: self.bytes | other.bytes, is_verbatim: self.is_verbatim && other.is_verbatim, ..self },
        }
    }

    /// Of `count` bytes from the byte `first` on, moved down.
    pub fn part(self, first: u32, count: u32) -> Self {
        Self { bytes: self.bytes >> first & (u8::MAX >> (8 - count)), ..self }
    }

    pub fn moved_up(self, bytes: u32) -> Self {
        Self { bytes: self.bytes << bytes, ..self }
    }
}

/// Which bytes of shared or local memory hold a proper value.
#[derive(Default)]
pub struct Definedness {
    /// A mask for each line.
    pub defined: Vec<u128>,
    /// By offset, what was stored in the others. A byte that is not here has never been written.
    carried: HashMap<u64, Taint>,
}

impl Definedness {
    pub fn reset(&mut self, bytes: usize) {
        self.defined.clear();
        self.defined.resize(bytes.div_ceil(LINE_BYTES as usize), 0);
        self.carried.clear();
    }

    pub fn is_defined(&self, offsets: Range<u64>) -> bool {
        line_masks(offsets).all(|(line, mask)| mask & !self.defined[line as usize] == 0)
    }

    pub fn define(&mut self, offsets: Range<u64>) {
        line_masks(offsets).for_each(|(line, mask)| self.defined[line as usize] |= mask);
    }

    pub fn carried_at(&self, offset: u64) -> Option<Taint> {
        self.carried.get(&offset).copied()
    }

    /// With no taint, the byte counts as never written.
    pub fn spoil(&mut self, offset: u64, taint: Option<Taint>) {
        self.defined[(offset / LINE_BYTES) as usize] &= !(1 << (offset % LINE_BYTES));
        match taint {
            Some(taint) => self.carried.insert(offset, taint),
            None => self.carried.remove(&offset),
        };
    }

    /// The ranges must not overlap.
    pub fn copy(&mut self, from: Range<u64>, to: u64) {
        self.define(to..to + (from.end - from.start));
        if !self.is_defined(from.clone()) {
            for (source, target) in from.zip(to..) {
                if !self.is_defined(source..source + 1) {
                    self.spoil(target, self.carried_at(source));
                }
            }
        }
    }
}
