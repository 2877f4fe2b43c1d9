//! Enters each access in the histories, and decides what a conflict or an undefined byte means.
//!
//! A read that races or finds nothing gives poison. A write that races is a fault, unless it repeats the other write.

use std::{cmp::Reverse, ops::Range, sync::atomic::Ordering::Relaxed};

use lltm_protocol::{LINE_BYTES, Severity, line_masks};

use super::{
    access::{Pointers, read},
    address_space::Class,
    context::{Context, Step, Stop},
    findings::Key,
    poisoning::Source,
    registers::for_all_lanes,
    reports::Spot,
};
use crate::{
    FaultKind,
    checks::{
        Access, Cache, Cause, Conflict, Engine, GlobalShadow, Judge, PENDING, Queue, Record, Run, Taint, for_each_run,
    },
    lanes::each_lane,
};

/// A struct's padding lies beside its members, within a piece of this size.
const PADDING_REACH: u32 = 16;

/// What is doubtful about the present access.
#[derive(Default)]
pub struct Suspects {
    conflicts: Vec<Conflict>,
    /// By line, the bytes that were read and hold no proper value.
    undefined: Vec<(u64, u128)>,
    /// The lanes that have read poison.
    pub lanes: u32,
    loaded: [Loaded; 32],
    /// Writes that conflict with earlier ones, and wait for their values to be compared.
    clashes: Vec<(Conflict, Spot)>,
}

#[derive(Clone, Copy, Default)]
struct Loaded {
    /// A mask of the lane's bytes.
    bytes: u32,
    taint: Taint,
}

impl Suspects {
    /// Of at most 8 bytes, from this one of those that the lane has just read.
    pub fn taint_of(&self, lane: usize, first: u32, count: u32) -> Taint {
        let Loaded { bytes, taint } = self.loaded[lane];
        Taint { bytes: if self.lanes >> lane & 1 != 0 { (bytes >> first) as u8 } else { 0 }, ..taint }.part(0, count)
    }

    pub fn excuse_clashes_with_strong_accesses(&mut self) {
        self.clashes.retain(|(conflict, _)| !conflict.earlier.is_strong());
    }

    pub fn has_clashes(&self) -> bool {
        !self.clashes.is_empty()
    }
}

/// Bytes that asynchronous work has read, and that hold no proper value.
pub struct Undefined {
    /// From the start of their region.
    pub offsets: Range<u64>,
    pub taint: Taint,
}

impl Context<'_, '_> {
    /// The block whose shared memory the region is.
    pub fn owner_of(&self, region: usize) -> usize {
        let Class::Shared { rank: Some(rank), .. } = self.grid.space.regions[region].class else {
            return self.warp.rank;
        };
        rank
    }

    /// A card fails only if that block happens to be absent, so the access is made all the same.
    pub fn check_block_is_there(&mut self, site: usize, region: usize, lane: usize) {
        let absence = match self.cluster.blocks[self.owner_of(region)].barriers.live_warps {
            0 => "has ended",
            _ if !self.cluster.barrier.has_been_passed() => "may not have started; synchronise the cluster first",
            _ => return,
        };
        self.note(Key::new(FaultKind::IllegalAddress, self.pc), |context| {
            let access = context.grid.kernel.program.sites[site].access.name();
            let cause = format!("{access} of {} of a block that {absence}", context.grid.space.regions[region].name);
            context.finding(lane, FaultKind::IllegalAddress, &cause)
        });
    }

    /// Where the region's first byte lies among the lines that its histories count.
    fn origin_of(&self, region: usize) -> u64 {
        let region = &self.grid.space.regions[region];
        if region.class == Class::Global { region.start } else { region.host }
    }

