//! Tensor maps in device code: reading one, editing one, and the rows of the box that it describes.

use lltm_protocol::{TensorElement, TensorMap};

use crate::{
    FaultKind,
    checks::Access,
    execute::{
        access::{read, write},
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        program::{Action, effect},
        registers::for_all_lanes,
    },
    lanes::each_lane,
    ptx::{Space, Type},
};

const WORDS: usize = 16;
const WORD_LANES: u32 = (1 << WORDS) - 1;

/// Bytes of global memory, and where they lie in a box that is not swizzled.
pub struct Row {
    pub address: u64,
    pub offset: u32,
    pub bytes: u32,
}

/// What one bulk copy moves.
pub struct Layout {
    /// Those inside the tensor.
    pub rows: Vec<Row>,
    /// What the box takes in shared memory.
    pub span: u32,
    /// What it counts for on an mbarrier.
    pub bytes: u32,
    /// The bits of an address's 16-byte chunk that its line's number flips.
    pub swizzle_mask: u32,
    pub map: Option<TensorMap>,
}

impl Context<'_, '_> {
    pub fn tensor_map_at(&mut self, lane: usize, address: u64) -> Step<TensorMap> {
        if !address.is_multiple_of(64) {
            return Err(self.fault(
                lane,
                FaultKind::Misaligned,
                "misaligned access: a tensor map needs a multiple of 64 bytes",
            ));
        }
        let mut words = [0; WORDS];
        for (word, address) in words.iter_mut().zip((address..).step_by(8)) {
            *word = self.peek(lane, address, 8)?;
        }
        let map = TensorMap::from_words(words);
        if let Some(defect) = map.defect() {
            return Err(self.fault(
                lane,
                FaultKind::Crash,
                &format!("crash: this is no valid tensor map, since {defect}"),
            ));
        }
        if map.interleave != 0 {
            return Err(self.fault(lane, FaultKind::Unsupported, "the emulator lacks interleaved tensor maps"));
        }
        Ok(map)
    }
}

/// The box whose first element has these coordinates.
pub fn layout_of(map: TensorMap, corner: &[i64]) -> Layout {
    let element = i64::from(map.element.bytes());
    let inner = map.axes[0];
    let row_bytes = u32::from(inner.box_size) * element as u32;
    let pitch = if map.swizzle == 0 { row_bytes } else { 16 << map.swizzle };
    let first = corner[0].max(0);
    let end = (corner[0] + i64::from(inner.box_size)).min(inner.size.into());
    let outer = || map.axes[1..corner.len()].iter().zip(&corner[1..]);
    let count: u32 = outer().map(|(axis, _)| u32::from(axis.box_size.div_ceil(axis.step))).fold(1, u32::saturating_mul);
    let row = |number: u32| {
        let mut rest = number;
        let mut address = map.address.wrapping_add((first * element) as u64);
        for (axis, start) in outer() {
            let length = u32::from(axis.box_size.div_ceil(axis.step));
            let index = start + i64::from(rest % length * u32::from(axis.step));
            rest /= length;
            (0..axis.size.into()).contains(&index).then_some(())?;
            address = address.wrapping_add((index as u64).wrapping_mul(axis.stride));
        }
        let offset = number * pitch + ((first - corner[0]) * element) as u32;
        Some(Row { address, offset, bytes: ((end - first) * element) as u32 })
    };
    let span = count.saturating_mul(pitch);
    // A box that is too large is refused for its span.
    let has_rows = first < end && span < 1 << 20;
    Layout {
        rows: (0..if has_rows { count } else { 0 }).filter_map(row).collect(),
        span,
        bytes: count.saturating_mul(row_bytes),
        swizzle_mask: (1 << map.swizzle) - 1,
        map: Some(map),
    }
}

/// PTX numbers three of the types differently from the driver.
fn element_numbered(number: u64) -> TensorElement {
    match number {
        8 => TensorElement::F32Ftz,
        9 => TensorElement::F64,
        10 => TensorElement::Bf16,
        _ => TensorElement::numbered(number as u32).unwrap_or_default(),
    }
}

