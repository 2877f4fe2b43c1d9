//! The fetching of machine code that is too long for a multiprocessor's cache of instructions.

use lltm_protocol::LINE_BYTES;

use crate::{cache::Cache, hardware::Hardware};

const INSTRUCTION_BYTES: usize = 16;
const INSTRUCTIONS_IN_A_LINE: usize = LINE_BYTES as usize / INSTRUCTION_BYTES;
/// Assumed: the lines that are asked for ahead of a warp.
const PREFETCHED_LINES: f64 = 8.0;

pub struct Fetcher {
    cache: Cache,
    latency: f64,
}

impl Fetcher {
    /// None for code that fits, which is taken to be there from the launch before.
    pub fn new(hardware: &Hardware, instructions: usize) -> Option<Self> {
        let bytes = hardware.multiprocessor.instruction_cache_bytes;
        let fits = (instructions * INSTRUCTION_BYTES) as u64 <= bytes;
        (!fits).then(|| Self { cache: Cache::new(bytes), latency: hardware.l2_latency })
    }

    /// When the instruction after `last` is there. `entered_at` is when the warp came to its present line.
    pub fn fetch(&mut self, last: usize, next: usize, now: f64, entered_at: &mut f64) -> f64 {
        let [last, next] = [last, next].map(|place| (place / INSTRUCTIONS_IN_A_LINE) as u64);
        if next == last {
            return now;
        }
        let way = self.cache.touch(next);
        if way.sectors == 0 {
            let is_prefetched = next > last && ((next - last) as f64) < PREFETCHED_LINES;
            way.sectors = u8::MAX;
            way.filled_at =
                if is_prefetched { *entered_at + self.latency / PREFETCHED_LINES } else { now + self.latency };
        }
        *entered_at = now.max(way.filled_at);
        *entered_at
    }
}
