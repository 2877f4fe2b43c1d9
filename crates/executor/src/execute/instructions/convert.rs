//! `cvt`.

use super::{float::Floats, lanewise};
use crate::{
    execute::{
        decoder::{Decoded, Decoder},
        program::Action,
        rounding::{Exact, Format, Rounding},
    },
    ptx::Type,
};

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let to = decoder.kind()?;
    let from = decoder.kind()?;
    if decoder.flag("pack") {
        return pack(decoder, to);
    }
    let to_whole = decoder.take(|name| Rounding::named(name.strip_suffix('i')?));
    let mode = decoder.take(Rounding::named).unwrap_or(Rounding::Nearest);
    let Some(result) = Floats::plain(to) else { return to_integer(decoder, to, from, to_whole) };
    let mut result = result.with_modifiers(decoder);
    let stays_finite = decoder.flag("satfinite");
    let Some(mut source) = Floats::plain(from) else {
        return lanewise(decoder, to, [from], move |[bits]| {
            result.write(Exact::scaled(from.integer(bits), 0).map_or(0.0, |exact| exact.round(result.format, mode)), 0)
        });
    };
    // `.ftz` is about f32 values alone.
    source.flushes = result.flushes && source.format == Format::F32;
    result.flushes &= result.format == Format::F32;
    let most = if stays_finite { result.format.largest() } else { f64::INFINITY };
    let convert = move |bits: u64, index: u32| {
        let value = source.read(bits, if source.packed == 2 { index } else { 0 });
        let value = result.format.round(to_whole.map_or(value, |mode| mode.to_whole(value)), mode);
        result.write(value.clamp(-most, most), index)
    };
    match (result.packed, source.packed) {
        (1, 1) => lanewise(decoder, to, [from], move |[bits]| convert(bits, 0)),
        (2, 1) => lanewise(decoder, to, [from; 2], move |[high, low]| convert(high, 1) | convert(low, 0)),
        (2, 2) => lanewise(decoder, to, [from], move |[bits]| convert(bits, 1) | convert(bits, 0)),
        _ => Err(decoder.unsupported()),
    }
}

/// `cvt.pack`: two saturated integers go below what the third operand holds.
fn pack(decoder: &mut Decoder, to: Type) -> Decoded<Action> {
    decoder.ignore(&["sat", "b32"]);
    let narrowed = move |bits: u64| Type::Unsigned(to.bits()).extend(to.saturate(Type::S32.integer(bits)) as u64);
    let both = move |high, low| narrowed(high) << to.bits() | narrowed(low);
    match to.bits() {
        16 => lanewise(decoder, Type::U32, [Type::S32; 2], move |[high, low]| both(high, low)),
        _ => lanewise(decoder, Type::U32, [Type::S32; 3], move |[high, low, rest]| rest << 16 | both(high, low)),
    }
}

fn to_integer(decoder: &mut Decoder, to: Type, from: Type, mode: Option<Rounding>) -> Decoded<Action> {
    let saturates = decoder.flag("sat");
    let Some(source) = Floats::plain(from) else {
        return lanewise(
            decoder,
            to,
            [from],
            move |[bits]| if saturates { to.saturate(from.integer(bits)) as u64 } else { bits },
        );
    };
    let source = source.with_modifiers(decoder);
    let mode = mode.ok_or_else(|| decoder.unsupported())?;
    let for_nan = if source.format == Format::F64 || to.bits() == 64 { 1 << (to.bits() - 1) } else { 0 };
    lanewise(decoder, to, [from], move |[bits]| match source.read(bits, 0) {
        value if value.is_nan() => for_nan,
        value => to.saturate(mode.to_whole(value) as i128) as u64,
    })
}
