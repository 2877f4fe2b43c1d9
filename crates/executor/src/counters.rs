//! Counts what each operation does, by the rules of Nsight Compute's Profiling Guide, and sums that by source line.

use std::collections::BTreeMap;

use crate::{
    Counters, Kernel, KernelProfile, LineProfile,
    checks::{Access, Site},
    lanes::each_lane,
};

const SECTOR_BYTES: u64 = 32;
const BANKS: u64 = 32;
const BANK_BYTES: u64 = 4;

/// One set of counters for each operation.
pub struct Tally(pub Vec<Counters>);

impl Tally {
    pub fn count_global(&mut self, site: &Site, addresses: &[u64; 32], lanes: u32) {
        let counters = &mut self.0[site.pc];
        let distinct = distinct(addresses, lanes);
        let sectors = distinct.chunk_by(|a, b| a / SECTOR_BYTES == b / SECTOR_BYTES).count() as u64;
        counters.global_requests += 1;
        counters.global_sectors += sectors;
        counters.written_global_sectors += if site.access == Access::Read { 0 } else { sectors };
        counters.ideal_global_sectors += (distinct.len() as u64 * u64::from(site.bytes)).div_ceil(SECTOR_BYTES);
    }

    pub fn count_shared(&mut self, site: &Site, addresses: &[u64; 32], lanes: u32) {
        let counters = &mut self.0[site.pc];
        let distinct = distinct(addresses, lanes);
        let mut words_in_bank = [0; BANKS as usize];
        for same_word in distinct.chunk_by(|a, b| a / BANK_BYTES == b / BANK_BYTES) {
            for word in (same_word[0] / BANK_BYTES..).take(u64::from(site.bytes).div_ceil(BANK_BYTES) as usize) {
                words_in_bank[(word % BANKS) as usize] += 1;
            }
        }
        counters.shared_wavefronts += words_in_bank.into_iter().max().unwrap_or(0);
        counters.ideal_shared_wavefronts +=
            (distinct.len() as u64 * u64::from(site.bytes)).div_ceil(BANKS * BANK_BYTES);
    }

    pub fn profile(&self, kernel: &Kernel) -> KernelProfile {
        let mut total = Counters::default();
        let mut lines = BTreeMap::<_, Counters>::new();
        for (pc, &counters) in self.0.iter().enumerate().filter(|(_, counters)| counters.instructions > 0) {
            total += counters;
            *lines.entry(kernel.lines(pc)[0]).or_default() += counters;
        }
        let lines = lines.into_iter().map(|((file, line), counters)| LineProfile { file: file.into(), line, counters });
        KernelProfile { name: kernel.name().into(), launches: 1, counters: total, lines: lines.collect() }
    }
}

/// In order. Accesses are aligned to their size, so those at different addresses share no byte.
fn distinct(addresses: &[u64; 32], lanes: u32) -> Vec<u64> {
    let mut found: Vec<u64> = each_lane(lanes).map(|lane| addresses[lane]).collect();
    found.sort_unstable();
    found.dedup();
    found
}