    /// For lanes whose accesses lie in one region, at these offsets from its start.
    #[inline(always)]
    pub fn judge(&mut self, site: usize, region: usize, offsets: &[u64; 32], lanes: u32, pointers: &Pointers) -> Step {
        if self.grid.space.regions[region].class == Class::Local {
            self.judge_local(site, region, offsets, lanes);
            return Ok(());
        }
        let origin = self.origin_of(region);
        let places = for_all_lanes(|lane| offsets[lane].wrapping_add(origin));
        let described = &self.grid.kernel.program.sites[site];
        let may_broadcast = described.access != Access::Write;
        self.enter(site, region, lanes, None, Lanes { places: &places, lanes, width: described.bytes, may_broadcast })?;
        let suspects = &self.grid.suspects;
        if !suspects.conflicts.is_empty() || !suspects.undefined.is_empty() {
            self.weigh(site, region, &places, lanes, pointers)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn enter(&mut self, index: usize, region: usize, lanes: u32, queue: Option<(u32, Queue)>, runs: impl Runs) -> Step {
        let owner = self.owner_of(region);
        let grid = &mut *self.grid;
        let program = &grid.kernel.program;
        let site = &program.sites[index];
        let region = &grid.space.regions[region];
        let order = &self.warp.order;
        let Suspects { conflicts, undefined, .. } = &mut grid.suspects;
        let is_global = region.class == Class::Global;
        let mut judge = Judge { order, sites: &program.sites, conflicts, is_global, proxy_fenced: None, queue };
        let reads = site.access != Access::Write;
        let writes = site.access != Access::Read;
        let time = if site.engine == Engine::LaneCopy && writes { PENDING } else { grid.now };
        match (region.class, &region.allocation, &region.shadow) {
            (Class::Shared { is_checked: true, .. }, ..) => {
                // With no fence, `volatile` is an old way to leave out `__syncwarp`, and not a way to pass flags.
                let is_strong = site.scope.is_some() && (program.has_fences || !site.is_volatile);
                let record = Record::new(order, time, index, site.access, is_strong);
                judge.proxy_fenced = Some(&self.cluster.proxy_fenced).filter(|_| queue.is_some() && !writes);
                let block = &mut self.cluster.blocks[owner];
                runs.for_each(
                    #[inline(always)]
                    |run| {
                        block.histories[run.line as usize].add(run.line, record.of(run), &mut judge);
                        let defined = &mut block.definedness.defined[run.line as usize];
                        if reads && run.bytes & !*defined != 0 {
                            undefined.push((run.line, run.bytes & !*defined));
                        }
                        if writes {
                            *defined |= run.bytes;
                        }
                    },
                );
            }
            (_, Some(allocation), Some(shadow)) => {
                let is_strong = site.scope.is_some();
                let record = Record::new(order, time, index, site.access, is_strong);
                let is_early = grid.launch.may_start_early
                    && each_lane(lanes).any(|lane| !order.has_waited_for_earlier_grid(lane));
                let mark = shadow.marker(site.access, is_strong, is_early, index);
                let has_room = !shadow.has_histories() || grid.common.shadow.has_room(&mut grid.visits);
                if !has_room && grid.visits.may_undo {
                    grid.common.shadow.must_undo.store(true, Relaxed);
                    return Err(Stop::Cancelled);
                }
                let has_histories = shadow.has_histories() && has_room;
                runs.for_each(
                    #[inline(always)]
                    |run| {
                        mark(run.line, run.bytes);
                        if has_histories {
                            shadow.add(run.line, record.of(run), &mut judge, &mut grid.visits);
                        }
                        if reads && run.bytes & !allocation.written_in(run.line) != 0 {
                            undefined.push((run.line, run.bytes & !allocation.written_in(run.line)));
                        }
                        if writes {
                            allocation.mark_line(run.line, run.bytes);
                        }
                    },
                );
                if !has_room {
                    drop(mark);
                    self.note_full_history(lanes);
                }
            }
            (_, Some(allocation), None) if writes => runs.for_each(|run| allocation.mark_line(run.line, run.bytes)),
            _ => {}
        }
        Ok(())
    }

    #[cold]
    fn note_full_history(&mut self, lanes: u32) {
        let mebibytes = GlobalShadow::MOST_BYTES >> 20;
        let cause = format!(
            "the history of this launch's accesses has reached its limit of {mebibytes} MiB, so later \
             races are not seen; use smaller sizes"
        );
        let lane = lanes.trailing_zeros() as usize;
        self.note(Key::new(FaultKind::Limit, 0), |context| context.finding(lane, FaultKind::Limit, &cause));
    }

    fn judge_local(&mut self, index: usize, region: usize, offsets: &[u64; 32], lanes: u32) {
        let site = &self.grid.kernel.program.sites[index];
        for lane in each_lane(lanes) {
            let start = lane as u64 * u64::from(self.grid.space.stack_bytes) + offsets[lane];
            let bytes = start..start + u64::from(site.bytes);
            let local = &mut self.warp.local_definedness;
            if site.access == Access::Write {
                local.define(bytes);
            } else if !local.is_defined(bytes) {
                let defined = local.defined[(start / LINE_BYTES) as usize];
                self.load_undefined(Spot { region, offset: offsets[lane], lane }, start, site.bytes, !defined);
            }
        }
    }

    /// `undefined` is a mask of the line that `place` is in.
    fn load_undefined(&mut self, spot: Spot, place: u64, width: u32, undefined: u128) {
        let shift = (place % LINE_BYTES) as u32;
        let bytes = (undefined >> shift) as u32 & u32::MAX >> (32 - width);
        if bytes != 0 {
            let first = u64::from(bytes.trailing_zeros());
            let has_members = bytes.count_ones() < width;
            let taint =
                self.taint_of_undefined(Spot { offset: spot.offset + first, ..spot }, place + first, has_members);
            self.add_loaded(spot.lane, bytes, taint);
        }
    }

    /// The taint that a byte carries, or else a new one. `has_members` says that proper bytes were read with it.
    fn taint_of_undefined(&mut self, spot: Spot, place: u64, has_members: bool) -> Taint {
        let region = &self.grid.space.regions[spot.region];
        let definedness = match region.class {
            Class::Local => &self.warp.local_definedness,
            _ => &self.cluster.blocks[self.owner_of(spot.region)].definedness,
        };
        let defined = match &region.allocation {
            Some(allocation) => allocation.written_in(place / LINE_BYTES),
            None if let Some(taint) = definedness.carried_at(place) => return taint,
            None => definedness.defined[(place / LINE_BYTES) as usize],
        };
        let piece = (place % LINE_BYTES) as u32 / PADDING_REACH * PADDING_REACH;
        // In an array of structs the gap recurs, and the gap of a missing element does not.
        let recurs = (defined << 1 & !defined).count_ones() > 1;
        let may_be_padding = (defined >> piece) as u16 != 0 && (has_members || recurs);
        self.new_origin(spot.lane, Source::Unwritten { spot, may_be_padding })
    }

    fn add_loaded(&mut self, lane: usize, bytes: u32, taint: Taint) {
        let suspects = &mut self.grid.suspects;
        if suspects.lanes >> lane & 1 == 0 {
            suspects.loaded[lane] = Loaded { bytes: 0, taint };
        }
        suspects.lanes |= 1 << lane;
        suspects.loaded[lane].bytes |= bytes;
    }

    /// In an order that does not depend on the number of threads, and without those that every card survives.
    fn take_conflicts(&mut self, site: usize, region: usize) -> Step<Vec<Conflict>> {
        let mut conflicts = std::mem::take(&mut self.grid.suspects.conflicts);
        let own = self.cluster.blocks[0].serial..=self.cluster.blocks[self.cluster.blocks.len() - 1].serial;
        let is_beside = |block| block > self.grid.ended_blocks && !own.contains(&block);
        if self.grid.visits.may_undo && conflicts.iter().any(|conflict| is_beside(conflict.earlier.block)) {
            self.grid.common.shadow.must_undo.store(true, Relaxed);
            self.grid.suspects.undefined.clear();
            return Err(Stop::Cancelled);
        }
        // All that an acquire adds to an observed flag is to refresh the multiprocessor's cache of global memory.
        let site = &self.grid.kernel.program.sites[site];
        let is_cached = self.grid.space.regions[region].class == Class::Global && site.cache == Cache::Local;
        conflicts.retain(|Conflict { cause, earlier, .. }| {
            !matches!(cause, Cause::Observed | Cause::Counted)
                || (is_cached && site.access == Access::Read && earlier.block != self.warp.order.block)
        });
        conflicts.sort_by_key(|Conflict { cause, lane, earlier, .. }| {
            (*lane, *cause, earlier.block, Reverse(earlier.time), earlier.site(), earlier.warp())
        });
        Ok(conflicts)
    }

    fn spot_of(&self, region: usize, conflict: &Conflict) -> Spot {
        let place = conflict.line * LINE_BYTES + u64::from(conflict.bytes.trailing_zeros());
        Spot { region, offset: place - self.origin_of(region), lane: conflict.lane }
    }

    #[cold]
    fn weigh(&mut self, index: usize, region: usize, places: &[u64; 32], lanes: u32, pointers: &Pointers) -> Step {
        let site = &self.grid.kernel.program.sites[index];
        let mut faults = Vec::new();
        for conflict in self.take_conflicts(index, region)? {
            let spot = self.spot_of(region, &conflict);
            let lane = conflict.lane;
            if conflict.cause == Cause::Counted {
                faults.push((conflict, Severity::Warning));
            } else if site.access == Access::Read {
                // SAFETY: the site's bytes are readable at each lane's pointer.
                let value = unsafe { read(pointers[lane], site.bytes.min(8)) };
                let taint = self.new_origin(lane, Source::Race { spot, conflict, value });
                self.add_loaded(lane, (conflict.bytes >> (places[lane] % LINE_BYTES)) as u32, taint);
            } else if site.access == Access::Write && matches!(site.engine, Engine::Lanes | Engine::Matrix) {
                self.grid.suspects.clashes.push((conflict, spot));
            } else {
                faults.push((conflict, Severity::Fault));
            }
        }
        faults.dedup_by_key(|(conflict, severity)| (conflict.earlier.site(), *severity));
        for (conflict, severity) in faults {
            self.note_race(&conflict, self.spot_of(region, &conflict), severity, String::new);
        }
        for (line, undefined) in std::mem::take(&mut self.grid.suspects.undefined) {
            for lane in each_lane(lanes).filter(|&lane| places[lane] / LINE_BYTES == line) {
                let spot = Spot { region, offset: places[lane] - self.origin_of(region), lane };
                self.load_undefined(spot, places[lane], site.bytes, undefined);
            }
        }
        Ok(())
    }

    /// Settles the conflicts of a store that has been located, before it is made. `stored` gives a lane's bytes.
    #[cold]
    pub fn settle_clashes(
        &mut self,
        site: usize,
        pointers: &Pointers,
        lanes: u32,
        stored: impl Fn(&Self, usize) -> [u8; 32],
    ) {
        let width = self.grid.kernel.program.sites[site].bytes as usize;
        let mut noted = Vec::new();
        for (conflict, spot) in std::mem::take(&mut self.grid.suspects.clashes) {
            let Conflict { lane, earlier, earlier_lane, .. } = conflict;
            let new = stored(self, lane);
            let is_same_store = (earlier.block, earlier.warp(), earlier.site())
                == (self.warp.order.block, self.warp.order.warp, site)
                && lanes >> earlier_lane & 1 != 0
                && pointers[earlier_lane] == pointers[lane];
            let mut old = [0; 32];
            if is_same_store {
                old = stored(self, earlier_lane);
            } else {
                // SAFETY: the site's bytes are readable at each lane's pointer.
                unsafe { std::ptr::copy_nonoverlapping(pointers[lane] as *const u8, old.as_mut_ptr(), width) };
            }
            let shared_bytes = conflict.bytes >> (conflict.bytes.trailing_zeros() / width as u32 * width as u32);
            let is_repeat = earlier.writes()
                && !earlier.is_update()
                && earlier.time != PENDING
                && (0..width).all(|byte| shared_bytes >> byte & 1 == 0 || old[byte] == new[byte]);
            let severity = if is_repeat { Severity::Warning } else { Severity::Fault };
            // Compilers have spare threads repeat stores to shared memory.
            let is_silent = is_repeat && self.grid.space.regions[spot.region].class != Class::Global;
            if !is_silent && !noted.contains(&(earlier.site(), severity)) {
                noted.push((earlier.site(), severity));
                self.note_race(&conflict, spot, severity, || {
                    super::reports::compare_values(&new[..width], &old[..width], earlier)
                });
            }
        }
    }

    /// The same for a store whose bytes mean nothing, so that any two writes are alike.
    pub fn settle_opaque_clashes(&mut self) {
        for (conflict, spot) in std::mem::take(&mut self.grid.suspects.clashes) {
            if !conflict.earlier.writes() || conflict.earlier.is_strong() {
                self.note_race(&conflict, spot, Severity::Fault, String::new);
            }
        }
    }

    /// Checks and records what asynchronous work does to these ranges of a region, on behalf of a lane.
    ///
    /// Its wait is that of this block's queue. Returns what it read that holds no proper value.
    pub fn judge_ranges(
        &mut self,
        site: usize,
        region: usize,
        lane: usize,
        queue: (u32, Queue),
        ranges: &[Range<u64>],
    ) -> Step<Vec<Undefined>> {
        let origin = self.origin_of(region);
        if self.grid.is_checked || self.grid.space.regions[region].allocation.is_some() {
            self.enter(site, region, 1 << lane, Some(queue), Ranges { ranges, origin, lane })?;
        }
        let mut conflicts = self.take_conflicts(site, region)?;
        conflicts.dedup_by_key(|conflict| (conflict.earlier.site(), conflict.cause));
        for conflict in conflicts {
            let severity = if conflict.cause == Cause::Counted { Severity::Warning } else { Severity::Fault };
            self.note_race(&conflict, self.spot_of(region, &conflict), severity, String::new);
        }
        let mut found = Vec::new();
        for (line, mut bytes) in std::mem::take(&mut self.grid.suspects.undefined) {
            while bytes != 0 {
                let first = bytes.trailing_zeros();
                let count = (bytes >> first).trailing_ones();
                bytes &= !(u128::MAX >> (u128::BITS - count) << first);
                let place = line * LINE_BYTES + u64::from(first);
                let offset = place - origin;
                let taint = self.taint_of_undefined(Spot { region, offset, lane }, place, true);
                found.push(Undefined { offsets: offset..offset + u64::from(count), taint });
            }
        }
        Ok(found)
    }
}

/// An access, as runs within lines.
trait Runs {
    fn for_each(self, visit: impl FnMut(Run));
}

struct Lanes<'a> {
    places: &'a [u64; 32],
    lanes: u32,
    width: u32,
    may_broadcast: bool,
}

impl Runs for Lanes<'_> {
    #[inline(always)]
    fn for_each(self, visit: impl FnMut(Run)) {
        for_each_run(self.places, self.lanes, self.width, self.may_broadcast, visit);
    }
}

struct Ranges<'a> {
    ranges: &'a [Range<u64>],
    origin: u64,
    lane: usize,
}

impl Runs for Ranges<'_> {
    fn for_each(self, mut visit: impl FnMut(Run)) {
        let lines = self.ranges.iter().flat_map(|range| line_masks(range.start + self.origin..range.end + self.origin));
        let runs = lines.map(|(line, bytes)| Run { line, bytes, lanes: 1 << self.lane, is_broadcast: true });
        let last = runs.reduce(|run, next| {
            if run.line == next.line {
                return Run { bytes: run.bytes | next.bytes, ..run };
            }
            visit(run);
            next
        });
        last.into_iter().for_each(visit);
    }
}
