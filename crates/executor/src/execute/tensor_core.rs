//! How tensor cores add up a dot product.
//!
//! The rule is from F. A. Khattak and M. Mikaitis, "Accurate Models of NVIDIA Tensor Cores". Products are exact. They
//! and the addend are cut toward zero at a fixed distance below the largest one's exponent, and then added exactly.

use std::ops::RangeInclusive;

use super::rounding::{Exact, Format, Rounding, power_of_two};
use crate::ptx::Type;

/// Columns that are worked on together.
const LANES: usize = 8;
/// Stand-ins for the exponents of a zero, and of an infinity or a NaN.
const OF_ZERO: i32 = -1000;
const OF_SPECIAL: i32 = 5000;
/// While the largest term's exponent is in here, f32 holds every product that matters.
const FAST_EXPONENTS: RangeInclusive<i32> = -70..=100;

/// The type of a matrix's elements.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Element {
    Float(Format),
    Integer(Type),
}

impl Element {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "e4m3" => Self::Float(Format::E4m3),
            "e5m2" => Self::Float(Format::E5m2),
            "s4" => Self::Integer(Type::Signed(4)),
            "u4" => Self::Integer(Type::Unsigned(4)),
            "s8" | "u8" | "s32" => Self::Integer(Type::named(name)?),
            _ => Self::Float(Format::of(Type::named(name)?).filter(|&(_, packed)| packed == 1)?.0),
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Float(format) => format.bits(),
            Self::Integer(kind) => kind.bits(),
        }
    }
}

/// D = A·B + C, where A is `m` by `k` and B is `k` by `n`.
#[derive(Clone, Copy, PartialEq)]
pub struct Shape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

impl Shape {
    pub fn named(name: &str) -> Option<Self> {
        let (m, rest) = name.strip_prefix('m')?.split_once('n')?;
        let (n, k) = rest.split_once('k')?;
        Some(Self { m: m.parse().ok()?, n: n.parse().ok()?, k: k.parse().ok()? })
    }
}

/// One instruction's product.
#[derive(Clone, Copy)]
pub struct Product {
    pub shape: Shape,
    pub a: Element,
    pub b: Element,
    pub c: Element,
    pub d: Element,
    /// Of integers.
    pub saturates: bool,
    /// It is a `wgmma`.
    pub is_of_warpgroup: bool,
}

/// The bits of each element, in row order. The result replaces `c`, and the factors are spoiled.
#[derive(Default)]
pub struct Matrices {
    pub a: Vec<u32>,
    pub b: Vec<u32>,
    pub c: Vec<u32>,
    a_exponents: Vec<i32>,
    b_exponents: Vec<i32>,
}

impl Matrices {
    pub fn resize(&mut self, Shape { m, n, k }: Shape) {
        self.a.resize(m * k, 0);
        self.b.resize(k * n, 0);
        self.c.resize(m * n, 0);
        self.a_exponents.resize(m * k, 0);
        self.b_exponents.resize(k * n, 0);
    }
}

#[derive(Debug, Clone, Copy)]
struct Rule {
    sum: Format,
    /// Products that are added at once.
    width: usize,
    /// Bits that are kept below the largest exponent.
    kept_bits: i32,
    /// Of the sum's fraction, unless it is an f16.
    sum_bits: i32,
}

impl Product {
    pub fn run(self, architecture: u32, matrices: &mut Matrices) {
        #[cfg(target_arch = "x86_64")]
        if super::program::has_avx2() {
            #[target_feature(enable = "avx2,fma,bmi1,bmi2")]
            fn with_avx2(product: Product, architecture: u32, matrices: &mut Matrices) {
                product.run_inline(architecture, matrices);
            }
            // SAFETY: the CPU has those features.
            return unsafe { with_avx2(self, architecture, matrices) };
        }
        self.run_inline(architecture, matrices);
    }

