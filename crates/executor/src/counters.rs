//! Counts what each operation does, by the rules of Nsight Compute's Profiling Guide, and sums that by source line.

use std::collections::BTreeMap;

use crate::{
    Counters, Kernel, KernelProfile, LineProfile,
    checks::{Access, Engine, Site},
    execute::Program,
    lanes::each_lane,
};

const SECTOR_BYTES: u64 = 32;
const BANKS: u64 = 32;
const BANK_BYTES: u64 = 4;

pub struct Tally {
    /// For each operation.
    pub counters: Vec<Counters>,
    /// For each site. Its next access mostly has the same pattern at another place.
    last: Vec<Pattern>,
}

#[derive(Clone, Default)]
struct Pattern {
    /// From the start of the sector, or of the bank's word, that the first lane touches.
    offsets: [u64; 32],
    lanes: u32,
    cost: Cost,
}

/// In sectors or in wavefronts.
#[derive(Clone, Copy, Default)]
struct Cost {
    actual: u64,
    ideal: u64,
}

impl Tally {
    pub fn new(program: &Program) -> Self {
        Self {
            counters: vec![Counters::default(); program.operations.len()],
            last: vec![Pattern::default(); 2 * program.sites.len()],
        }
    }

    /// Adds its counts to the total, and starts again from zero.
    pub fn move_into(&mut self, total: &mut Self) {
        total.counters.iter_mut().zip(&mut self.counters).for_each(|(total, own)| *total += std::mem::take(own));
    }

    #[inline(always)]
    pub fn count_operation(&mut self, pc: usize, lanes: u32) {
        let counters = &mut self.counters[pc];
        counters.instructions += 1;
        counters.thread_instructions += if lanes == u32::MAX { 32 } else { lanes.count_ones().into() };
    }

    #[inline(always)]
    fn cost(
        &mut self,
        index: usize,
        unit: u64,
        addresses: &[u64; 32],
        lanes: u32,
        find: impl FnOnce() -> Cost,
    ) -> Cost {
        let base = addresses[lanes.trailing_zeros() as usize % 32] / unit * unit;
        let last = &mut self.last[index];
        let mut difference = u64::from(last.lanes ^ lanes);
        for (offset, address) in last.offsets.iter().zip(addresses) {
            difference |= offset ^ address.wrapping_sub(base);
        }
        if difference != 0 {
            *last = Pattern { offsets: addresses.map(|address| address.wrapping_sub(base)), lanes, cost: find() };
        }
        last.cost
    }

    #[inline(always)]
    pub fn count_global(&mut self, index: usize, site: &Site, addresses: &[u64; 32], lanes: u32) {
        let Cost { actual, ideal } =
            self.cost(2 * index, SECTOR_BYTES, addresses, lanes, || sectors(site, addresses, lanes));
        self.count_sectors(site, actual, ideal);
    }

    pub fn count_sectors(&mut self, site: &Site, sectors: u64, ideal: u64) {
        let counters = &mut self.counters[site.pc];
        counters.global_requests += 1;
        counters.global_sectors += sectors;
        counters.written_global_sectors += if site.access == Access::Read { 0 } else { sectors };
        counters.ideal_global_sectors += ideal;
    }

    #[inline(always)]
    pub fn count_shared(&mut self, index: usize, site: &Site, addresses: &[u64; 32], lanes: u32) {
        let cost = self.cost(2 * index + 1, BANK_BYTES, addresses, lanes, || wavefronts(site, addresses, lanes));
        let counters = &mut self.counters[site.pc];
        counters.shared_wavefronts += cost.actual;
        counters.ideal_shared_wavefronts += cost.ideal;
    }

    pub fn profile(&self, kernel: &Kernel) -> KernelProfile {
        let mut total = Counters::default();
        let mut lines = BTreeMap::<_, Counters>::new();
        for (pc, &counters) in self.counters.iter().enumerate().filter(|(_, counters)| counters.instructions > 0) {
            total += counters;
            *lines.entry(kernel.lines(pc)[0]).or_default() += counters;
        }
        let lines = lines.into_iter().map(|((file, line), counters)| LineProfile { file: file.into(), line, counters });
        KernelProfile { name: kernel.name().into(), launches: 1, counters: total, lines: lines.collect() }
    }
}

/// The lanes' addresses in units of this size, in order.
fn sorted(addresses: &[u64; 32], lanes: u32, unit: u64) -> Vec<u64> {
    let mut found: Vec<u64> = each_lane(lanes).map(|lane| addresses[lane] / unit).collect();
    found.sort_unstable();
    found
}

/// Accesses are aligned to their size, so those at different addresses share no byte.
#[inline(never)]
fn sectors(site: &Site, addresses: &[u64; 32], lanes: u32) -> Cost {
    let mut distinct = sorted(addresses, lanes, 1);
    distinct.dedup();
    Cost {
        actual: distinct.chunk_by(|a, b| a / SECTOR_BYTES == b / SECTOR_BYTES).count() as u64,
        ideal: (distinct.len() as u64 * u64::from(site.bytes)).div_ceil(SECTOR_BYTES),
    }
}

/// Shared memory serves 8-byte accesses by half warps and 16-byte ones by quarter warps. Two such phases become one
/// where each lane shares its address with its neighbour, or with the lane after that.
#[inline(never)]
fn wavefronts(site: &Site, addresses: &[u64; 32], lanes: u32) -> Cost {
    let mut cost = Cost::default();
    if site.merged_bytes == 0 {
        return cost;
    }
    let words = u64::from(site.merged_bytes).div_ceil(BANK_BYTES);
    let is_paired = |distance: usize| {
        each_lane(lanes)
            .all(|lane| lanes >> (lane ^ distance) & 1 == 0 || addresses[lane] == addresses[lane ^ distance])
    };
    let merges = site.engine == Engine::Lanes && site.access == Access::Read && (is_paired(1) || is_paired(2));
    let lanes_in_phase = ((32 / words as u32) << u32::from(merges)).min(32);
    for first in (0..32).step_by(lanes_in_phase as usize) {
        let mut starts = sorted(addresses, lanes & u32::MAX >> (32 - lanes_in_phase) << first, BANK_BYTES);
        // Atomic updates of one word take turns.
        if site.access != Access::Atomic {
            starts.dedup();
        }
        let mut words_in_bank = [0; BANKS as usize];
        for word in starts.iter().flat_map(|&start| start..start + words) {
            words_in_bank[(word % BANKS) as usize] += 1;
        }
        cost.actual += words_in_bank.into_iter().max().unwrap_or(0);
        cost.ideal += u64::from(!starts.is_empty());
    }
    cost
}
