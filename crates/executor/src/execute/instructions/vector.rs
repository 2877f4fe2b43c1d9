//! The commonest forms of arithmetic, on all 32 lanes at once. The other modules define what they must give.

use bytemuck::Pod;

use super::compare::Comparison;
use crate::{
    execute::{
        decoder::Decoder,
        program::{Action, vector_compute},
        registers::{Registers, Slot, Width, blend, for_all_lanes},
    },
    lanes::mask_where,
    ptx::{Opcode, Type},
};

/// A type that fills a register exactly.
trait Lane: Pod + Default + PartialOrd + Send + Sync {
    const KIND: Type;
}

macro_rules! lanes {
    ($($name:ty => $kind:expr),*) => { $(impl Lane for $name { const KIND: Type = $kind; })* };
}
lanes!(u32 => Type::U32, i32 => Type::S32, f32 => Type::F32, u64 => Type::U64, i64 => Type::S64, f64 => Type::F64);

/// The destination and the sources, if they are all the operands and each is as wide as its type.
fn operands<const N: usize>(decoder: &mut Decoder, result: Type, kinds: [Type; N]) -> Option<(Slot, [Slot; N])> {
    let target = decoder.destination(result).ok()?;
    let sources = decoder.sources(kinds).ok()?;
    let fits = |(slot, kind): (&Slot, Type)| slot.width == Width::of(kind.bits());
    let all_fit = sources.iter().zip(kinds).chain([(&target, result)]).all(fits);
    (all_fit && decoder.operand_count() == N + 1).then_some((target, sources))
}

/// `map!(decoder, |a: A, b: B| -> R { ... })`.
macro_rules! map {
    ($decoder:ident, |$($name:ident: $type:ty),*| -> $result:ty $body:block) => {{
        let (target, [$($name),*]) = operands($decoder, <$result>::KIND, [$(<$type>::KIND),*])?;
        vector_compute(
            #[inline(always)]
            move |registers: &mut Registers, lanes| {
                $(let $name = registers.row::<$type>($name);)*
                let values = for_all_lanes::<$result>(#[inline(always)] |lane| {
                    $(let $name = $name[lane];)*
                    $body
                });
                registers.write(target, lanes, values);
            },
        )
    }};
}

