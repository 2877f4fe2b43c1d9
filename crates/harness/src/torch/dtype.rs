//! The types of tensors' elements.

use std::fmt;

use tch::Kind;

/// A type that the command line can ask for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Dtype {
    F32,
    F64,
    F16,
    Bf16,
}

impl Dtype {
    pub const ALL: [Self; 4] = [Self::F32, Self::F64, Self::F16, Self::Bf16];

    pub fn of(kind: Kind) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.kind() == kind)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|dtype| dtype.to_string() == name)
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::F32 => Kind::Float,
            Self::F64 => Kind::Double,
            Self::F16 => Kind::Half,
            Self::Bf16 => Kind::BFloat16,
        }
    }

    /// What sums, gate maths and a sequence's cell state are kept in.
    pub fn of_sums(self) -> Self {
        if self.is_16_bit() { Self::F32 } else { self }
    }

    pub fn is_16_bit(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16)
    }

    pub fn bytes(self) -> usize {
        self.kind().elt_size_in_bytes()
    }

    pub fn precision(self) -> Precision {
        match self {
            Self::F32 => Precision::F32,
            Self::F64 => Precision::F64,
            Self::F16 => Precision::F16,
            Self::Bf16 => Precision::BF16,
        }
    }

    pub fn epsilon(self) -> f64 {
        self.precision().epsilon
    }
}

impl fmt::Display for Dtype {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&kind_name(self.kind()))
    }
}

/// As messages and result files name it.
pub fn kind_name(kind: Kind) -> String {
    match kind {
        Kind::Double => "f64".into(),
        Kind::Float => "f32".into(),
        Kind::Half => "f16".into(),
        Kind::BFloat16 => "bf16".into(),
        Kind::Int => "int32".into(),
        other => format!("{other:?}").to_lowercase(),
    }
}

/// The limits of a floating-point type.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Precision {
    pub epsilon: f64,
    pub smallest_normal: f64,
    pub largest: f64,
}

impl Precision {
    pub const F64: Self = Self { epsilon: f64::EPSILON, smallest_normal: f64::MIN_POSITIVE, largest: f64::MAX };
    pub const F32: Self =
        Self { epsilon: f32::EPSILON as f64, smallest_normal: f32::MIN_POSITIVE as f64, largest: f32::MAX as f64 };
    pub const F16: Self = Self { epsilon: 1.0 / 1024.0, smallest_normal: 1.0 / 16384.0, largest: 65504.0 };
    pub const BF16: Self = Self { epsilon: 1.0 / 128.0, largest: 3.389_531_389_251_535_5e38, ..Self::F32 };

    /// Of the operands of a product only.
    pub const TF32: Self = Self { epsilon: Self::F16.epsilon, ..Self::F32 };

    /// Absent for integers and booleans.
    pub fn of(kind: Kind) -> Option<Self> {
        Dtype::of(kind).map(Dtype::precision)
    }

    /// What sums are kept in: f32 for the 16-bit types.
    pub fn of_sums(self) -> Self {
        if self.epsilon > Self::F32.epsilon { Self::F32 } else { self }
    }
}
