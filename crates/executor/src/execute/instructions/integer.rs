//! Integer arithmetic.

use super::lanewise;
use crate::{
    execute::{
        decoder::{Decoded, Decoder},
        poisoning::Source,
        program::{Action, compute, effect},
    },
    lanes::each_lane,
    ptx::{Opcode, Type},
};

fn integer_kind(decoder: &mut Decoder) -> Decoded<Type> {
    decoder.required(|name| Type::named(name).filter(|kind| matches!(kind, Type::Signed(_) | Type::Unsigned(_))))
}

/// A sum or difference, of which the first term may be a part of a product.
pub fn sum(decoder: &mut Decoder) -> Decoded<Action> {
    let opcode = decoder.instruction.opcode;
    let kind = integer_kind(decoder)?;
    let multiplies = matches!(opcode, Opcode::Mul | Opcode::Mul24 | Opcode::Mad | Opcode::Mad24 | Opcode::Madc);
    let part = if multiplies { decoder.one_of(&["lo", "hi", "wide"]) } else { Some("lo") };
    let (factor, shift, result) = match (part, matches!(opcode, Opcode::Mul24 | Opcode::Mad24), kind) {
        (Some("lo"), false, _) => (kind, 0, kind),
        (Some("hi"), false, _) => (kind, kind.bits(), kind),
        (Some("wide"), false, Type::Signed(bits @ ..=32)) => (kind, 0, Type::Signed(2 * bits)),
        (Some("wide"), false, Type::Unsigned(bits @ ..=32)) => (kind, 0, Type::Unsigned(2 * bits)),
        (Some(part @ ("lo" | "hi")), true, _) => (
            if kind.is_signed() { Type::Signed(24) } else { Type::Unsigned(24) },
            if part == "hi" { 16 } else { 0 },
            kind,
        ),
        _ => return Err(decoder.unsupported()),
    };
    let saturates = decoder.flag("sat");
    let sets_carry = decoder.flag("cc");
    let takes_carry = matches!(opcode, Opcode::Addc | Opcode::Subc | Opcode::Madc);
    let zero = decoder.number(result, 0);
    let one = decoder.number(kind, 1);
    let [left, right, addend] = match opcode {
        Opcode::Mul | Opcode::Mul24 => [decoder.source(1, kind)?, decoder.source(2, kind)?, zero],
        _ if multiplies => decoder.sources([kind, kind, result])?,
        _ => [decoder.source(1, kind)?, one, decoder.source(2, kind)?],
    };
    let target = decoder.destination(result)?;
    let carry = decoder.linker.carry;
    // The machine subtracts by adding the complement, so its flag is set when there is no borrow.
    let subtracts = matches!(opcode, Opcode::Sub | Opcode::Subc);
    let sign = if subtracts { -1 } else { 1 };
    // A carry is that of the sum of unsigned numbers.
    let terms = if saturates { result } else { Type::Unsigned(result.bits()) };
    Ok(compute(move |registers, lanes| {
        for lane in each_lane(lanes) {
            let [left, right, addend, carried] = registers.get_each([left, right, addend, carry], lane);
            let first = (factor.integer(left).wrapping_mul(factor.integer(right)) >> shift) as u64;
            let sum = terms.integer(first)
                + sign * (terms.integer(addend) + i128::from(takes_carry && (carried != 0) != subtracts));
            registers.set(target, lane, result.extend(if saturates { result.saturate(sum) } else { sum } as u64));
            if sets_carry {
                registers.set(carry, lane, ((sum != terms.saturate(sum)) != subtracts).into());
            }
        }
    }))
}

/// A card gives some value for a division by zero, which is poison.
pub fn divide(decoder: &mut Decoder) -> Decoded<Action> {
    let kind = integer_kind(decoder)?;
    let wants_remainder = decoder.instruction.opcode == Opcode::Rem;
    let target = decoder.destination(kind)?;
    let sources = decoder.sources([kind; 2])?;
    Ok(effect(move |context, lanes| {
        let mut last = None;
        for lane in each_lane(lanes) {
            let operands @ [a, b] = context.warp.registers.get_each(sources, lane).map(|bits| kind.extend(bits));
            if b == 0 && context.grid.is_checked && context.warp.poison.get(target, lane).is_clean() {
                let taint = context.new_origin(lane, Source::DivisionByZero);
                context.set_taint(target, lane, taint);
            }
            let result = match (last, b, kind.is_signed(), wants_remainder) {
                // Lanes often divide the same numbers, such as a block's index by a size.
                (Some((same, result)), ..) if same == operands => result,
                (_, 0, ..) => u64::MAX,
                (.., true, false) => (a as i64).wrapping_div(b as i64) as u64,
                (.., true, true) => (a as i64).wrapping_rem(b as i64) as u64,
                (.., false, false) => a / b,
                (.., false, true) => a % b,
            };
            last = Some((operands, result));
            context.warp.registers.set(target, lane, kind.extend(result));
        }
        Ok(())
    }))
}

/// What depends on a sign or on an order.
pub fn choose(decoder: &mut Decoder) -> Decoded<Action> {
    let kind = integer_kind(decoder)?;
    let integer = move |bits| kind.integer(bits);
    match decoder.instruction.opcode {
        Opcode::Abs => lanewise(decoder, kind, [kind], move |[a]| integer(a).unsigned_abs() as u64),
        Opcode::Neg => lanewise(decoder, kind, [kind], |[a]| a.wrapping_neg()),
        Opcode::Sad => {
            lanewise(decoder, kind, [kind; 3], move |[a, b, c]| ((integer(a) - integer(b)).abs() + integer(c)) as u64)
        }
        opcode => {
            let pick = if opcode == Opcode::Min { i128::min } else { i128::max };
            let floor = if decoder.flag("relu") { 0 } else { i128::MIN };
            lanewise(decoder, kind, [kind; 2], move |[a, b]| pick(integer(a), integer(b)).max(floor) as u64)
        }
    }
}

pub fn dot(decoder: &mut Decoder) -> Decoded<Action> {
    let left = integer_kind(decoder)?;
    let right = integer_kind(decoder)?;
    let count = if decoder.instruction.opcode == Opcode::Dp4a { 4 } else { 2 };
    let first_byte = if decoder.one_of(&["lo", "hi"]) == Some("hi") { 2 } else { 0 };
    let part = |kind: Type, bits: u32, index: u32, word: u64| {
        if kind.is_signed() { Type::Signed(bits) } else { Type::Unsigned(bits) }.integer(word >> (bits * index))
    };
    lanewise(decoder, Type::U32, [Type::U32; 3], move |[a, b, c]| {
        let products = (0..count).map(|index| part(left, 32 / count, index, a) * part(right, 8, first_byte + index, b));
        (products.sum::<i128>() + i128::from(c)) as u64
    })
}