/// The forms that read the same in 32 and 64 bits.
macro_rules! by_width {
    ($function:ident, $unsigned:ty, $signed:ty, $float:ty) => {
        fn $function(decoder: &mut Decoder, modifiers: &[&str], kind: Type) -> Option<Action> {
            type U = $unsigned;
            type S = $signed;
            type F = $float;
            const BITS: Type = Type::Bits(U::BITS);
            const UNSIGNED: Type = U::KIND;
            const SIGNED: Type = S::KIND;
            const FLOAT: Type = F::KIND;
            if ![BITS, UNSIGNED, SIGNED, FLOAT].contains(&kind) {
                return None;
            }
            Some(match (decoder.instruction.opcode, modifiers, kind) {
                (Opcode::Mov, [], FLOAT) => map!(decoder, |a: F| -> F { a }),
                (Opcode::Mov, [], _) => map!(decoder, |a: U| -> U { a }),
                (Opcode::Add, [], SIGNED | UNSIGNED) => map!(decoder, |a: U, b: U| -> U { a.wrapping_add(b) }),
                (Opcode::Sub, [], SIGNED | UNSIGNED) => map!(decoder, |a: U, b: U| -> U { a.wrapping_sub(b) }),
                (Opcode::Neg, [], SIGNED) => map!(decoder, |a: U| -> U { a.wrapping_neg() }),
                (Opcode::Mul, ["lo"], SIGNED | UNSIGNED) => map!(decoder, |a: U, b: U| -> U { a.wrapping_mul(b) }),
                (Opcode::Mad, ["lo"], SIGNED | UNSIGNED) => {
                    map!(decoder, |a: U, b: U, c: U| -> U { a.wrapping_mul(b).wrapping_add(c) })
                }
                (Opcode::Min, [], SIGNED) => map!(decoder, |a: S, b: S| -> S { a.min(b) }),
                (Opcode::Max, [], SIGNED) => map!(decoder, |a: S, b: S| -> S { a.max(b) }),
                (Opcode::And, [], BITS) => map!(decoder, |a: U, b: U| -> U { a & b }),
                (Opcode::Or, [], BITS) => map!(decoder, |a: U, b: U| -> U { a | b }),
                (Opcode::Xor, [], BITS) => map!(decoder, |a: U, b: U| -> U { a ^ b }),
                (Opcode::Not, [], BITS) => map!(decoder, |a: U| -> U { !a }),
                (Opcode::Shl, [], BITS) => map!(decoder, |a: U, count: u32| -> U { a.unbounded_shl(count) }),
                (Opcode::Shr, [], UNSIGNED | BITS) => map!(decoder, |a: U, count: u32| -> U { a.unbounded_shr(count) }),
                (Opcode::Shr, [], SIGNED) => map!(decoder, |a: S, count: u32| -> S { a >> count.min(S::BITS - 1) }),
                (Opcode::Add, [] | ["rn"], FLOAT) => map!(decoder, |a: F, b: F| -> F { a + b }),
                (Opcode::Sub, [] | ["rn"], FLOAT) => map!(decoder, |a: F, b: F| -> F { a - b }),
                (Opcode::Mul, [] | ["rn"], FLOAT) => map!(decoder, |a: F, b: F| -> F { a * b }),
                (Opcode::Div, ["rn"], FLOAT) => map!(decoder, |a: F, b: F| -> F { a / b }),
                (Opcode::Rcp, ["rn"], FLOAT) => map!(decoder, |a: F| -> F { 1.0 / a }),
                (Opcode::Fma, ["rn"], FLOAT) => map!(decoder, |a: F, b: F, c: F| -> F { a.mul_add(b, c) }),
                (Opcode::Neg, [], FLOAT) => map!(decoder, |a: F| -> F { -a }),
                (Opcode::Abs, [], FLOAT) => map!(decoder, |a: F| -> F { a.abs() }),
                (Opcode::Selp, [], FLOAT) => select::<F>(decoder)?,
                (Opcode::Selp, [], _) => select::<U>(decoder)?,
                (Opcode::Setp, [comparison], FLOAT) => compare::<F>(decoder, Comparison::named(comparison)?)?,
                (Opcode::Setp, [comparison], SIGNED) => compare::<S>(decoder, Comparison::named(comparison)?)?,
                (Opcode::Setp, [comparison], _) => compare::<U>(decoder, Comparison::named(comparison)?)?,
                _ => return None,
            })
        }
    };
}
by_width!(narrow, u32, i32, f32);
by_width!(wide, u64, i64, f64);

/// None for any other form, and for one with unusual operands.
pub fn decode(decoder: &mut Decoder) -> Option<Action> {
    #[cfg(test)]
    if crate::tests::WITHOUT_VECTORS.get() {
        return None;
    }
    let instruction = decoder.instruction;
    let types: Vec<Type> = instruction.types().collect();
    let modifiers: Vec<&str> = instruction.modifiers().filter(|name| Type::named(name).is_none()).collect();
    let action = match (instruction.opcode, &modifiers[..], &types[..]) {
        (Opcode::Mul, ["wide"], [Type::S32]) => map!(decoder, |a: i32, b: i32| -> i64 { i64::from(a) * i64::from(b) }),
        (Opcode::Mul, ["wide"], [Type::U32]) => map!(decoder, |a: u32, b: u32| -> u64 { u64::from(a) * u64::from(b) }),
        (Opcode::Mad, ["wide"], [Type::S32]) => {
            map!(decoder, |a: i32, b: i32, c: i64| -> i64 { c.wrapping_add(i64::from(a) * i64::from(b)) })
        }
        (Opcode::Mad, ["wide"], [Type::U32]) => {
            map!(decoder, |a: u32, b: u32, c: u64| -> u64 { c.wrapping_add(u64::from(a) * u64::from(b)) })
        }
        (Opcode::Cvt, [], [Type::S64, Type::S32]) => map!(decoder, |a: i32| -> i64 { a.into() }),
        (Opcode::Cvt, [], [Type::U64, Type::U32]) => map!(decoder, |a: u32| -> u64 { a.into() }),
        (Opcode::Cvt, [], [Type::U32, Type::U64]) => map!(decoder, |a: u64| -> u32 { a as u32 }),
        (Opcode::Cvt, [], [Type::F64, Type::F32]) => map!(decoder, |a: f32| -> f64 { a.into() }),
        (Opcode::Cvt, ["rn"], [Type::F32, Type::F64]) => map!(decoder, |a: f64| -> f32 { a as f32 }),
        (Opcode::Cvt, ["rn"], [Type::F32, Type::S32]) => map!(decoder, |a: i32| -> f32 { a as f32 }),
        (Opcode::Cvt, ["rn"], [Type::F32, Type::U32]) => map!(decoder, |a: u32| -> f32 { a as f32 }),
        (Opcode::Cvt, ["rn"], [Type::F32, Type::Unsigned(16)]) => map!(decoder, |a: u32| -> f32 { (a as u16).into() }),
        (Opcode::Cvt, ["rzi"], [Type::S32, Type::F32]) => map!(decoder, |a: f32| -> i32 { a as i32 }),
        (Opcode::Cvt, ["rzi"], [Type::U32, Type::F32]) => map!(decoder, |a: f32| -> u32 { a as u32 }),
        (Opcode::Cvt, ["sat"], [Type::F32, Type::F32]) => {
            map!(decoder, |a: f32| -> f32 { if a > 0.0 { a.min(1.0) } else { 0.0 } })
        }
        (Opcode::Fma, ["rm"], [Type::F32]) => {
            map!(decoder, |a: f32, b: f32, c: f32| -> f32 { multiply_add_down(a, b, c) })
        }
        (Opcode::And, [], [Type::Pred]) => logic(decoder, |[a, b]| a & b)?,
        (Opcode::Or, [], [Type::Pred]) => logic(decoder, |[a, b]| a | b)?,
        (Opcode::Xor, [], [Type::Pred]) => logic(decoder, |[a, b]| a ^ b)?,
        (Opcode::Not, [], [Type::Pred]) => logic(decoder, |[a]| !a)?,
        (Opcode::Mov, [], [Type::Pred]) => logic(decoder, |[a]| a)?,
        (_, _, &[kind]) if kind.bits() == 32 => narrow(decoder, &modifiers, kind)?,
        (_, _, &[kind]) if kind.bits() == 64 => wide(decoder, &modifiers, kind)?,
        _ => return None,
    };
    decoder.ignore_all();
    Some(action)
}

