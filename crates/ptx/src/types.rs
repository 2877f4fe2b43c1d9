//! PTX's fundamental types.

/// The type of a register, a variable or an instruction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Type {
    /// A predicate.
    Pred,
    /// So many untyped bits.
    Bits(u32),
    /// An unsigned integer of so many bits.
    Unsigned(u32),
    /// A signed integer of so many bits.
    Signed(u32),
    /// IEEE half precision.
    F16,
    /// Two of those in 32 bits.
    F16x2,
    /// bfloat16.
    Bf16,
    /// Two of those in 32 bits.
    Bf16x2,
    /// Two 8-bit floats with 4 bits of exponent, and no infinity.
    E4m3x2,
    /// Two with 5 bits of exponent.
    E5m2x2,
    /// The tensor cores' float with 10 bits of fraction, kept in 32 bits.
    Tf32,
    /// IEEE single precision.
    F32,
    /// IEEE double precision.
    F64,
}

impl Type {
    /// `.u32`.
    pub const U32: Self = Self::Unsigned(32);
    /// `.u64`.
    pub const U64: Self = Self::Unsigned(64);
    /// `.s32`.
    pub const S32: Self = Self::Signed(32);
    /// `.s64`.
    pub const S64: Self = Self::Signed(64);

    /// The type that this modifier names.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "f16" => Self::F16,
            "f16x2" => Self::F16x2,
            "bf16" => Self::Bf16,
            "bf16x2" => Self::Bf16x2,
            "e4m3x2" => Self::E4m3x2,
            "e5m2x2" => Self::E5m2x2,
            "tf32" => Self::Tf32,
            "f32" => Self::F32,
            "f64" => Self::F64,
            "b128" => Self::Bits(128),
            _ => {
                let (class, bits) = name.split_at_checked(1)?;
                let bits = bits.parse().ok().filter(|bits| [8, 16, 32, 64].contains(bits))?;
                match class {
                    "b" => Self::Bits(bits),
                    "u" => Self::Unsigned(bits),
                    "s" => Self::Signed(bits),
                    _ => return None,
                }
            }
        })
    }

    /// Its width.
    pub fn bits(self) -> u32 {
        match self {
            Self::Pred => 1,
            Self::Bits(bits) | Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 | Self::E4m3x2 | Self::E5m2x2 => 16,
            Self::F16x2 | Self::Bf16x2 | Self::Tf32 | Self::F32 => 32,
            Self::F64 => 64,
        }
    }

    /// Its size in memory.
    pub fn bytes(self) -> u32 {
        self.bits().div_ceil(8)
    }

    /// Whether it is a float or a pair of floats.
    pub fn is_float(self) -> bool {
        !matches!(self, Self::Pred | Self::Bits(_) | Self::Unsigned(_) | Self::Signed(_))
    }

    /// Whether it is a signed integer.
    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    /// The low bits that the type has, extended by its sign or by zeros.
    #[inline]
    pub fn extend(self, bits: u64) -> u64 {
        let spare = 64u32.saturating_sub(self.bits());
        if self.is_signed() { ((bits << spare) as i64 >> spare) as u64 } else { bits << spare >> spare }
    }

    /// The integer that these bits stand for.
    #[inline]
    pub fn integer(self, bits: u64) -> i128 {
        if self.is_signed() { (self.extend(bits) as i64).into() } else { self.extend(bits).into() }
    }

    /// The nearest integer that the type holds.
    pub fn saturate(self, value: i128) -> i128 {
        let magnitude_bits = self.bits().min(64) - u32::from(self.is_signed());
        value.clamp(if self.is_signed() { -(1 << magnitude_bits) } else { 0 }, (1 << magnitude_bits) - 1)
    }
}
