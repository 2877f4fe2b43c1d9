//! Turns a warp's addresses into host pointers, checking and counting the access on the way.

use super::{
    address_space::{Class, LOCAL, SHARED, WIDEST_ACCESS},
    context::{Context, Step, Stop},
    decoder::Sum,
    program::{Access, Site},
    registers::{Width, each_lane, for_all_lanes, mask_where},
};
use crate::{Contents, FaultKind, checks::Finding, ptx::Space};

/// For each lane, a host address at which the site's access is valid. Lanes that take no part get a harmless one.
pub type Pointers = [u64; 32];

impl Context<'_, '_> {
    /// The generic address that each lane means.
    #[inline(always)]
    pub fn addresses(&self, Sum { base, offset }: Sum, space: Space) -> [u64; 32] {
        let registers = &self.warp.registers;
        let sums = if base.width == Width::Wide {
            let row = registers.row::<u64>(base);
            for_all_lanes(|lane| row[lane].wrapping_add(offset))
        } else {
            let row = registers.row::<u32>(base);
            for_all_lanes(|lane| row[lane].wrapping_add(offset as u32).into())
        };
        match space {
            Space::Shared => for_all_lanes(|lane| SHARED + u64::from(sums[lane] as u32)),
            Space::Local => for_all_lanes(|lane| LOCAL.wrapping_add(sums[lane])),
            _ => sums,
        }
    }

    pub fn locate(&mut self, site: usize, addresses: &[u64; 32], lanes: u32) -> Step<Pointers> {
        #[cfg(target_arch = "x86_64")]
        if super::program::has_avx2() {
            #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
            fn with_avx2(context: &mut Context, site: usize, addresses: &[u64; 32], lanes: u32) -> Step<Pointers> {
                context.locate_inline(site, addresses, lanes)
            }
            // SAFETY: the CPU has those features.
            return unsafe { with_avx2(self, site, addresses, lanes) };
        }
        self.locate_inline(site, addresses, lanes)
    }

    #[inline(always)]
    fn locate_inline(&mut self, site_index: usize, addresses: &[u64; 32], lanes: u32) -> Step<Pointers> {
        let site = &self.grid.kernel.program.sites[site_index];
        let space = &self.grid.space;
        let unused =
            if site.access == Access::Read { space.zeros.as_ptr() as u64 } else { space.discarded.as_ptr() as u64 };
        let (mut pointers, mut remaining) = ([unused; 32], lanes);
        let (mut global_lanes, mut shared_lanes) = (0, 0);
        while remaining != 0 {
            let first = remaining.trailing_zeros() as usize % 32;
            let mut index = self.grid.space.last_region[site_index];
            if !self.grid.space.regions[index].holds(addresses[first], site.bytes) {
                index = self.enter_region(site_index, addresses[first], first)?;
            }
            let region = &self.grid.space.regions[index];
            let (limit, low_bits) = (region.bytes - u64::from(site.bytes), u64::from(site.bytes) - 1);
            let offsets = for_all_lanes(|lane| addresses[lane].wrapping_sub(region.start));
            // Lanes mostly agree, and a reduction is cheaper than a mask. An offset below zero has the top bit set.
            let strays = (0..32).fold(0, |bits, lane| {
                bits | offsets[lane] | limit.wrapping_sub(offsets[lane]) | (addresses[lane] & low_bits).wrapping_neg()
            });
            let mut inside = remaining;
            if strays >> 63 != 0 {
                inside &= mask_where(|lane| offsets[lane] <= limit && addresses[lane] & low_bits == 0);
                if inside & 1 << first == 0 {
                    return Err(self.misaligned(site, addresses[first], first));
                }
            }
            remaining &= !inside;
            let (host, lane_stride) = match region.class {
                Class::Global | Class::Arguments => (region.host, 0),
                Class::Shared { rank, .. } => {
                    shared_lanes |= inside;
                    let block = &mut self.cluster.blocks[rank.unwrap_or(self.warp.rank)];
                    if block.barriers.live_warps == 0 {
                        let cause = format!("{} of {} of a block that has ended", site.access.name(), region.name);
                        return Err(self.fault(first, FaultKind::IllegalAddress, &cause));
                    }
                    (block.shared.as_mut_ptr() as u64 + region.host, 0)
                }
                Class::Local => (self.warp.stacks.as_mut_ptr() as u64, self.grid.space.stack_bytes),
            };
            global_lanes |= if region.class == Class::Global { inside } else { 0 };
            if region.contents == Contents::Sparse {
                continue;
            }
            pointers = for_all_lanes(|lane| match inside & 1 << lane {
                0 => pointers[lane],
                _ => host.wrapping_add(offsets[lane]).wrapping_add(u64::from(lane as u32 * lane_stride)),
            });
            if self.grid.races.is_some() || region.contents == Contents::Uninitialised {
                self.judge(site_index, index, &offsets, inside)?;
            }
        }
        self.grid.wrote_global_memory |= global_lanes != 0 && site.access == Access::Write;
        if let Some(tally) = &mut self.grid.tally {
            if global_lanes != 0 && site.space != Space::Constant {
                tally.count_global(site, addresses, global_lanes);
            }
            if shared_lanes != 0 {
                tally.count_shared(site, addresses, shared_lanes);
            }
        }
        if site.scope.is_some() {
            self.synchronise(site, &pointers, lanes);
        }
        Ok(pointers)
    }

