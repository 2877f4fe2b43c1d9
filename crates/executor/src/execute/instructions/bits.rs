//! Logic, shifts and bit fields.

use super::lanewise;
use crate::{
    execute::{
        decoder::{Decoded, Decoder},
        program::Action,
    },
    ptx::{Opcode, Type},
};

const U32: Type = Type::U32;

fn low_bits(count: u64) -> u64 {
    ((1u128 << count.min(64)) - 1) as u64
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let kind = decoder.kind()?;
    let width = u64::from(kind.bits());
    match decoder.instruction.opcode {
        Opcode::And => lanewise(decoder, kind, [kind; 2], |[a, b]| a & b),
        Opcode::Or => lanewise(decoder, kind, [kind; 2], |[a, b]| a | b),
        Opcode::Xor => lanewise(decoder, kind, [kind; 2], |[a, b]| a ^ b),
        Opcode::Not => lanewise(decoder, kind, [kind], |[a]| !a),
        Opcode::Cnot => lanewise(decoder, kind, [kind], |[a]| (a == 0).into()),
        Opcode::Shl => lanewise(decoder, kind, [kind, U32], |[a, count]| a.unbounded_shl(count as u32)),
        Opcode::Shr => {
            lanewise(decoder, kind, [kind, U32], move |[a, count]| (kind.integer(a) >> count.min(64)) as u64)
        }
        Opcode::Shf => {
            let is_left = decoder.one_of(&["l", "r"]) == Some("l");
            let clamps = clamps(decoder);
            lanewise(decoder, U32, [U32; 3], move |[low, high, count]| {
                let both = high << 32 | low;
                let count = limited(count, clamps);
                if is_left { both << count >> 32 } else { both >> count }
            })
        }
        Opcode::Lop3 => lanewise(decoder, U32, [U32; 4], |[a, b, c, table]| {
            let pick = |word: u64, row: u64, bit: u64| if row & bit != 0 { word } else { !word };
            let rows = (0..8).filter(|row| table >> row & 1 != 0);
            rows.fold(0, |result, row| result | pick(a, row, 4) & pick(b, row, 2) & pick(c, row, 1))
        }),
        Opcode::Popc => lanewise(decoder, U32, [kind], |[a]| a.count_ones().into()),
        Opcode::Clz => {
            lanewise(decoder, U32, [kind], move |[a]| u64::from((a << (64 - width)).leading_zeros()).min(width))
        }
        Opcode::Brev => lanewise(decoder, kind, [kind], move |[a]| a.reverse_bits() >> (64 - width)),
        Opcode::Bfind => {
            let gives_shift = decoder.flag("shiftamt");
            lanewise(decoder, U32, [kind], move |[a]| {
                let highest = if kind.integer(a) < 0 { !a } else { a }.checked_ilog2().map(u64::from);
                highest.map_or(u64::MAX, |bit| if gives_shift { width - 1 - bit } else { bit })
            })
        }
        Opcode::Bfe => lanewise(decoder, kind, [kind, U32, U32], move |[a, start, length]| {
            let field = (kind.integer(a) >> (start & 0xff).min(64)) as u64;
            let length = (length & 0xff).min(64) as u32;
            match length {
                0 => 0,
                _ => if kind.is_signed() { Type::Signed(length) } else { Type::Unsigned(length) }.extend(field),
            }
        }),
        Opcode::Bfi => lanewise(decoder, kind, [kind, kind, U32, U32], |[field, word, start, length]| {
            let place = |bits: u64| bits.unbounded_shl(start as u32 & 0xff);
            word & !place(low_bits(length & 0xff)) | place(field & low_bits(length & 0xff))
        }),
        Opcode::Prmt => lanewise(decoder, U32, [U32; 3], |[low, high, selectors]| {
            let byte = |selector: u64| {
                let byte = ((high << 32 | low) >> (8 * (selector & 7))) as u8;
                if selector & 8 == 0 { byte } else { (byte as i8 >> 7) as u8 }
            };
            u32::from_le_bytes([0, 4, 8, 12].map(|shift| byte(selectors >> shift))).into()
        }),
        Opcode::Bmsk => {
            let clamps = clamps(decoder);
            lanewise(decoder, U32, [U32; 2], move |[start, length]| {
                low_bits(limited(length, clamps)) << limited(start, clamps)
            })
        }
        Opcode::Szext => {
            let clamps = clamps(decoder);
            lanewise(decoder, kind, [kind, U32], move |[a, length]| match limited(length, clamps) as u32 {
                0 => 0,
                length => if kind.is_signed() { Type::Signed(length) } else { Type::Unsigned(length) }.extend(a),
            })
        }
        Opcode::Fns => lanewise(decoder, U32, [U32, U32, Type::Signed(32)], |[mask, base, offset]| {
            let offset = offset as i64;
            let base = base as i64 % 32;
            let (step, reach) = if offset == 0 { (0, 1) } else { (offset.signum(), 32) };
            let positions = (0..reach).map(|distance| base + step * distance).filter(|bit| (0..32).contains(bit));
            let mut set = positions.filter(|bit| mask >> bit & 1 != 0);
            set.nth(offset.unsigned_abs().saturating_sub(1) as usize).unwrap_or(-1) as u64
        }),
        _ => Err(decoder.unsupported()),
    }
}

fn clamps(decoder: &mut Decoder) -> bool {
    decoder.one_of(&["clamp", "wrap"]) == Some("clamp")
}

fn limited(count: u64, clamps: bool) -> u64 {
    if clamps { count.min(32) } else { count % 32 }
}
