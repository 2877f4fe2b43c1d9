//! Counts what each operation does, by the rules of Nsight Compute's Profiling Guide.

use lltm_protocol::trace::{Role, SECTOR_BYTES, Tracing};

use crate::{
    Counters,
    checks::{Access, Engine, Site},
    execute::Program,
    lanes::each_lane,
};

const BANKS: u64 = 32;
const BANK_BYTES: u64 = 4;

pub struct Tally {
    /// For each operation.
    pub counters: Vec<Counters>,
    /// For each site. Its next access mostly has the same pattern at another place.
    last: Vec<Pattern>,
    /// For each site, the bytes a lane of its access to shared memory. ptxas widens one access to do its neighbours'.
    shared_widths: Vec<u32>,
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
pub struct Cost {
    pub actual: u64,
    ideal: u64,
}

impl Tally {
    pub fn new(program: &Program, tracing: &Tracing) -> Self {
        let width = |site: &Site| {
            let origin = &program.origins[site.pc];
            let is_plain = origin.is_in_kernels_module && matches!(origin.role, Role::Load(_) | Role::Store(_));
            *tracing.shared_widths.get(&origin.ptx_line).filter(|_| is_plain).unwrap_or(&site.bytes)
        };
        Self {
            shared_widths: program.sites.iter().map(width).collect(),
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
        let base = addresses[lanes.trailing_zeros() as usize % 32] & !(unit - 1);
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

    /// Returns the wavefronts.
    #[inline(always)]
    pub fn count_shared(&mut self, index: usize, site: &Site, addresses: &[u64; 32], lanes: u32) -> u64 {
        let width = self.shared_widths[index];
        let unit = BANK_BYTES.max(width.into());
        let cost = self.cost(2 * index + 1, unit, addresses, lanes, || wavefronts(site, width, addresses, lanes));
        let counters = &mut self.counters[site.pc];
        counters.shared_wavefronts += cost.actual;
        counters.ideal_shared_wavefronts += cost.ideal;
        cost.actual
    }
}

/// The lanes' addresses in order, each once.
pub struct Distinct {
    addresses: [u64; 32],
    count: usize,
}

impl Distinct {
    /// Each is rounded down to a multiple of `unit`, a power of two.
    pub fn new(addresses: &[u64; 32], lanes: u32, unit: u64) -> Self {
        let mut found = Self { addresses: [0; 32], count: 0 };
        let mut is_sorted = true;
        let mut last = None;
        // Lanes mostly ascend or repeat, which needs no sort.
        for address in each_lane(lanes).map(|lane| addresses[lane] & !(unit - 1)) {
            is_sorted &= last <= Some(address);
            found.addresses[found.count % 32] = address;
            found.count += usize::from(last.replace(address) != Some(address));
        }
        if is_sorted {
            return found;
        }
        found.addresses[..found.count].sort_unstable();
        Self::new(&found.addresses, u32::MAX >> (32 - found.count), unit)
    }

    pub fn as_slice(&self) -> &[u64] {
        &self.addresses[..self.count]
    }
}

/// Accesses are aligned to their size, so those at different addresses share no byte.
#[inline(never)]
fn sectors(site: &Site, addresses: &[u64; 32], lanes: u32) -> Cost {
    let distinct = Distinct::new(addresses, lanes, 1);
    let distinct = distinct.as_slice();
    Cost {
        actual: distinct.chunk_by(|a, b| a / SECTOR_BYTES == b / SECTOR_BYTES).count() as u64,
        ideal: (distinct.len() as u64 * u64::from(site.bytes)).div_ceil(SECTOR_BYTES),
    }
}

/// Shared memory serves 8-byte accesses by half warps and 16-byte ones by quarter warps. Two such phases become one
/// where each lane shares its address with its neighbour, or with the lane after that.
#[inline(never)]
pub fn wavefronts(site: &Site, width: u32, addresses: &[u64; 32], lanes: u32) -> Cost {
    let mut cost = Cost::default();
    let words = u64::from(width).div_ceil(BANK_BYTES);
    let is_paired = |distance: usize| {
        each_lane(lanes)
            .all(|lane| lanes >> (lane ^ distance) & 1 == 0 || addresses[lane] == addresses[lane ^ distance])
    };
    let merges =
        site.engine == Engine::Lanes && site.access == Access::Read && words > 1 && (is_paired(1) || is_paired(2));
    let lanes_in_phase = ((32 / words as u32) << u32::from(merges)).min(32);
    for first in (0..32).step_by(lanes_in_phase as usize) {
        let phase = lanes & u32::MAX >> (32 - lanes_in_phase) << first;
        let mut words_in_bank = [0; BANKS as usize];
        let mut take = |address: u64| {
            let first = address / BANK_BYTES;
            (first..first + words).for_each(|word| words_in_bank[(word % BANKS) as usize] += 1);
        };
        if site.access == Access::Atomic {
            // Updates of one word take turns.
            each_lane(phase).for_each(|lane| take(addresses[lane]));
        } else {
            Distinct::new(addresses, phase, BANK_BYTES).as_slice().iter().for_each(|&address| take(address));
        }
        cost.actual += u64::from(words_in_bank.into_iter().fold(0u8, u8::max));
        cost.ideal += u64::from(phase != 0);
    }
    cost
}