    fn enter_region(&mut self, site_index: usize, address: u64, lane: usize) -> Step<usize> {
        let site = &self.grid.kernel.program.sites[site_index];
        let Some(index) = self.grid.space.find(address, site) else {
            let (kind, cause) = self.grid.space.explain(address, site);
            return Err(self.fault(lane, kind, &cause));
        };
        let region = &self.grid.space.regions[index];
        if region.contents == Contents::ReadOnly && site.access != Access::Read {
            let cause = format!("write to an input: byte {} of {}", address - region.start, region.name);
            return Err(self.fault(lane, FaultKind::IllegalAddress, &cause));
        }
        self.grid.space.last_region[site_index] = index;
        Ok(index)
    }

    fn misaligned(&self, site: &Site, address: u64, lane: usize) -> Stop {
        let (what, bytes, excess) = (site.access.name(), site.bytes, address % u64::from(site.bytes));
        let cause = format!(
            "misaligned access: this {what} needs a multiple of {bytes} bytes, and the address is {excess} past one"
        );
        self.fault(lane, FaultKind::Misaligned, &cause)
    }

    /// Keeps the record of what is written, and looks for races and for reads of what is not.
    #[inline(always)]
    fn judge(&mut self, site_index: usize, index: usize, offsets: &[u64; 32], lanes: u32) -> Step {
        let program = &self.grid.kernel.program;
        let (site, region) = (&program.sites[site_index], &mut self.grid.space.regions[index]);
        if let Some(allocation) = region.allocation.as_ref().filter(|allocation| !allocation.is_wholly_written()) {
            for lane in each_lane(lanes) {
                let range = offsets[lane]..offsets[lane] + u64::from(site.bytes);
                if site.access != Access::Write
                    && self.grid.races.is_some()
                    && let Some(byte) = allocation.first_unwritten(range.clone())
                {
                    let cause = format!("read of uninitialised global memory: byte {byte} of {}", region.name);
                    return Err(self.fault(lane, FaultKind::Uninitialised, &cause));
                }
                if site.access != Access::Read {
                    allocation.mark_written(range);
                }
            }
        }
        let Some(races) = &mut self.grid.races else { return Ok(()) };
        let first_in_cluster = self.cluster.blocks[0].serial;
        let (shadow, origin, first_block, is_strong) = match (region.class, &mut region.shadow) {
            (Class::Shared { rank, is_checked: true }, _) => {
                // With no fence, `volatile` is an old way to leave out `__syncwarp`, and not a way to pass flags.
                let is_strong = site.scope.is_some() && (program.has_fences || !site.is_volatile);
                let block = &mut self.cluster.blocks[rank.unwrap_or(self.warp.rank)];
                (&mut block.shadow, region.host, first_in_cluster, is_strong)
            }
            (_, Some(shadow)) => (shadow, region.start % WIDEST_ACCESS, 1, site.scope.is_some()),
            _ => return Ok(()),
        };
        let places = for_all_lanes(|lane| offsets[lane].wrapping_add(origin));
        let judged = races.check(shadow, (site_index, is_strong), (&places, lanes), (&self.warp.order, first_block));
        judged.map_err(|(lane, finding)| self.report(site, index, offsets[lane], lane, finding))
    }

