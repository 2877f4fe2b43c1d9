//! Turns a warp's addresses into host pointers, checking and counting the access on the way.

use std::ops::Range;

use super::{
    address_space::{Class, LOCAL, SHARED, WIDEST_ACCESS},
    context::{Context, Step, Stop},
    decoder::Sum,
    registers::{ALL_LANES, Width, blend, for_all_lanes, mask_where},
};
use crate::{
    Contents, FaultKind,
    checks::{Access, Finding, Site, WarpAccess},
    lanes::each_lane,
    ptx::Space,
};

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

    /// [`locate`](Self::locate) for the commonest load, which needs no record: an aligned one, within the region that
    /// its site read last. Lanes that take no part read what the first does.
    #[inline(always)]
    pub fn locate_plain_read(&self, site: usize, addresses: &[u64; 32], lanes: u32, bytes: u64) -> Option<Pointers> {
        let Range { start, end } = self.grid.space.plain_reads[site];
        let limit = (end - start).checked_sub(bytes)?;
        let mut pointers = *addresses;
        if lanes != ALL_LANES {
            blend(&mut pointers, !lanes, [addresses[lanes.trailing_zeros() as usize % 32]; 32]);
        }
        let mut beyond = 0;
        let mut spread = 0;
        for pointer in pointers {
            beyond |= pointer.wrapping_sub(start) | (start + limit).wrapping_sub(pointer);
            spread |= pointer;
        }
        (beyond >> 63 == 0 && spread % bytes == 0).then_some(pointers)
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
        let mut pointers = [unused; 32];
        let mut remaining = lanes;
        let mut global_lanes = 0;
        let mut shared_lanes = 0;
        while remaining != 0 {
            let first = remaining.trailing_zeros() as usize % 32;
            let mut index = self.grid.space.last_region[site_index];
            if !self.grid.space.regions[index].holds(addresses[first], site.bytes) {
                let Some(entered) = self.enter_region(site_index, addresses[first], first)? else {
                    remaining &= remaining - 1;
                    continue;
                };
                index = entered;
            }
            let region = &self.grid.space.regions[index];
            let limit = region.bytes - u64::from(site.bytes);
            let low_bits = u64::from(site.bytes) - 1;
            let offsets = for_all_lanes(|lane| addresses[lane].wrapping_sub(region.start));
            // Lanes mostly agree, and a reduction is cheaper than a mask. An offset below zero has the top bit set.
            let mut beyond = 0;
            let mut spread = 0;
            for (lane, (offset, address)) in offsets.iter().zip(addresses).enumerate() {
                let is_active = (u64::from(remaining) >> lane & 1).wrapping_neg();
                beyond |= (offset | limit.wrapping_sub(*offset)) & is_active;
                spread |= address & is_active;
            }
            let mut inside = remaining;
            if beyond >> 63 != 0 || spread & low_bits != 0 {
                inside &= mask_where(|lane| offsets[lane] <= limit && addresses[lane] & low_bits == 0);
                if inside & 1 << first == 0 {
                    self.survive(FaultKind::Misaligned, |context| context.misaligned(site, addresses[first], first))?;
                    remaining &= remaining - 1;
                    continue;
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
            let mut found = for_all_lanes(|lane| host.wrapping_add(offsets[lane]));
            if lane_stride != 0 {
                found = for_all_lanes(|lane| found[lane].wrapping_add(lane as u64 * u64::from(lane_stride)));
            }
            blend(&mut pointers, inside, found);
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

    /// None for a bad access that the launch goes on from, which then touches nothing.
    fn enter_region(&mut self, site_index: usize, address: u64, lane: usize) -> Step<Option<usize>> {
        let site = &self.grid.kernel.program.sites[site_index];
        let space = &mut self.grid.space;
        let found = space.find(address, site);
        if let Some(index) =
            found.filter(|&index| space.regions[index].contents != Contents::ReadOnly || site.access == Access::Read)
        {
            let region = &space.regions[index];
            let is_written = region.allocation.as_ref().is_some_and(|allocation| allocation.is_wholly_written());
            let needs_record = region.shadow.is_some() || site.scope.is_some() || self.grid.tally.is_some();
            if is_written && !needs_record && region.contents != Contents::Sparse {
                space.plain_reads[site_index] = region.start..region.start + region.bytes;
            }
            space.last_region[site_index] = index;
            return Ok(Some(index));
        }
        let report = |context: &Self| {
            let cause = match found.map(|index| &context.grid.space.regions[index]) {
                Some(region) => format!("write to an input: byte {} of {}", address - region.start, region.name),
                None => context.grid.space.explain(address, site),
            };
            context.fault(lane, FaultKind::IllegalAddress, &cause)
        };
        self.survive(FaultKind::IllegalAddress, report).map(|()| None)
    }

    fn misaligned(&self, site: &Site, address: u64, lane: usize) -> Stop {
        let what = site.access.name();
        let bytes = site.bytes;
        let excess = address % u64::from(site.bytes);
        let cause = format!(
            "misaligned access: this {what} needs a multiple of {bytes} bytes, and the address is {excess} past one"
        );
        self.fault(lane, FaultKind::Misaligned, &cause)
    }

    /// Keeps the record of what is written, and looks for races and for reads of what is not.
    #[inline(always)]
    fn judge(&mut self, site_index: usize, index: usize, offsets: &[u64; 32], lanes: u32) -> Step {
        let program = &self.grid.kernel.program;
        let site = &program.sites[site_index];
        let region = &self.grid.space.regions[index];
        if let Some(allocation) = region.allocation.as_ref().filter(|allocation| !allocation.is_wholly_written()) {
            let range =
                |lane: usize| region.start + offsets[lane]..region.start + offsets[lane] + u64::from(site.bytes);
            let reads = if site.access != Access::Write && self.grid.races.is_some() { lanes } else { 0 };
            let unwritten = each_lane(reads).find_map(|lane| {
                Some((
                    lane,
                    lltm_protocol::line_masks(range(lane))
                        .find(|(line, mask)| mask & !allocation.written_in(*line) != 0)
                        .map(|_| offsets[lane])?,
                ))
            });
            if site.access != Access::Read {
                // Neighbouring lanes mostly write neighbouring bytes.
                let last = each_lane(lanes).map(range).reduce(|run, next| {
                    if run.end == next.start {
                        return run.start..next.end;
                    }
                    allocation.mark_written(run);
                    next
                });
                last.into_iter().for_each(|run| allocation.mark_written(run));
            }
            if let Some((lane, byte)) = unwritten {
                self.report(site, index, byte, lane, Finding::Uninitialised)?;
            }
        }
        let region = &mut self.grid.space.regions[index];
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
        let order = &self.warp.order;
        let found = races
            .check(shadow, WarpAccess { site: site_index, is_strong, offsets: &places, lanes, order, first_block });
        found.map_or(Ok(()), |(lane, finding)| self.report(site, index, offsets[lane], lane, finding))
    }

    #[cold]
    fn report(&mut self, site: &Site, index: usize, offset: u64, lane: usize, finding: Finding) -> Step {
        let kind = if let Finding::Uninitialised = finding { FaultKind::Uninitialised } else { FaultKind::Race };
        self.survive(kind, |context| context.fault(lane, kind, &context.describe_finding(site, index, offset, finding)))
    }

    fn describe_finding(&self, site: &Site, index: usize, offset: u64, finding: Finding) -> String {
        let region = &self.grid.space.regions[index];
        let sites = &self.grid.kernel.program.sites;
        let place = format!("byte {offset} of {}", region.name);
        let what = site.access.name();
        let by = |block: u32, thread, site: usize| {
            self.grid.describe(self.grid.block_index(u64::from(block) - 1), thread, sites[site].pc)
        };
        let space = if region.class == Class::Global { "global" } else { "shared" };
        match finding {
            Finding::Uninitialised => format!("read of uninitialised {space} memory: {place}"),
            Finding::Race { block, thread, site } => {
                let earlier = format!("{} by {}", sites[site].access.name(), by(block, thread, site));
                format!("race in {space} memory on {place}: no barrier separates this {what} from the {earlier}")
            }
            Finding::UnfinishedCopy { block, thread, site } => {
                let copier = by(block, thread, site);
                format!("{what} of {place} before the wait for its cp.async, which was started by {copier}")
            }
        }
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
