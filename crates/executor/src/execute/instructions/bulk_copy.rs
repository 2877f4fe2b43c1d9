//! `cp.async.bulk` and `cp.reduce.async.bulk`, plain and by tensor maps.
//!
//! The data moves at once. Its accesses count as unfinished until their wait, so any use before that is a race.

use lltm_protocol::TensorElement;

use super::{
    atomic::{take_operation, update_of},
    mbarrier::{self, Change},
    tensor_map::{Layout, Row, layout_of},
};
use crate::{
    Contents, FaultKind,
    checks::{Access, Cache, Clock, Engine, Queue, Scope, Site, Taint},
    execute::{
        access::{read, write},
        address_space::{Class, RANK_SHIFT, SHARED},
        context::{Context, Step},
        decoder::{Decoded, Decoder, Sum},
        program::{Action, compute, effect},
        registers::Slot,
        rounding::{Format, Rounding},
    },
    lanes::each_lane,
    ptx::{Operand, Space, Type},
};

const CHUNK_BYTES: u32 = 16;
const TENSOR_ALIGNMENT: u64 = 128;

/// When each lane has committed its groups of stores.
#[derive(Default)]
pub struct BulkGroups(Vec<(usize, u32)>);

/// The side of a copy that is not the box in shared memory.
enum Far {
    Linear { address: Sum, bytes: Slot },
    Tensor { map: Sum, corner: Vec<Slot> },
}

struct Copy {
    near: Sum,
    near_site: usize,
    far: Far,
    far_space: Space,
    far_site: usize,
}

/// Bytes on their way, with the poisoned ones by their offsets.
struct Staged {
    bytes: Vec<u8>,
    taints: Vec<(u32, Taint)>,
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    decoder.ignore(&["async", "bulk", "tile", "L2::cache_hint"]);
    if decoder.flag("prefetch") {
        decoder.ignore_all();
        return Ok(compute(|_, _| {}));
    } else if decoder.flag("commit_group") {
        return Ok(effect(|context, lanes| {
            let Some(now) = context.tick() else { return Ok(()) };
            context.warp.bulk_groups.0.extend(each_lane(lanes).map(|lane| (lane, now)));
            Ok(())
        }));
    } else if decoder.flag("wait_group") {
        let only_reads = decoder.flag("read");
        let newest = decoder.literal(0)? as usize;
        return Ok(effect(move |context, lanes| {
            each_lane(lanes).for_each(|lane| wait(context, lane, newest, only_reads));
            Ok(())
        }));
    }
    let spaces = [decoder.space(), decoder.space()];
    let reduction = decoder.flag("reduce").then(|| take_operation(decoder)).transpose()?.map(String::from);
    match spaces {
        [Space::Shared, far_space @ (Space::Global | Space::Shared)]
            if reduction.is_none() && decoder.flag("mbarrier::complete_tx::bytes") =>
        {
            let copy = Copy::decode(decoder, far_space, Access::Read)?;
            let next = if let Far::Linear { .. } = copy.far { 3 } else { 2 };
            let barrier = mbarrier::Operand::decode(decoder, next, Space::Shared, Access::Atomic)?;
            let ranks =
                decoder.flag("multicast::cluster").then(|| decoder.source(next + 1, Type::Bits(16))).transpose()?;
            Ok(effect(move |context, lanes| {
                each_lane(lanes).try_for_each(|lane| copy.load(context, lane, barrier, ranks))
            }))
        }
        [Space::Global, Space::Shared] if decoder.flag("bulk_group") => {
            let kind = decoder.take(Type::named);
            let copy =
                Copy::decode(decoder, Space::Global, if reduction.is_some() { Access::Atomic } else { Access::Write })?;
            Ok(effect(move |context, lanes| {
                each_lane(lanes).try_for_each(|lane| copy.store(context, lane, reduction.as_deref(), kind))
            }))
        }
        _ => Err(decoder.unsupported()),
    }
}

fn wait(context: &mut Context, lane: usize, newest: usize, only_reads: bool) {
    let warp = &mut *context.warp;
    let Some(&(_, time)) = warp.bulk_groups.0.iter().rev().filter(|group| group.0 == lane).nth(newest) else { return };
    let thread = warp.order.thread(lane);
    let mut ended = Clock::of_queue(warp.order.block, Queue::bulk_reads(thread), time);
    if !only_reads {
        ended.join(&Clock::of_queue(warp.order.block, Queue::bulk_writes(thread), time));
    }
    warp.order.knowledge.acquired.add(1 << lane, warp.alive, &ended);
}

