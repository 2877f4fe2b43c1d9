//! A set-associative cache of 128-byte lines with four sectors each, which evicts the least recently used.

use lltm_protocol::LINE_BYTES;

const WAYS: usize = 8;

#[derive(Clone, Copy, Default)]
pub struct Way {
    line: u64,
    /// Those that are there, or on their way.
    pub sectors: u8,
    /// When the last of them arrives.
    pub filled_at: f64,
}

pub struct Cache {
    /// Each has its most recently used way first.
    sets: Vec<[Way; WAYS]>,
}

impl Cache {
    pub fn new(bytes: u64) -> Self {
        Self { sets: vec![[Way::default(); WAYS]; (bytes as usize / LINE_BYTES as usize / WAYS).max(1)] }
    }

    /// The line's way, which has no sectors if the line was not there.
    pub fn touch(&mut self, line: u64) -> &mut Way {
        // Cards hash the address too, so that strides do not crowd into one set.
        let hash = line.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32;
        let index = (hash * self.sets.len() as u64) >> 32;
        let set = &mut self.sets[index as usize];
        let found = set.iter().position(|way| way.line == line);
        set[..=found.unwrap_or(WAYS - 1)].rotate_right(1);
        if found.is_none() {
            set[0] = Way { line, ..Way::default() };
        }
        &mut set[0]
    }

    pub fn clear(&mut self) {
        self.sets.fill([Way::default(); WAYS]);
    }
}