    #[inline(always)]
    fn run_inline(self, architecture: u32, matrices: &mut Matrices) {
        let (Element::Float(a), Element::Float(b), Element::Float(c), Element::Float(d)) =
            (self.a, self.b, self.c, self.d)
        else {
            return self.multiply_integers(matrices);
        };
        widen(a, &mut matrices.a, &mut matrices.a_exponents);
        widen(b, &mut matrices.b, &mut matrices.b_exponents);
        if c != Format::F32 {
            matrices.c.iter_mut().for_each(|bits| *bits = c.to_f32(*bits).to_bits());
        }
        let rule = self.rule(architecture, a, d);
        let Shape { m, n, k } = self.shape;
        for row in 0..m {
            for first in (0..k).step_by(rule.width) {
                let terms = row * k + first..row * k + k.min(first + rule.width);
                let left = (&matrices.a[terms.clone()], &matrices.a_exponents[terms]);
                for (sums, column) in matrices.c[row * n..][..n].as_chunks_mut().0.iter_mut().zip((0..).step_by(LANES))
                {
                    let right = (&matrices.b[first * n + column..], &matrices.b_exponents[first * n + column..]);
                    rule.add_at_once(left, right, n, sums);
                }
            }
        }
        if d != Format::F32 {
            matrices.c.iter_mut().for_each(|bits| *bits = d.encode(f32::from_bits(*bits).into()) as u32);
        }
    }

    /// Cards before sm_90 get the A100's rule. There `mma.sync` widens 8-bit floats to f16.
    fn rule(self, architecture: u32, factors: Format, sum: Format) -> Rule {
        let is_hopper = architecture >= 90;
        if factors.bits() == 8 && (self.is_of_warpgroup || !is_hopper) {
            return Rule { sum, width: if is_hopper { 32 } else { 16 }, kept_bits: 13, sum_bits: 13 };
        }
        let (width, kept_bits) = if is_hopper { (16, 25) } else { (8, 24) };
        Rule { sum, width: if factors == Format::Tf32 { width / 2 } else { width }, kept_bits, sum_bits: 23 }
    }

    #[inline(always)]
    fn multiply_integers(self, Matrices { a, b, c, .. }: &mut Matrices) {
        for (element, matrix) in [(self.a, &mut *a), (self.b, &mut *b)] {
            let Element::Integer(kind) = element else { return };
            matrix.iter_mut().for_each(|bits| *bits = kind.extend((*bits).into()) as u32);
        }
        let Shape { n, k, .. } = self.shape;
        for (left, row) in a.chunks_exact(k).zip(c.chunks_exact_mut(n)) {
            for (sums, column) in row.as_chunks_mut::<LANES>().0.iter_mut().zip((0..).step_by(LANES)) {
                let mut dots = [0_i32; LANES];
                for (&factor, right) in left.iter().zip(b[column..].chunks(n)) {
                    (0..LANES).for_each(|lane| dots[lane] += factor as i32 * right[lane] as i32);
                }
                let add = if self.saturates { i32::saturating_add } else { i32::wrapping_add };
                (0..LANES).for_each(|lane| sums[lane] = add(sums[lane] as i32, dots[lane]) as u32);
            }
        }
    }
}

#[inline(always)]
fn exponent_of(bits: u32, least: i32) -> i32 {
    let biased = (bits >> 23 & 0xff) as i32;
    let exponent = if biased == 0xff { OF_SPECIAL } else { (biased - 127).max(least) };
    if bits << 1 == 0 { OF_ZERO } else { exponent }
}

/// Turns the elements into f32.
#[inline(always)]
fn widen(format: Format, matrix: &mut [u32], exponents: &mut [i32]) {
    // With a constant format, each loop is vectorised.
    macro_rules! for_formats {
        ($($format:ident)*) => {
            match format {
                $(Format::$format => {
                    for (bits, exponent) in matrix.iter_mut().zip(exponents) {
                        *bits = Format::$format.to_f32(*bits).to_bits();
                        *exponent = exponent_of(*bits, Format::$format.least_exponent());
                    }
                })*
                Format::F32 | Format::F64 => unreachable!("no factor is f32, and f64 has its own product"),
            }
        };
    }
    for_formats!(E4m3 E5m2 F16 Bf16 Tf32)
}

