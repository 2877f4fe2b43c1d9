//! Floating-point arithmetic that is rounded as IEEE 754 says, in every format.

use super::lanewise;
use crate::{
    execute::{
        decoder::{Decoded, Decoder},
        program::Action,
        rounding::{Format, Rounding},
    },
    ptx::{Opcode, Type},
};

/// An instruction's floating-point type, with what its modifiers do to values on the way in and out.
#[derive(Clone, Copy)]
pub struct Floats {
    pub kind: Type,
    pub format: Format,
    /// Values in one register.
    pub packed: u32,
    pub flushes: bool,
    saturates: bool,
    rectifies: bool,
}

impl Floats {
    pub fn plain(kind: Type) -> Option<Self> {
        let (format, packed) = Format::of(kind)?;
        Some(Self { kind, format, packed, flushes: false, saturates: false, rectifies: false })
    }

    pub fn take(decoder: &mut Decoder) -> Decoded<Self> {
        let plain = decoder.required(|name| Self::plain(Type::named(name)?))?;
        Ok(plain.with_modifiers(decoder))
    }

    pub fn with_modifiers(self, decoder: &mut Decoder) -> Self {
        Self { flushes: decoder.flag("ftz"), saturates: decoder.flag("sat"), rectifies: decoder.flag("relu"), ..self }
    }

    pub fn read(self, bits: u64, index: u32) -> f64 {
        let value = self.format.decode(bits >> (self.format.bits() * index));
        if self.flushes { self.format.flush(value) } else { value }
    }

    pub fn write(self, value: f64, index: u32) -> u64 {
        let value = match if self.flushes { self.format.flush(value) } else { value } {
            value if self.saturates => {
                if value > 0.0 {
                    value.min(1.0)
                } else {
                    0.0
                }
            }
            value if self.rectifies && value <= 0.0 => 0.0,
            value => value,
        };
        self.format.encode(value) << (self.format.bits() * index)
    }

    /// Applies `result` to each of the values that registers hold.
    pub fn map<const N: usize>(self, operands: [u64; N], result: impl Fn([f64; N]) -> f64) -> u64 {
        (0..self.packed).map(|index| self.write(result(operands.map(|bits| self.read(bits, index))), index)).sum()
    }

    fn action<const N: usize>(
        self,
        decoder: &mut Decoder,
        result: impl Fn([f64; N]) -> f64 + Send + Sync + 'static,
    ) -> Decoded<Action> {
        lanewise(decoder, self.kind, [self.kind; N], move |operands| self.map(operands, &result))
    }
}

/// A NaN loses to a number, and -0 is below +0.
pub fn extreme(a: f64, b: f64, wants_least: bool) -> f64 {
    if a.is_nan() || (!b.is_nan() && b.total_cmp(&a).is_lt() == wants_least) { b } else { a }
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let floats = Floats::take(decoder)?;
    let mode = decoder.take(Rounding::named).unwrap_or(Rounding::Nearest);
    let format = floats.format;
    match decoder.instruction.opcode {
        Opcode::Add => floats.action(decoder, move |[a, b]| format.add(a, b, mode)),
        Opcode::Sub => floats.action(decoder, move |[a, b]| format.add(a, -b, mode)),
        Opcode::Mul => floats.action(decoder, move |[a, b]| format.multiply(a, b, mode)),
        Opcode::Fma | Opcode::Mad => floats.action(decoder, move |[a, b, c]| format.multiply_add(a, b, c, mode)),
        Opcode::Div => floats.action(decoder, move |[a, b]| format.divide(a, b, mode)),
        Opcode::Rcp => floats.action(decoder, move |[a]| format.divide(1.0, a, mode)),
        Opcode::Sqrt => floats.action(decoder, move |[a]| format.square_root(a, mode)),
        Opcode::Abs => floats.action(decoder, |[a]| a.abs()),
        Opcode::Neg => floats.action(decoder, |[a]| -a),
        Opcode::Copysign => floats.action(decoder, |[sign, magnitude]| magnitude.copysign(sign)),
        opcode => {
            let wants_least = opcode == Opcode::Min;
            let keeps_nan = decoder.flag("NaN");
            let by_magnitude = decoder.flag("xorsign") && decoder.flag("abs");
            floats.action(decoder, move |[a, b]| match () {
                () if keeps_nan && (a.is_nan() || b.is_nan()) => f64::NAN,
                () if by_magnitude => extreme(a.abs(), b.abs(), wants_least) * 1f64.copysign(a) * 1f64.copysign(b),
                () => extreme(a, b, wants_least),
            })
        }
    }
}