/// Takes the map, an axis and the new value.
type Edit = fn(&mut TensorMap, usize, u64);

fn edit_named(field: &str) -> Option<Edit> {
    Some(match field {
        "global_address" => |map, _, value| map.address = value,
        "rank" => |map, _, value| map.rank = (value as u8).wrapping_add(1),
        "box_dim" => |map, axis, value| map.axes[axis].box_size = value as u16,
        "global_dim" => |map, axis, value| map.axes[axis].size = value as u32,
        "global_stride" => |map, axis, value| map.axes[(axis + 1) % map.axes.len()].stride = value,
        "element_stride" => |map, axis, value| map.axes[axis].step = value as u16,
        "elemtype" => |map, _, value| map.element = element_numbered(value),
        "interleave_layout" => |map, _, value| map.interleave = value as u8,
        "swizzle_mode" => |map, _, value| map.swizzle = value as u8,
        "fill_mode" => |map, _, value| map.fills_with_nan = value != 0,
        _ => return None,
    })
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    if decoder.flag("cp_fenceproxy") {
        return publish(decoder);
    }
    decoder.ignore(&["replace", "tile", "b1024"]);
    let edit = decoder.required(edit_named)?;
    let space = decoder.space();
    let kind = decoder.kind()?;
    let axis = if decoder.operand_count() > 2 { decoder.literal(1)? as usize } else { 0 };
    if axis >= lltm_protocol::MOST_DIMENSIONS {
        return Err(decoder.malformed("names an axis past the fifth"));
    }
    let value = decoder.source(decoder.operand_count() - 1, kind)?;
    let (address, site) = decoder.site(0, space, Access::Write, 8)?;
    let site = decoder.add_site(site);
    Ok(effect(move |context, lanes| {
        let addresses = context.addresses(address, space);
        for lane in each_lane(lanes) {
            let mut pointers = [0; WORDS];
            for (pointer, word) in pointers.iter_mut().zip(0..) {
                *pointer = context.locate(site, &[addresses[lane].wrapping_add(8 * word); 32], 1 << lane)?[lane];
                context.settle_opaque_clashes();
            }
            // SAFETY: a word is readable and writable at each pointer.
            let mut map = TensorMap::from_words(pointers.map(|pointer| unsafe { read(pointer, 8) }));
            edit(&mut map, axis, context.warp.registers.get(value, lane));
            // SAFETY: as above.
            pointers.into_iter().zip(map.to_words()).for_each(|(pointer, word)| unsafe { write(pointer, 8, word) });
        }
        Ok(())
    }))
}

/// `tensormap.cp_fenceproxy`: the warp copies a map from shared to global memory.
fn publish(decoder: &mut Decoder) -> Decoded<Action> {
    decoder.ignore_all();
    decoder.source(2, Type::U32)?;
    let (target, target_site) = decoder.site(0, Space::Global, Access::Write, 8)?;
    let (source, source_site) = decoder.site(1, Space::Shared, Access::Read, 8)?;
    let [target_site, source_site] = [target_site, source_site].map(|site| decoder.add_site(site));
    Ok(super::collective::whole_warp(decoder, move |context| {
        super::collective::order_memory(context, u32::MAX);
        let words = |start: u64| for_all_lanes(|lane| start.wrapping_add(8 * lane as u64));
        let from = context.locate(source_site, &words(context.addresses(source, Space::Shared)[0]), WORD_LANES)?;
        let to = context.locate(target_site, &words(context.addresses(target, Space::Global)[0]), WORD_LANES)?;
        context.settle_opaque_clashes();
        // SAFETY: a word is readable, or writable, at each lane's pointer.
        each_lane(WORD_LANES).for_each(|lane| unsafe { write(to[lane], 8, read(from[lane], 8)) });
        super::collective::order_memory(context, u32::MAX);
        Ok(())
    }))
}
