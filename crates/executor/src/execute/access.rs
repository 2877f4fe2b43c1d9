//! Turns a warp's addresses into host pointers, checking and counting the access on the way.

use super::{
    address_space::{Class, LOCAL, PlainRead, SHARED},
    context::{Context, Step},
    decoder::Sum,
    registers::{ALL_LANES, Width, blend, for_all_lanes},
    warp::Poll,
};
use crate::{
    Contents, Fault, FaultKind,
    checks::{Access, Scope, Site},
    lanes::mask_where,
    ptx::Space,
};

/// What a strong access does to the order of other accesses.
#[derive(Debug, Clone, Copy, Default)]
pub struct Ordering {
    pub acquires: bool,
    pub releases: bool,
    /// It adds to a counter.
    pub counts: bool,
}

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

    /// [`locate`](Self::locate) for an unchecked load, which needs no record: an aligned one, within the region that
    /// its site read last. Lanes that take no part read what the first does.
    #[inline(always)]
    pub fn locate_plain_read(&self, site: usize, addresses: &[u64; 32], lanes: u32, bytes: u64) -> Option<Pointers> {
        let PlainRead { start, bytes: length, host } = self.grid.space.plain_reads[site];
        let limit = length.checked_sub(bytes)?;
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
        (beyond >> 63 == 0 && spread % bytes == 0)
            .then(|| for_all_lanes(|lane| pointers[lane].wrapping_add(host.wrapping_sub(start))))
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
        let mut remote_lanes = 0;
        self.grid.suspects.lanes = 0;
        while remaining != 0 {
            let first = remaining.trailing_zeros() as usize % 32;
            let mut index = self.grid.space.last_region[site_index];
            if !self.grid.space.regions[index].holds(addresses[first], site.bytes) {
                let Some(entered) = self.enter_region(site_index, addresses[first], site.bytes, first)? else {
                    remaining &= remaining - 1;
                    continue;
                };
                index = entered;
            }
            if self.owner_of(index) != self.warp.rank {
                self.check_block_is_there(site_index, index, first);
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
                    remote_lanes |= if rank.is_some_and(|rank| rank != self.warp.rank) { inside } else { 0 };
                    (self.cluster.blocks[rank.unwrap_or(self.warp.rank)].shared.as_mut_ptr() as u64 + region.host, 0)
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
            if self.grid.is_checked || (region.contents == Contents::Uninitialised && site.access != Access::Read) {
                self.judge(site_index, index, &offsets, inside, &pointers)?;
            }
        }
        self.grid.activity.wrote_memory |= site.access == Access::Write;
        self.grid.activity.made_progress |= global_lanes != 0 && site.access == Access::Write;
        if let Some(tally) = self.grid.tally.as_mut().filter(|_| global_lanes != 0 && site.space != Space::Constant) {
            tally.count_global(site_index, site, addresses, global_lanes);
            self.trace_global(site, addresses, global_lanes);
        }
        if let Some(tally) = self.grid.tally.as_mut().filter(|_| shared_lanes != 0) {
            let wavefronts = tally.count_shared(site_index, site, addresses, shared_lanes);
            self.trace_shared(site, addresses, [shared_lanes, remote_lanes], wavefronts);
        }
        Ok(pointers)
    }

    /// None for a bad access that the launch goes on from, which then touches nothing.
    pub fn enter_region(&mut self, site_index: usize, address: u64, bytes: u32, lane: usize) -> Step<Option<usize>> {
        let site = &self.grid.kernel.program.sites[site_index];
        let space = &mut self.grid.space;
        let found = space.find(address, bytes, site);
        if let Some(index) =
            found.filter(|&index| space.regions[index].contents != Contents::ReadOnly || site.access == Access::Read)
        {
            let region = &space.regions[index];
            let is_written = region.allocation.as_ref().is_some_and(|allocation| allocation.is_wholly_written());
            let needs_record = self.grid.is_checked || self.grid.tally.is_some();
            if is_written && !needs_record && region.contents != Contents::Sparse {
                space.plain_reads[site_index] =
                    PlainRead { start: region.start, bytes: region.bytes, host: region.host };
            }
            space.last_region[site_index] = index;
            return Ok(Some(index));
        }
        let report = |context: &Self| {
            let (kind, cause) = match found.map(|index| &context.grid.space.regions[index]) {
                Some(region) => {
                    let cause = format!("write to an input: byte {} of {}", address - region.start, region.name);
                    (FaultKind::IllegalAddress, cause)
                }
                None => context.grid.space.explain(address, bytes, site),
            };
            context.finding(lane, kind, &cause)
        };
        self.survive(FaultKind::IllegalAddress, report).map(|()| None)
    }

    fn misaligned(&self, site: &Site, address: u64, lane: usize) -> Box<Fault> {
        let what = site.name();
        let bytes = site.bytes;
        let excess = address % u64::from(site.bytes);
        let cause = format!(
            "misaligned access: this {what} needs a multiple of {bytes} bytes, and the address is {excess} past one"
        );
        self.finding(lane, FaultKind::Misaligned, &cause)
    }

    /// Notes that these lanes may be waiting for what they have just read to change.
    pub fn note_poll(&mut self, site: usize, lanes: u32) {
        let region = &self.grid.space.regions[self.grid.space.last_region[site]];
        let is_open =
            region.allocation.is_some() && (!region.may_be_written || region.contents != Contents::Uninitialised);
        self.grid.activity.polled = true;
        self.grid.activity.polled_outside |= is_open;
        self.trace_poll();
        self.warp.has_polled = true;
        self.warp.last_poll = Some(Poll { pc: self.pc, lane: lanes.trailing_zeros() as usize, mbarrier: None });
    }

    /// What a strong access does besides moving data. It follows [`locate`](Self::locate).
    pub fn synchronise(
        &mut self,
        site: usize,
        ordering: Ordering,
        addresses: &[u64; 32],
        pointers: &Pointers,
        mut lanes: u32,
    ) {
        let Site { access, scope: Some(scope), .. } = self.grid.kernel.program.sites[site] else { return };
        if !self.grid.is_checked {
            return;
        }
        let alive = self.warp.alive;
        if let Some(now) = ordering.releases.then(|| self.tick()).flatten() {
            self.warp.order.cover(lanes, alive, now, scope);
        }
        let order = &mut self.warp.order;
        let has_fenced = order.knowledge.has_fenced();
        if !has_fenced && self.grid.releases.is_empty() && self.cluster.releases.is_empty() {
            return;
        }
        while lanes != 0 {
            let first = lanes.trailing_zeros() as usize;
            let alike = lanes & mask_where(|lane| pointers[lane] == pointers[first]);
            lanes &= !alike;
            let is_global = addresses[first] < SHARED;
            let releases = if is_global { &mut self.grid.releases } else { &mut self.cluster.releases };
            if access != Access::Write {
                let seen = releases.at(pointers[first], order.block);
                let knowledge = &mut order.knowledge;
                if ordering.acquires && (scope != Scope::Block || !is_global) {
                    knowledge.acquired.add(alike, alive, &seen);
                } else {
                    knowledge.observed.add(alike, alive, &seen);
                    knowledge.counted.add(if ordering.counts && has_fenced { alike } else { 0 }, alive, &seen);
                }
            }
            if access != Access::Read {
                releases.publish(pointers[first], order, alike);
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