fn type_of(element: TensorElement) -> Type {
    match element {
        TensorElement::U8 | TensorElement::U16 | TensorElement::U32 | TensorElement::U64 => {
            Type::Unsigned(8 * element.bytes())
        }
        TensorElement::S32 | TensorElement::S64 => Type::Signed(8 * element.bytes()),
        TensorElement::F16 => Type::F16,
        TensorElement::Bf16 => Type::Bf16,
        TensorElement::F64 => Type::F64,
        TensorElement::F32 | TensorElement::F32Ftz | TensorElement::Tf32 | TensorElement::Tf32Ftz => Type::F32,
    }
}

/// Where a byte of a box lies, given where it would with no swizzle.
pub fn swizzled(offset: u32, mask: u32) -> u32 {
    offset ^ (offset >> 7 & mask) << 4
}

impl Context<'_, '_> {
    /// The region and the host address of bytes that asynchronous work touches. None if it is to touch nothing.
    pub fn reach(&mut self, site: usize, lane: usize, address: u64, bytes: u32) -> Step<Option<(usize, u64, *mut u8)>> {
        let Some(index) = self.enter_region(site, address, bytes, lane)? else { return Ok(None) };
        let owner = self.owner_of(index);
        let region = &self.grid.space.regions[index];
        let base = match region.class {
            Class::Shared { .. } if self.cluster.blocks[owner].barriers.live_warps == 0 => {
                return Err(self.fault(lane, FaultKind::IllegalAddress, "a bulk copy to a block that has ended"));
            }
            Class::Shared { .. } => self.cluster.blocks[owner].shared.as_mut_ptr() as u64,
            _ if region.contents == Contents::Sparse => return Ok(None),
            _ => 0,
        };
        let offset = address - region.start;
        Ok(Some((index, offset, (base + region.host + offset) as *mut u8)))
    }
}

impl Copy {
    fn decode(decoder: &mut Decoder, far_space: Space, far_access: Access) -> Decoded<Self> {
        let loads = far_access == Access::Read;
        let far_index = usize::from(loads);
        let near_access = if loads { Access::Write } else { Access::Read };
        let (near, near_site) = decoder.site(1 - far_index, Space::Shared, near_access, CHUNK_BYTES)?;
        let (far, far_site) = if decoder.flag("tensor") {
            let rank = decoder.required(|name| name.strip_suffix('d')?.parse::<usize>().ok())?;
            let (map, corner) = match decoder.operand(far_index)? {
                Operand::Address(parts)
                    if let [map, Operand::Vector(corner)] = &parts[..]
                        && corner.len() == rank =>
                {
                    (map, corner)
                }
                _ => return Err(decoder.malformed("needs a tensor map and its coordinates")),
            };
            let corner =
                corner.iter().map(|coordinate| decoder.value(coordinate, Type::S32)).collect::<Decoded<_>>()?;
            (Far::Tensor { map: decoder.address(map)?, corner }, decoder.plain_site(far_space, far_access, CHUNK_BYTES))
        } else {
            let (address, site) = decoder.site(far_index, far_space, far_access, CHUNK_BYTES)?;
            (Far::Linear { address, bytes: decoder.source(2, Type::U32)? }, site)
        };
        let scope = (far_access == Access::Atomic).then_some(Scope::Device);
        let [near_site, far_site] = [near_site, Site { scope, ..far_site }]
            .map(|site| decoder.add_site(Site { engine: Engine::BulkCopy, cache: Cache::Shared, ..site }));
        Ok(Self { near, near_site, far, far_space, far_site })
    }

