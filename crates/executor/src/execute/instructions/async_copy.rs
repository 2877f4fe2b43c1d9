//! `cp.async`. A copy lands when it is waited for, and no sooner.

use lltm_protocol::line_masks;

use super::{load_store::ignore_cache_hints, mbarrier};
use crate::{
    checks::{Access, Cache, Engine, Site, Taint},
    execute::{
        access::read,
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        program::{Action, effect},
        registers::Width,
    },
    lanes::{each_lane, mask_where},
    ptx::{Operand, Space, Type},
};

/// A warp's copies that have not landed.
#[derive(Default)]
pub struct AsyncCopies {
    pending: Vec<Pending>,
    /// How many groups each lane has committed.
    committed: [u32; 32],
}

struct Pending {
    lane: usize,
    group: u32,
    /// In the block's shared memory.
    offset: usize,
    bytes: u32,
    data: [u8; 16],
    /// The shared address, and the taint of each half of the data.
    address: u64,
    taints: [Taint; 2],
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    if !decoder.flag("async") {
        return Err(decoder.unsupported());
    }
    match decoder.one_of(&["commit_group", "wait_group", "wait_all", "mbarrier"]) {
        None => start(decoder),
        Some("mbarrier") => mbarrier::arrive_after_copies(decoder),
        Some("commit_group") => Ok(effect(|context, lanes| {
            each_lane(lanes).for_each(|lane| context.warp.copies.committed[lane] += 1);
            Ok(())
        })),
        Some(wait) => {
            let newest = if wait == "wait_group" { Some(decoder.literal(0)?) } else { None };
            Ok(effect(move |context, lanes| {
                land(context, lanes, newest);
                Ok(())
            }))
        }
    }
}

/// Lands the lanes' committed copies but for those of the `newest` groups; or else all their copies.
pub fn land(context: &mut Context, lanes: u32, newest: Option<u64>) {
    let AsyncCopies { pending, committed } = &mut context.warp.copies;
    let block = &mut context.cluster.blocks[context.warp.rank];
    let is_due = |copy: &mut Pending| {
        lanes >> copy.lane & 1 != 0 && newest.is_none_or(|newest| u64::from(committed[copy.lane] - copy.group) > newest)
    };
    let mut landed: Vec<(u64, u128)> = Vec::new();
    let mut poisoned = Vec::new();
    for Pending { lane, offset, bytes, data, address, taints, .. } in pending.extract_if(.., is_due) {
        bytemuck::cast_slice_mut(&mut block.shared)[offset..][..bytes as usize]
            .copy_from_slice(&data[..bytes as usize]);
        for (line, mask) in line_masks(offset as u64..offset as u64 + u64::from(bytes)) {
            match landed.last_mut() {
                Some((last, known)) if *last == line => *known |= mask,
                _ => landed.push((line, mask)),
            }
        }
        let halves = taints.into_iter().zip([address, address + 8]).filter(|(taint, _)| !taint.is_clean());
        poisoned.extend(halves.map(|(taint, address)| (lane, address, taint)));
    }
    for (line, bytes) in landed.into_iter().filter(|_| context.grid.is_checked) {
        block.histories[line as usize].land(bytes, &context.warp.order, context.grid.now);
    }
    context.store_taints(poisoned);
}

