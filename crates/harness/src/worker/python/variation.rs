//! Other parts of an op's domain than the one that its reference draws from.

use std::fmt;

use tch::{Kind, Tensor};

use crate::{Result, op::Random};

const TINY: f64 = 1e-6;
/// Far enough past 88 that `exp` overflows f32 for most values.
const LARGE: f64 = 500.0;
/// f16 holds only 6e-5 to 65504 at full precision.
const TINY_IN_F16: f64 = 1e-2;
const LARGE_IN_F16: f64 = 20.0;
/// The bound of the logarithms of values near 1. A product of 30,000 stays within f32, and a variance does not cancel.
const NEAR_ONE: f64 = 0.125;
/// How many different values a tensor of ties has.
const LEVELS: f64 = 4.0;

/// A change to the case that the reference draws.
#[derive(Debug, Clone, PartialEq)]
pub enum Variation {
    None,
    /// `torch.rand` is never negative, and ReLU then cannot be told from doing nothing.
    MixedSigns,
    /// A maximum that starts at zero is wrong here, and a minimum on the next.
    AllNegative,
    AllPositive,
    /// A long product neither vanishes nor overflows.
    NearOne,
    Ties,
    /// As after a ReLU, or in a one-hot target.
    Zeros,
    Tiny,
    Large,
    /// After `.eval()`.
    Eval,
    /// Only this output has an incoming gradient.
    OnlyUsed(String),
    /// These module-level sizes, as `--set` gives them, which fill no tile.
    Ragged(Vec<(String, String)>),
}

impl Variation {
    pub(super) fn has_ties(&self) -> bool {
        matches!(self, Self::Ties | Self::Zeros)
    }

    /// Whether it would leave this argument as it is, in kind.
    pub(super) fn is_met_by(&self, data: &Tensor) -> Result<bool> {
        let has_negative = data.f_min()?.f_double_value(&[])? < 0.0;
        let has_positive = data.f_max()?.f_double_value(&[])? > 0.0;
        Ok(match self {
            Self::MixedSigns => has_negative && has_positive,
            Self::AllNegative => !has_positive,
            Self::AllPositive => !has_negative,
            _ => false,
        })
    }

    /// Changes an argument that holds fractions. `coarsest` is the case's dtype.
    pub(super) fn of_data(&self, data: &Tensor, coarsest: Kind, random: &mut Random) -> Result<Tensor> {
        let changed = match self {
            Self::MixedSigns => data.f_mul(&random.signs_like(data)?)?,
            Self::AllNegative => data.f_abs()?.f_neg()?,
            Self::AllPositive => data.f_abs()?,
            Self::NearOne => random.uniform(&[data.numel()], NEAR_ONE)?.f_exp()?.f_view_as(data)?,
            Self::Ties => {
                // Its own first values are sure to be in the op's domain.
                let levels = LEVELS.min(data.numel() as f64);
                let places = random.uniform(&[data.numel()], levels)?.f_abs()?.f_clamp_max(levels - 1.0)?;
                data.f_take(&places.f_to_kind(Kind::Int64)?)?.f_view_as(data)?
            }
            Self::Zeros => data.f_mul(&random.signs_like(data)?.f_relu()?)?,
            Self::Tiny => return self.of_incoming(data, coarsest),
            Self::Large => data.f_mul_scalar(if coarsest == Kind::Half { LARGE_IN_F16 } else { LARGE })?,
            Self::None | Self::Eval | Self::OnlyUsed(_) | Self::Ragged(_) => data.shallow_clone(),
        };
        Ok(changed.f_to_kind(data.kind())?)
    }

    pub(super) fn of_incoming(&self, gradient: &Tensor, coarsest: Kind) -> Result<Tensor> {
        let tiny = if coarsest == Kind::Half { TINY_IN_F16 } else { TINY };
        Ok(if *self == Self::Tiny { gradient.f_mul_scalar(tiny)? } else { gradient.shallow_clone() })
    }
}

/// As it follows a case's sizes and dtype.
impl fmt::Display for Variation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::MixedSigns => out.write_str(", mixed signs"),
            Self::AllNegative => out.write_str(", all negative"),
            Self::AllPositive => out.write_str(", all positive"),
            Self::NearOne => out.write_str(", values near 1"),
            Self::Ties => out.write_str(", ties"),
            Self::Zeros => out.write_str(", half zeros"),
            Self::Tiny => out.write_str(", tiny values"),
            Self::Large => out.write_str(", large values"),
            Self::Eval => out.write_str(", eval mode"),
            Self::OnlyUsed(output) => write!(out, ", only {output} used"),
            Self::Ragged(_) => out.write_str(", ragged sizes"),
        }
    }
}