    /// With the box's shared address.
    fn layout(&self, context: &mut Context, lane: usize) -> Step<(Layout, u64)> {
        let near = context.addresses(self.near, Space::Shared)[lane];
        let (layout, slip) = match &self.far {
            &Far::Linear { address, bytes } => {
                let address = context.addresses(address, self.far_space)[lane];
                let bytes = context.warp.registers.get(bytes, lane) as u32;
                let rows = vec![Row { address, offset: 0, bytes }];
                let is_aligned = (near | address | u64::from(bytes)).is_multiple_of(CHUNK_BYTES.into());
                let slip = (!is_aligned).then_some("its addresses and its size must be multiples of 16 bytes");
                (Layout { rows, span: bytes, bytes, swizzle_mask: 0, map: None }, slip)
            }
            Far::Tensor { map, corner } => {
                let map = context.tensor_map_at(lane, context.addresses(*map, Space::Generic)[lane])?;
                if usize::from(map.rank) != corner.len() {
                    let cause = format!(
                        "crash: a copy with {} coordinates, from a tensor map of rank {}",
                        corner.len(),
                        map.rank
                    );
                    return Err(context.fault(lane, FaultKind::Crash, &cause));
                }
                let corner: Vec<i64> =
                    corner.iter().map(|&slot| (context.warp.registers.get(slot, lane) as i32).into()).collect();
                let slip = match corner[0] * i64::from(map.element.bytes()) % i64::from(CHUNK_BYTES) {
                    0 => (!near.is_multiple_of(TENSOR_ALIGNMENT))
                        .then_some("its box must start at a multiple of 128 bytes of shared memory"),
                    _ => Some("its box must start at a multiple of 16 bytes of the tensor's row"),
                };
                (layout_of(map, &corner), slip)
            }
        };
        if let Some(slip) = slip {
            return Err(context.fault(lane, FaultKind::Misaligned, &format!("misaligned bulk copy: {slip}")));
        }
        // Its size is known to be sane once it lies in shared memory.
        context.reach(self.near_site, lane, near, layout.span)?;
        if let Some(tally) = context.grid.tally.as_mut().filter(|_| self.far_space == Space::Global) {
            let sectors =
                layout.rows.iter().map(|row| (row.address + u64::from(row.bytes)).div_ceil(32) - row.address / 32);
            let ideal = layout.rows.iter().map(|row| u64::from(row.bytes)).sum::<u64>().div_ceil(32);
            let site = &context.grid.kernel.program.sites[self.far_site];
            tally.count_sectors(site, sectors.sum(), ideal);
            let rows = layout.rows.iter().map(|row| row.address..row.address + u64::from(row.bytes));
            context.trace_ranges(site, rows, ideal.div_ceil(4));
        }
        Ok((layout, near))
    }

    /// Reads one row into the staging area.
    fn gather(
        context: &mut Context,
        site: usize,
        lane: usize,
        queue: (u32, Queue),
        row: &Row,
        staged: &mut Staged,
    ) -> Step {
        let Some((region, offset, host)) = context.reach(site, lane, row.address, row.bytes)? else { return Ok(()) };
        let target = &mut staged.bytes[row.offset as usize..][..row.bytes as usize];
        // SAFETY: the region holds these bytes.
        unsafe { std::ptr::copy_nonoverlapping(host, target.as_mut_ptr(), target.len()) };
        let range = offset..offset + u64::from(row.bytes);
        for undefined in context.judge_ranges(site, region, lane, queue, std::slice::from_ref(&range))? {
            let bytes = undefined.offsets.map(|byte| (row.offset + (byte - offset) as u32, undefined.taint.part(0, 1)));
            staged.taints.extend(bytes);
        }
        Ok(())
    }

    fn load(&self, context: &mut Context, lane: usize, barrier: mbarrier::Operand, ranks: Option<Slot>) -> Step {
        let (layout, near) = self.layout(context, lane)?;
        let barrier_address = context.addresses(barrier.address, Space::Shared)[lane];
        let in_block = |address: u64, rank: usize| {
            SHARED + (address - SHARED) % (1 << RANK_SHIFT) + ((rank as u64 + 1) << RANK_SHIFT)
        };
        let destinations: Vec<(u64, u64)> = match ranks.map(|slot| context.warp.registers.get(slot, lane) as u16) {
            Some(ranks) => {
                each_lane(ranks.into()).map(|rank| (in_block(near, rank), in_block(barrier_address, rank))).collect()
            }
            None => vec![(near, barrier_address)],
        };
        let mut staged = None;
        for (near, barrier_address) in destinations {
            let Some(&(_, place)) = barrier.places(context, &[barrier_address; 32], 1 << lane)?.first() else {
                continue;
            };
            let Some((region, offset, host)) = context.reach(self.near_site, lane, near, layout.span)? else {
                continue;
            };
            let queue = (context.cluster.blocks[place.rank].serial, Queue::mbarrier(place.offset));
            let staged = match &staged {
                Some(staged) => staged,
                None => staged.insert(self.read_tensor(context, lane, queue, &layout)?),
            };
            let range = offset..offset + u64::from(layout.span);
            context.judge_ranges(self.near_site, region, lane, queue, std::slice::from_ref(&range))?;
            let moved =
                |byte: u32| swizzled((near as u32).wrapping_add(byte), layout.swizzle_mask).wrapping_sub(near as u32);
            for (chunk, start) in
                staged.bytes.chunks_exact(CHUNK_BYTES as usize).zip((0..).step_by(CHUNK_BYTES as usize))
            {
                // SAFETY: the region holds the span, and a swizzle moves a chunk only within its row.
                unsafe { std::ptr::copy_nonoverlapping(chunk.as_ptr(), host.add(moved(start) as usize), chunk.len()) };
            }
            context
                .store_taints(staged.taints.iter().map(|&(byte, taint)| (lane, near + u64::from(moved(byte)), taint)));
            let change = Change { expected_bytes: -i64::from(layout.bytes), ..Change::default() };
            context.change_mbarrier(lane, place, change, &Clock::default())?;
        }
        Ok(())
    }

