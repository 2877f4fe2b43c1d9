//! Approximate instructions. Each errs by as much as the PTX manual allows, in a direction that its operands decide.

use super::float::Floats;
use crate::{
    execute::{
        decoder::{Decoded, Decoder},
        program::{Action, ApproximateSite, effect},
        rounding::{Format, Rounding, power_of_two},
    },
    lanes::each_lane,
    ptx::Opcode,
};

#[derive(Clone, Copy)]
enum Bound {
    Ulps(f64),
    /// The base-2 logarithms of the errors.
    Relative(f64),
    Absolute(f64),
    /// Absolute for results within ±1, and relative outside.
    Mixed(f64),
}

impl Bound {
    fn error_at(self, value: f64, format: Format) -> f64 {
        match self {
            Self::Ulps(count) => {
                let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).max(format.least_exponent());
                count * power_of_two(exponent - format.fraction_bits())
            }
            Self::Relative(bits) => value.abs() * bits.exp2(),
            Self::Absolute(bits) => bits.exp2(),
            Self::Mixed(bits) => value.abs().max(1.0) * bits.exp2(),
        }
    }
}

/// A divisor this large has a reciprocal that is flushed to zero.
fn fast_divide(a: f64, b: f64) -> f64 {
    if b.abs() > power_of_two(126) { a * 0f64.copysign(b) } else { a / b }
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let opcode = decoder.instruction.opcode;
    let is_full = decoder.one_of(&["approx", "full"]) == Some("full");
    let floats = Floats::take(decoder)?;
    let format = floats.format;
    // The fast forms for f64 read and write only the upper 32 bits.
    let is_coarse = format == Format::F64 && floats.flushes;
    let (function, bound): (fn(f64, f64) -> f64, Bound) = match (opcode, format) {
        (Opcode::Div, Format::F32) => (if is_full { |a, b| a / b } else { fast_divide }, Bound::Ulps(2.0)),
        (Opcode::Rcp, Format::F32 | Format::F64) => (|a, _| a.recip(), Bound::Ulps(1.0)),
        (Opcode::Sqrt, Format::F32) => (|a, _| a.sqrt(), Bound::Relative(-23.0)),
        (Opcode::Rsqrt, Format::F32) => (|a, _| a.sqrt().recip(), Bound::Relative(-22.9)),
        (Opcode::Rsqrt, Format::F64) => (|a, _| a.sqrt().recip(), Bound::Ulps(1.0)),
        (Opcode::Sin, Format::F32) => (|a, _| a.sin(), Bound::Absolute(-20.5)),
        (Opcode::Cos, Format::F32) => (|a, _| a.cos(), Bound::Absolute(-20.5)),
        (Opcode::Lg2, Format::F32) => (|a, _| a.log2(), Bound::Mixed(-22.0)),
        (Opcode::Ex2, Format::F32) => (|a, _| a.exp2(), Bound::Ulps(2.0)),
        (Opcode::Ex2, Format::F16) => (|a, _| a.exp2(), Bound::Relative(-9.9)),
        (Opcode::Ex2, Format::Bf16) => (|a, _| a.exp2(), Bound::Relative(-7.0)),
        (Opcode::Tanh, Format::F32) => (|a, _| a.tanh(), Bound::Relative(-11.0)),
        (Opcode::Tanh, Format::F16) => (|a, _| a.tanh(), Bound::Absolute(-10.987)),
        (Opcode::Tanh, Format::Bf16) => (|a, _| a.tanh(), Bound::Absolute(-8.0)),
        _ => return Err(decoder.unsupported()),
    };
    let most = if matches!(opcode, Opcode::Sin | Opcode::Cos | Opcode::Tanh) { 1.0 } else { f64::INFINITY };
    let target = decoder.destination(floats.kind)?;
    let first = decoder.source(1, floats.kind)?;
    let divides = opcode == Opcode::Div;
    let kept_bits = if is_coarse { u64::MAX << 32 } else { u64::MAX };
    let sources = [first, if divides { decoder.source(2, floats.kind)? } else { first }];
    let relative_bound = if is_coarse { power_of_two(-20) } else { bound.error_at(1.0, format) };
    let site =
        ApproximateSite { pc: decoder.pc(), instruction: decoder.instruction.name.clone(), bound: relative_bound };
    let index = decoder.linker.program.approximate.len();
    decoder.linker.program.approximate.push(site);

    let approximate = move |[a, b]: [f64; 2], is_exact: bool| {
        let value = function(a, b);
        let nearest = format.round(value, Rounding::Nearest);
        // The maths library scales by powers of two that it gets from these instructions, and a card has them exact.
        let is_power_of_two = |value: f64| value.to_bits() << 12 == 0;
        let is_exact_on_a_card =
            is_power_of_two(value) || (divides && is_power_of_two(b)) || (opcode == Opcode::Lg2 && is_power_of_two(a));
        if is_exact || is_coarse || !nearest.is_normal() || is_exact_on_a_card {
            return nearest;
        }
        let errs_upward =
            (a.to_bits() ^ b.to_bits().rotate_left(17)).wrapping_mul(0x9e37_79b9_7f4a_7c15).count_ones() % 2 == 0;
        let error = bound.error_at(value, format);
        let erring = match errs_upward {
            true => format.round(value + error, Rounding::Down).max(nearest),
            false => format.round(value - error, Rounding::Up).min(nearest),
        };
        if erring * value > 0.0 { erring.clamp(-most, most) } else { nearest }
    };
    Ok(effect(move |context, lanes| {
        context.grid.approximated[index] = true;
        let registers = &mut context.warp.registers;
        let is_exact = context.grid.launch.options.exact;
        for lane in each_lane(lanes) {
            let operands = registers.get_each(sources, lane).map(|bits| bits & kept_bits);
            registers.set(target, lane, floats.map(operands, |values| approximate(values, is_exact)) & kept_bits);
        }
        Ok(())
    }))
}