/// Each `expf` has one. The product is exact in f64, and the sum's error is recovered as in Knuth's two-sum.
#[inline(always)]
fn multiply_add_down(a: f32, b: f32, c: f32) -> f32 {
    let product = f64::from(a) * f64::from(b);
    let addend = f64::from(c);
    // Negated, so that zeros of opposite signs add up to -0.
    let sum = -(-product - addend);
    let error = (product - (sum - (sum - product))) + (addend - (sum - product));
    let nearest = sum as f32;
    if f64::from(nearest) > sum || (f64::from(nearest) == sum && error < 0.0) { nearest.next_down() } else { nearest }
}

fn logic<const N: usize>(
    decoder: &mut Decoder,
    result: impl Fn([u32; N]) -> u32 + Send + Sync + 'static,
) -> Option<Action> {
    let (target, sources) = operands(decoder, Type::Pred, [Type::Pred; N])?;
    Some(Action::Compute(Box::new(move |registers, lanes| {
        registers.write_mask(target, lanes, result(sources.map(|source| registers.mask(source))))
    })))
}

fn select<T: Lane>(decoder: &mut Decoder) -> Option<Action> {
    let (target, [a, b, condition]) = operands(decoder, T::KIND, [T::KIND, T::KIND, Type::Pred])?;
    Some(vector_compute(
        #[inline(always)]
        move |registers, lanes| {
            let mut chosen = *registers.row::<T>(b);
            blend(&mut chosen, registers.mask(condition), *registers.row(a));
            registers.write(target, lanes, chosen);
        },
    ))
}

fn compare<T: Lane>(
    decoder: &mut Decoder,
    Comparison { less, equal, greater, unordered }: Comparison,
) -> Option<Action> {
    let (target, [a, b]) = operands(decoder, Type::Pred, [T::KIND; 2])?;
    let [if_less, if_equal, if_greater, if_unordered] =
        [less, equal, greater, unordered].map(|holds| u32::from(holds).wrapping_neg());
    Some(vector_compute(
        #[inline(always)]
        move |registers, lanes| {
            let a = registers.row::<T>(a);
            let b = registers.row::<T>(b);
            let less = mask_where(|lane| a[lane] < b[lane]);
            let equal = mask_where(|lane| a[lane] == b[lane]);
            let greater = if T::KIND.is_float() { mask_where(|lane| a[lane] > b[lane]) } else { !(less | equal) };
            let ordered = less & if_less | equal & if_equal | greater & if_greater;
            registers.write_mask(target, lanes, ordered | !(less | equal | greater) & if_unordered);
        },
    ))
}