fn start(decoder: &mut Decoder) -> Decoded<Action> {
    let has_policy = decoder.flag("L2::cache_hint");
    let cache = if decoder.flag("cg") { Cache::Shared } else { Cache::Local };
    ignore_cache_hints(decoder);
    let bytes = decoder.literal(2)?;
    if [decoder.space(), decoder.space()] != [Space::Shared, Space::Global] || ![4, 8, 16].contains(&bytes) {
        return Err(decoder.unsupported());
    }
    let bytes = bytes as u32;
    // It is the count of bytes to read, or a predicate that says to read none. Zeros fill the rest.
    let length = match decoder.instruction.operands.get(3).filter(|_| decoder.operand_count() > 4 || !has_policy) {
        Some(Operand::Name(name)) if let Some(slot) = decoder.register(name) => slot,
        Some(_) => decoder.source(3, Type::U32)?,
        None => decoder.number(Type::U32, bytes.into()),
    };
    let (target, target_site) = decoder.site(0, Space::Shared, Access::Write, bytes)?;
    let (source, source_site) = decoder.site(1, Space::Global, Access::Read, bytes)?;
    let target_site = Site { engine: Engine::LaneCopy, ..target_site };
    let source_site = Site { engine: Engine::LaneCopy, cache, ..source_site };
    let [target_site, whole_site] = [target_site, source_site].map(|site| decoder.add_site(site));
    // A short copy may end anywhere, so it is read a byte at a time.
    let byte_site = decoder.add_site(Site { bytes: 1, ..source_site });
    Ok(effect(move |context, lanes| {
        let lengths: [u64; 32] = std::array::from_fn(|lane| match context.warp.registers.get(length, lane) {
            is_ignored if length.width == Width::Predicate => (1 - is_ignored) * u64::from(bytes),
            length => length,
        });
        let (data, taints) =
            fetch(context, [whole_site, byte_site], context.addresses(source, Space::Global), &lengths, lanes)?;
        let addresses = context.addresses(target, Space::Shared);
        let pointers = context.locate(target_site, &addresses, lanes)?;
        for lane in each_lane(lanes) {
            let block = &context.cluster.blocks[context.warp.rank];
            let offset = pointers[lane].wrapping_sub(block.shared.as_ptr() as u64);
            if offset >= context.grid.space.shared_bytes.into() {
                return Err(context.fault(
                    lane,
                    crate::FaultKind::IllegalAddress,
                    "cp.async to another block's memory",
                ));
            }
            let group = context.warp.copies.committed[lane];
            context.warp.copies.pending.push(Pending {
                lane,
                group,
                offset: offset as usize,
                bytes,
                data: data[lane],
                address: addresses[lane],
                taints: taints[lane],
            });
        }
        Ok(())
    }))
}

/// Each lane's bytes, and the taints of their halves.
type Fetched = ([[u8; 16]; 32], [[Taint; 2]; 32]);

fn fetch(
    context: &mut Context,
    [whole_site, byte_site]: [usize; 2],
    addresses: [u64; 32],
    lengths: &[u64; 32],
    lanes: u32,
) -> Step<Fetched> {
    let bytes = u64::from(context.grid.kernel.program.sites[whole_site].bytes);
    let mut data = [[0; 16]; 32];
    let whole = lanes & mask_where(|lane| lengths[lane] >= bytes);
    let pointers = context.locate(whole_site, &addresses, whole)?;
    for lane in each_lane(whole) {
        // SAFETY: the site's bytes, of which there are at most 16, are readable at each lane's pointer.
        unsafe { std::ptr::copy_nonoverlapping(pointers[lane] as *const u8, data[lane].as_mut_ptr(), bytes as usize) }
    }
    let suspects = &context.grid.suspects;
    let mut taints = [[Taint::default(); 2]; 32];
    each_lane(suspects.lanes).for_each(|lane| taints[lane] = [0, 8].map(|first| suspects.taint_of(lane, first, 8)));
    // One request is counted for the short copies, by their first bytes.
    let mut tally = None;
    for index in 0..bytes {
        let short = lanes & !whole & mask_where(|lane| lengths[lane] > index);
        if short == 0 {
            break;
        }
        let pointers = context.locate(byte_site, &addresses.map(|address| address.wrapping_add(index)), short)?;
        tally = tally.or(context.grid.tally.take());
        // SAFETY: one byte is readable at each lane's pointer.
        each_lane(short).for_each(|lane| data[lane][index as usize] = unsafe { read(pointers[lane], 1) } as u8);
        for lane in each_lane(context.grid.suspects.lanes) {
            let half = &mut taints[lane][index as usize / 8];
            *half = half.union(context.grid.suspects.taint_of(lane, 0, 1).moved_up(index as u32 % 8));
        }
    }
    context.grid.tally = context.grid.tally.take().or(tally);
    Ok((data, taints))
}
