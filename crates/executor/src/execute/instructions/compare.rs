//! Comparisons and selections.

use std::cmp::Ordering;

use super::{float::Floats, lanewise};
use crate::{
    execute::{
        decoder::{Decoded, Decoder},
        program::{Action, compute},
        rounding::power_of_two,
    },
    lanes::each_lane,
    ptx::{Opcode, Type},
};

/// The outcomes for which a comparison holds.
#[derive(Clone, Copy)]
pub struct Comparison {
    pub less: bool,
    pub equal: bool,
    pub greater: bool,
    pub unordered: bool,
}

impl Comparison {
    pub fn named(name: &str) -> Option<Self> {
        let (less, equal, greater) = match name.strip_suffix('u').unwrap_or(name) {
            "eq" => (false, true, false),
            "ne" => (true, false, true),
            "lt" => (true, false, false),
            "le" => (true, true, false),
            "gt" => (false, false, true),
            "ge" => (false, true, true),
            "lo" => (true, false, false),
            "ls" => (true, true, false),
            "hi" => (false, false, true),
            "hs" => (false, true, true),
            "num" => (true, true, true),
            "nan" => (false, false, false),
            _ => return None,
        };
        Some(Self { less, equal, greater, unordered: name == "nan" || name.ends_with('u') })
    }

    fn holds(self, order: Option<Ordering>) -> bool {
        match order {
            Some(Ordering::Less) => self.less,
            Some(Ordering::Equal) => self.equal,
            Some(Ordering::Greater) => self.greater,
            None => self.unordered,
        }
    }
}

pub fn compare(decoder: &mut Decoder) -> Decoded<Action> {
    let comparison = decoder.required(Comparison::named)?;
    let result = if decoder.instruction.opcode == Opcode::Set { decoder.kind()? } else { Type::Pred };
    let kind = decoder.kind()?;
    let logic = decoder.one_of(&["and", "or", "xor"]);
    let floats = Floats::plain(kind).map(|floats| floats.with_modifiers(decoder));
    let [a, b] = decoder.sources([kind; 2])?;
    let other = if logic.is_some() { decoder.source(3, Type::Pred)? } else { decoder.number(Type::Pred, 1) };
    let combine: fn(bool, bool) -> bool = match logic {
        Some("or") => |a, b| a | b,
        Some("xor") => |a, b| a ^ b,
        _ => |a, b| a & b,
    };
    let (target, second_target) = decoder.destination_pair(result)?;
    let is_packed = floats.is_some_and(|floats| floats.packed == 2);
    let truth =
        Floats::plain(result).map_or(if is_packed { 0xffff } else { u64::MAX }, |result| result.format.encode(1.0));
    Ok(compute(move |registers, lanes| {
        for lane in each_lane(lanes) {
            let [a, b, other] = registers.get_each([a, b, other], lane);
            let holds = |index| match floats {
                Some(floats) => comparison.holds(floats.read(a, index).partial_cmp(&floats.read(b, index))),
                None => comparison.holds(Some(kind.integer(a).cmp(&kind.integer(b)))),
            };
            let first = holds(0);
            let [first, second] =
                [first, if is_packed { holds(1) } else { !first }].map(|held| u64::from(combine(held, other != 0)));
            registers.set(target, lane, (first * truth) | if is_packed { (second * truth) << 16 } else { 0 });
            second_target.inspect(|&slot| registers.set(slot, lane, second));
        }
    }))
}

pub fn select(decoder: &mut Decoder) -> Decoded<Action> {
    let kind = decoder.kind()?;
    if decoder.instruction.opcode == Opcode::Selp {
        return lanewise(
            decoder,
            kind,
            [kind, kind, Type::Pred],
            |[a, b, chooses_a]| if chooses_a != 0 { a } else { b },
        );
    }
    let tested = decoder.kind()?;
    let floats = Floats::plain(tested).map(|floats| floats.with_modifiers(decoder));
    lanewise(decoder, kind, [kind, kind, tested], move |[a, b, c]| {
        if floats.map_or(tested.integer(c) >= 0, |floats| floats.read(c, 0) >= 0.0) { a } else { b }
    })
}

pub fn classify(decoder: &mut Decoder) -> Decoded<Action> {
    let floats = Floats::take(decoder)?;
    let test = decoder.required(|name| {
        Some::<fn(f64, bool) -> bool>(match name {
            "finite" => |value, _| value.is_finite(),
            "infinite" => |value, _| value.is_infinite(),
            "number" => |value, _| !value.is_nan(),
            "notanumber" => |value, _| value.is_nan(),
            "normal" => |value, is_subnormal| value.is_finite() && !is_subnormal,
            "subnormal" => |_, is_subnormal| is_subnormal,
            _ => return None,
        })
    })?;
    lanewise(decoder, Type::Pred, [floats.kind], move |[bits]| {
        let value = floats.read(bits, 0);
        test(value, value != 0.0 && value.abs() < power_of_two(floats.format.least_exponent())).into()
    })
}