/// Factors as f32, with their exponents.
type Factors<'a> = (&'a [u32], &'a [i32]);

impl Rule {
    /// A row's terms against columns whose rows are `stride` apart.
    #[inline(always)]
    fn add_at_once(self, left: Factors, right: Factors, stride: usize, sums: &mut [u32; LANES]) {
        let mut largest = sums.map(|bits| exponent_of(bits, self.sum.least_exponent()));
        for (term, &exponent) in left.1.iter().enumerate() {
            let exponents = &right.1[term * stride..][..LANES];
            (0..LANES).for_each(|lane| largest[lane] = largest[lane].max(exponent + exponents[lane]));
        }
        let is_fast = |&exponent: &i32| FAST_EXPONENTS.contains(&exponent) | (exponent < OF_ZERO / 2);
        if !largest.iter().fold(true, |all, exponent| all & is_fast(exponent)) {
            return self.add_any(left.0, right.0, stride, sums, largest);
        }
        let power = |exponent: i32| f32::from_bits(((127 + exponent) as u32) << 23);
        let mut scales = [0.0; LANES];
        for lane in 0..LANES {
            largest[lane] = largest[lane].max(*FAST_EXPONENTS.start());
            scales[lane] = power(self.kept_bits - largest[lane]);
        }
        // SAFETY: a term is finite and below 2^(largest + 2), so it is below 2^27 once it is scaled.
        let cut = |term: f32, lane: usize| unsafe { (term * scales[lane]).to_int_unchecked::<i32>() };
        let mut units = [0_i32; LANES];
        for (term, &factor) in left.0.iter().enumerate() {
            let factors = &right.0[term * stride..][..LANES];
            (0..LANES)
                .for_each(|lane| units[lane] += cut(f32::from_bits(factor) * f32::from_bits(factors[lane]), lane));
        }
        let mut exact = [0.0; LANES];
        for lane in 0..LANES {
            let total = f64::from(units[lane]) + f64::from(cut(f32::from_bits(sums[lane]), lane));
            exact[lane] = total * f64::from(power(largest[lane] - self.kept_bits));
        }
        if self.sum == Format::F16 {
            (0..LANES).for_each(|lane| sums[lane] = (Format::F16.nearest(exact[lane]) as f32).to_bits());
        } else {
            let kept = u64::MAX << (52 - self.sum_bits);
            (0..LANES).for_each(|lane| sums[lane] = (f64::from_bits(exact[lane].to_bits() & kept) as f32).to_bits());
        }
    }

    /// The same for terms of any size, one column at a time.
    #[cold]
    fn add_any(self, left: &[u32], right: &[u32], stride: usize, sums: &mut [u32; LANES], largest: [i32; LANES]) {
        let value = |bits: u32| f64::from(f32::from_bits(bits));
        for lane in 0..LANES {
            let products =
                left.iter().enumerate().map(|(term, &factor)| value(factor) * value(right[term * stride + lane]));
            let terms = products.chain([value(sums[lane])]);
            let sum = if (OF_ZERO / 2..OF_SPECIAL / 2).contains(&largest[lane]) {
                let unit = largest[lane] - self.kept_bits;
                let units: i64 = terms.map(|term| (term * power_of_two(-unit)) as i64).sum();
                Exact::scaled(units.into(), unit).map_or(0.0, |exact| {
                    let nearest = exact.round(self.sum, Rounding::Nearest);
                    if self.sum == Format::F16 || nearest.is_infinite() {
                        nearest
                    } else {
                        exact.round(self.sum, Rounding::Zero)
                    }
                })
            } else {
                terms.sum()
            };
            let kept = if self.sum == Format::F16 { u32::MAX } else { u32::MAX << (23 - self.sum_bits) };
            sums[lane] = if sum.is_nan() { i32::MAX as u32 } else { (sum as f32).to_bits() & kept };
        }
    }
}