    #[cold]
    fn report(&self, site: &Site, index: usize, offset: u64, lane: usize, finding: Finding) -> Stop {
        let (region, sites) = (&self.grid.space.regions[index], &self.grid.kernel.program.sites);
        let (place, what) = (format!("byte {offset} of {}", region.name), site.access.name());
        let by = |block: u32, thread, site: usize| {
            self.grid.describe(self.grid.block_index(u64::from(block) - 1), thread, sites[site].pc)
        };
        let (kind, cause) = match finding {
            Finding::Uninitialised => {
                (FaultKind::Uninitialised, format!("read of uninitialised shared memory: {place}"))
            }
            Finding::Race { block, thread, site } => {
                let space = if region.class == Class::Global { "global" } else { "shared" };
                let earlier = format!("{} by {}", sites[site].access.name(), by(block, thread, site));
                (
                    FaultKind::Race,
                    format!("race in {space} memory on {place}: no barrier separates this {what} from the {earlier}"),
                )
            }
            Finding::UnfinishedCopy { block, thread, site } => {
                let copier = by(block, thread, site);
                (
                    FaultKind::Race,
                    format!("{what} of {place} before the wait for its cp.async, which was started by {copier}"),
                )
            }
        };
        self.fault(lane, kind, &cause)
    }

    /// What an atomic or volatile access does besides moving data.
    fn synchronise(&mut self, site: &Site, pointers: &Pointers, lanes: u32) {
        self.warp.has_polled |= site.access == Access::Read;
        let (Some(races), order) = (&mut self.grid.races, &mut self.warp.order) else { return };
        if let Some(scope) = site.scope.filter(|_| site.releases) {
            order.fence(lanes, self.warp.alive, races.tick(), scope);
        }
        let mut previous = 0;
        for pointer in each_lane(lanes).map(|lane| pointers[lane]) {
            if std::mem::replace(&mut previous, pointer) == pointer {
                continue;
            }
            if site.access != Access::Write {
                races.acquire(pointer, order);
            }
            if site.access != Access::Read {
                races.release(pointer, order);
            }
        }
    }

    /// Reads what a built-in function was pointed to, with no check but of bounds.
    pub fn peek(&mut self, lane: usize, address: u64, bytes: u32) -> Step<u64> {
        let Some(index) = self.grid.space.region_holding(address, bytes) else {
            return Err(self.fault(lane, FaultKind::IllegalAddress, &format!("out-of-bounds read at {address:#x}")));
        };
        let region = &self.grid.space.regions[index];
        let host = match region.class {
            _ if region.contents == Contents::Sparse => return Ok(0),
            Class::Global | Class::Arguments => region.host,
            Class::Shared { rank, .. } => {
                self.cluster.blocks[rank.unwrap_or(self.warp.rank)].shared.as_ptr() as u64 + region.host
            }
            Class::Local => self.warp.stack(lane).as_ptr() as u64,
        };
        // SAFETY: the region holds these bytes.
        Ok(unsafe { read(host + (address - region.start), bytes) })
    }
}

/// # Safety
/// That many bytes, at most 8, must be readable at the pointer.
#[inline(always)]
pub unsafe fn read(pointer: u64, bytes: u32) -> u64 {
    let mut value = [0; 8];
    // SAFETY: the caller vouches for the source, and the target is large enough.
    unsafe { std::ptr::copy_nonoverlapping(pointer as *const u8, value.as_mut_ptr(), bytes.min(8) as usize) };
    u64::from_le_bytes(value)
}

/// # Safety
/// That many bytes, at most 8, must be writable at the pointer.
#[inline(always)]
pub unsafe fn write(pointer: u64, bytes: u32, value: u64) {
    // SAFETY: the caller vouches for the target, and the source is large enough.
    unsafe { std::ptr::copy_nonoverlapping(value.to_le_bytes().as_ptr(), pointer as *mut u8, bytes.min(8) as usize) }
}
