//! Floating-point formats, and arithmetic that is rounded once in any of PTX's modes.

use crate::ptx::Type;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rounding {
    Nearest,
    /// Ties go away from zero.
    NearestAway,
    Zero,
    Down,
    Up,
}

impl Rounding {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "rn" => Self::Nearest,
            "rna" => Self::NearestAway,
            "rz" => Self::Zero,
            "rm" => Self::Down,
            "rp" => Self::Up,
            _ => return None,
        })
    }

    pub fn to_whole(self, value: f64) -> f64 {
        match self {
            Self::Nearest => value.round_ties_even(),
            Self::NearestAway => value.round(),
            Self::Zero => value.trunc(),
            Self::Down => value.floor(),
            Self::Up => value.ceil(),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Format {
    /// It has no infinity, and one NaN of each sign.
    E4m3,
    E5m2,
    F16,
    Bf16,
    /// Kept in the bits of an f32.
    Tf32,
    F32,
    F64,
}

impl Format {
    /// A floating-point type's format, and how many values it packs.
    pub fn of(kind: Type) -> Option<(Self, u32)> {
        Some(match kind {
            Type::E4m3x2 => (Self::E4m3, 2),
            Type::E5m2x2 => (Self::E5m2, 2),
            Type::F16 => (Self::F16, 1),
            Type::F16x2 => (Self::F16, 2),
            Type::Bf16 => (Self::Bf16, 1),
            Type::Bf16x2 => (Self::Bf16, 2),
            Type::Tf32 => (Self::Tf32, 1),
            Type::F32 => (Self::F32, 1),
            Type::F64 => (Self::F64, 1),
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::E4m3 | Self::E5m2 => 8,
            Self::F16 | Self::Bf16 => 16,
            Self::Tf32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    pub fn fraction_bits(self) -> i32 {
        match self {
            Self::E5m2 => 2,
            Self::E4m3 => 3,
            Self::Bf16 => 7,
            Self::F16 | Self::Tf32 => 10,
            Self::F32 => 23,
            Self::F64 => 52,
        }
    }

    /// Of the smallest normal number.
    pub fn least_exponent(self) -> i32 {
        match self {
            Self::E4m3 => -6,
            Self::F16 | Self::E5m2 => -14,
            Self::Bf16 | Self::Tf32 | Self::F32 => -126,
            Self::F64 => -1022,
        }
    }

    pub fn largest(self) -> f64 {
        match self {
            Self::E4m3 => 448.0,
            _ => (2.0 - power_of_two(-self.fraction_bits())) * power_of_two(1 - self.least_exponent()),
        }
    }

    /// What the bits of a narrower format, put in an f32's places, must be multiplied by.
    #[inline(always)]
    fn widening(self) -> f32 {
        f32::from_bits(((127 + 126 + self.least_exponent()) as u32) << 23)
    }

    /// For any format but f64. It has no branch on the bits, so that it can be vectorised.
    #[inline(always)]
    pub fn to_f32(self, bits: u32) -> f32 {
        let shift = (23 - self.fraction_bits()) as u32;
        match self {
            Self::Bf16 => f32::from_bits(bits << 16),
            Self::Tf32 | Self::F32 | Self::F64 => {
                f32::from_bits(if self == Self::Tf32 { bits & !0x1fff } else { bits })
            }
            Self::E4m3 | Self::E5m2 | Self::F16 => {
                let all = (1 << (self.bits() - 1)) - 1;
                let magnitude = bits & all;
                let first_special =
                    if self == Self::E4m3 { all } else { all >> self.fraction_bits() << self.fraction_bits() };
                let value = (f32::from_bits(magnitude << shift) * self.widening()).to_bits();
                let special = if magnitude >= first_special { f32::INFINITY.to_bits() } else { 0 };
                f32::from_bits(value | special | (bits >> (self.bits() - 1) & 1) << 31)
            }
        }
    }

    #[inline]
    pub fn decode(self, bits: u64) -> f64 {
        match self {
            Self::F64 => f64::from_bits(bits),
            _ => self.to_f32(bits as u32).into(),
        }
    }

    /// The value must be one that the format holds. A NaN becomes the card's own.
    #[inline]
    pub fn encode(self, value: f64) -> u64 {
        match self {
            Self::F64 => value.to_bits(),
            _ if value.is_nan() => (1 << (self.bits() - 1)) - 1,
            Self::E4m3 | Self::E5m2 | Self::F16 => {
                let sign = u64::from(value.is_sign_negative()) << (self.bits() - 1);
                let narrowed = (value.abs() as f32 / self.widening()).to_bits() >> (23 - self.fraction_bits());
                // An infinity keeps as many ones as the exponent has.
                sign | (u64::from(narrowed) % (1 << (self.bits() - 1)))
            }
            Self::Bf16 => ((value as f32).to_bits() >> 16).into(),
            Self::Tf32 | Self::F32 => (value as f32).to_bits().into(),
        }
    }

    /// A subnormal number becomes a zero of its sign.
    pub fn flush(self, value: f64) -> f64 {
        if value.abs() < power_of_two(self.least_exponent()) { 0f64.copysign(value) } else { value }
    }

    /// To the nearest, for any format but f64. Adding a number whose last bit is the format's does the rounding.
    #[inline(always)]
    pub fn nearest(self, value: f64) -> f64 {
        let exponent = ((value.to_bits() >> 52 & 0x7ff) as i32 - 1023).clamp(self.least_exponent(), 128);
        let shifter = 1.5 * f64::from_bits(((exponent - self.fraction_bits() + 52 + 1023) as u64) << 52);
        let magnitude = value.abs() + shifter - shifter;
        if magnitude > self.largest() { f64::INFINITY } else { magnitude }.copysign(value)
    }

    pub fn round(self, value: f64, mode: Rounding) -> f64 {
        if mode == Rounding::Nearest && self != Self::F64 {
            return self.nearest(value);
        }
        Exact::of(value).map_or(value, |exact| exact.round(self, mode))
    }

    pub fn add(self, a: f64, b: f64, mode: Rounding) -> f64 {
        self.multiply_add(a, 1.0, b, mode)
    }

    pub fn multiply(self, a: f64, b: f64, mode: Rounding) -> f64 {
        Exact::of(a).zip(Exact::of(b)).map_or(a * b, |(a, b)| a.times(b).round(self, mode))
    }

    pub fn multiply_add(self, a: f64, b: f64, c: f64, mode: Rounding) -> f64 {
        // Zeros of opposite signs add up to -0 only when rounding down.
        let zero = if mode == Rounding::Down { -0.0 } else { 0.0 };
        match (Exact::of(a).zip(Exact::of(b)).map(|(a, b)| a.times(b)), Exact::of(c)) {
            (Some(product), Some(c)) => product.plus(c).map_or(zero, |sum| sum.round(self, mode)),
            (Some(product), None) if c == 0.0 => product.round(self, mode),
            (None, None) if a * b == 0.0 && c == 0.0 && (a * b).to_bits() != c.to_bits() => zero,
            _ => a.mul_add(b, c),
        }
    }

    pub fn divide(self, a: f64, b: f64, mode: Rounding) -> f64 {
        Exact::of(a).zip(Exact::of(b)).map_or(a / b, |(a, b)| a.over(b).round(self, mode))
    }

    pub fn square_root(self, a: f64, mode: Rounding) -> f64 {
        Exact::of(a).filter(|a| !a.negative).map_or(a.sqrt(), |a| a.square_root().round(self, mode))
    }
}

/// For exponents from -1074 to 1023.
pub fn power_of_two(exponent: i32) -> f64 {
    f64::from_bits(if exponent < -1022 { 1 << (exponent + 1074) } else { ((exponent + 1023) as u64) << 52 })
}

/// `significand * 2^exponent`, which is not zero. Where bits were lost, the lowest is set, which rounds as they would.
#[derive(Clone, Copy)]
pub struct Exact {
    negative: bool,
    significand: u128,
    exponent: i32,
}

impl Exact {
    /// None for a zero, an infinity or a NaN.
    fn of(value: f64) -> Option<Self> {
        let fraction = value.to_bits() & ((1 << 52) - 1);
        let biased = (value.to_bits() >> 52 & 0x7ff) as i32;
        let significand = (fraction | u64::from(biased != 0) << 52).into();
        let exact = Self { negative: value < 0.0, significand, exponent: biased.max(1) - 1075 };
        (value.is_finite() && value != 0.0).then_some(exact)
    }

    /// None for zero.
    pub fn scaled(value: i128, exponent: i32) -> Option<Self> {
        (value != 0).then_some(Self { negative: value < 0, significand: value.unsigned_abs(), exponent })
    }

    /// With its highest bit at this position.
    fn raised_to(self, position: u32) -> Self {
        let shift = position - self.significand.ilog2();
        Self { significand: self.significand << shift, exponent: self.exponent - shift as i32, ..self }
    }

    fn times(self, other: Self) -> Self {
        let significand = self.significand * other.significand;
        let exponent = self.exponent + other.exponent;
        Self { negative: self.negative != other.negative, significand, exponent }
    }

    fn plus(self, other: Self) -> Option<Self> {
        let a = self.raised_to(124);
        let b = other.raised_to(124);
        let exponent = a.exponent.max(b.exponent);
        let aligned = |term: Self| {
            let shift = (exponent - term.exponent).min(127) as u32;
            let magnitude = (term.significand >> shift | u128::from(term.significand.trailing_zeros() < shift)) as i128;
            if term.negative { -magnitude } else { magnitude }
        };
        Self::scaled(aligned(a) + aligned(b), exponent)
    }

    fn over(self, divisor: Self) -> Self {
        let dividend = self.raised_to(126);
        let is_inexact = !dividend.significand.is_multiple_of(divisor.significand);
        let significand = (dividend.significand / divisor.significand) | u128::from(is_inexact);
        Self {
            negative: self.negative != divisor.negative,
            significand,
            exponent: dividend.exponent - divisor.exponent,
        }
    }

    fn square_root(self) -> Self {
        let raised = self.raised_to(124);
        let even = if raised.exponent % 2 == 0 { raised } else { self.raised_to(125) };
        let root = even.significand.isqrt();
        Self { significand: root | u128::from(root * root != even.significand), exponent: even.exponent / 2, ..self }
    }

    pub fn round(self, format: Format, mode: Rounding) -> f64 {
        let Self { negative, significand, exponent } = self.raised_to(self.significand.ilog2().max(125));
        let leading = exponent + significand.ilog2() as i32;
        let goes_out = mode == if negative { Rounding::Down } else { Rounding::Up };
        let sign = if negative { -1.0 } else { 1.0 };
        if leading > 1 - format.least_exponent() + i32::from(format == Format::E4m3) {
            let overflows = goes_out || matches!(mode, Rounding::Nearest | Rounding::NearestAway);
            return sign * if overflows { f64::INFINITY } else { format.largest() };
        }
        let unit = leading.max(format.least_exponent()) - format.fraction_bits();
        let shift = (unit - exponent).min(127) as u32;
        let kept = significand >> shift;
        let lost = significand & ((1 << shift) - 1);
        let half = 1 << (shift - 1);
        let rounds_out = match mode {
            Rounding::Nearest => lost > half || (lost == half && kept % 2 == 1),
            Rounding::NearestAway => lost >= half,
            _ => goes_out && lost != 0,
        };
        let magnitude = (kept as u64 + u64::from(rounds_out)) as f64 * power_of_two(unit);
        sign * if magnitude > format.largest() { f64::INFINITY } else { magnitude }
    }
}