    fn read_tensor(&self, context: &mut Context, lane: usize, queue: (u32, Queue), layout: &Layout) -> Step<Staged> {
        // All ones is a NaN in every format.
        let fill = if layout.map.is_some_and(|map| map.fills_with_nan) { u8::MAX } else { 0 };
        let mut staged = Staged { bytes: vec![fill; layout.span as usize], taints: Vec::new() };
        layout.rows.iter().try_for_each(|row| Self::gather(context, self.far_site, lane, queue, row, &mut staged))?;
        if layout.map.is_some_and(|map| matches!(map.element, TensorElement::Tf32 | TensorElement::Tf32Ftz)) {
            for word in staged.bytes.as_chunks_mut().0 {
                *word = (Format::Tf32.round(f32::from_le_bytes(*word).into(), Rounding::Nearest) as f32).to_le_bytes();
            }
        }
        Ok(staged)
    }

    fn store(&self, context: &mut Context, lane: usize, reduction: Option<&str>, kind: Option<Type>) -> Step {
        let (layout, near) = self.layout(context, lane)?;
        let kind = kind.or(layout.map.map(|map| type_of(map.element))).unwrap_or(Type::U32);
        let update = reduction.map(|operation| update_of(operation, kind, Space::Global));
        let update = update
            .map(|found| {
                found.ok_or_else(|| {
                    context.fault(lane, FaultKind::Unsupported, "the emulator lacks this bulk reduction")
                })
            })
            .transpose()?;
        if context.reach(self.near_site, lane, near, layout.span)?.is_none() {
            return Ok(());
        }
        let block = context.warp.order.block;
        let thread = context.warp.order.thread(lane);
        let mut staged = Staged { bytes: vec![0; layout.span as usize], taints: Vec::new() };
        let whole = Row { address: near, offset: 0, bytes: layout.span };
        Self::gather(context, self.near_site, lane, (block, Queue::bulk_reads(thread)), &whole, &mut staged)?;
        let moved =
            |byte: u32| swizzled((near as u32).wrapping_add(byte), layout.swizzle_mask).wrapping_sub(near as u32);
        let chunks = (0..layout.span).step_by(CHUNK_BYTES as usize);
        let bytes: Vec<u8> =
            chunks.flat_map(|start| &staged.bytes[moved(start) as usize..][..CHUNK_BYTES as usize]).copied().collect();
        let mut stored = Vec::new();
        for row in &layout.rows {
            let Some((region, offset, host)) = context.reach(self.far_site, lane, row.address, row.bytes)? else {
                continue;
            };
            let range = offset..offset + u64::from(row.bytes);
            let queue = (block, Queue::bulk_writes(thread));
            let undefined = context.judge_ranges(self.far_site, region, lane, queue, std::slice::from_ref(&range))?;
            undefined.first().inspect(|undefined| context.use_poison(undefined.taint, "is updated"));
            let source = &bytes[row.offset as usize..][..row.bytes as usize];
            if let Some(update) = &update {
                for (part, pointer) in
                    source.chunks_exact(kind.bytes() as usize).zip((host as u64..).step_by(kind.bytes() as usize))
                {
                    // SAFETY: the region holds the row, and the part is one element.
                    unsafe {
                        let [old, operand] =
                            [pointer, part.as_ptr() as u64].map(|at| kind.extend(read(at, kind.bytes())));
                        write(pointer, kind.bytes(), update([old, operand, 0]));
                    }
                }
            } else {
                // SAFETY: the region holds the row.
                unsafe { std::ptr::copy_nonoverlapping(source.as_ptr(), host, source.len()) };
            }
            let in_row =
                staged.taints.iter().filter_map(|&(byte, taint)| Some((moved(byte).checked_sub(row.offset)?, taint)));
            stored.extend(
                in_row
                    .filter(|&(byte, _)| byte < row.bytes)
                    .take(CHUNK_BYTES as usize)
                    .map(|(byte, taint)| (lane, row.address + u64::from(byte), taint)),
            );
        }
        context.store_taints(stored);
        context.grid.activity.wrote_memory = true;
        Ok(())
    }
}
