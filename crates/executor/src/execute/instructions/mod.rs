//! What each instruction does. A form that none of these modules takes whole is refused by name.

mod approximate;
mod async_copy;
mod atomic;
mod bits;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod integer;
mod load_store;
mod mbarrier;
mod mma;
mod moves;
mod vector;
mod wmma;

pub use async_copy::AsyncCopies;

use super::{
    decoder::{Decoded, Decoder},
    program::{Action, compute},
    registers::{Slot, each_lane},
};
use crate::ptx::Type;

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    vector::decode(decoder).map_or_else(|| decode_any_form(decoder), Ok)
}

fn decode_any_form(decoder: &mut Decoder) -> Decoded<Action> {
    let name = &decoder.instruction.name;
    let is_float = name.split('.').filter_map(Type::named).any(Type::is_float);
    match decoder.instruction.opcode() {
        _ if name.contains(".approx") || name.starts_with("div.full") => approximate::decode(decoder),
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rcp" | "sqrt" | "abs" | "neg" | "min" | "max" | "copysign"
            if is_float =>
        {
            float::decode(decoder)
        }
        "add" | "addc" | "sub" | "subc" | "mul" | "mad" | "madc" | "mul24" | "mad24" => integer::sum(decoder),
        "div" | "rem" => integer::divide(decoder),
        "abs" | "neg" | "min" | "max" | "sad" => integer::choose(decoder),
        "dp4a" | "dp2a" => integer::dot(decoder),
        "and" | "or" | "xor" | "not" | "cnot" | "shl" | "shr" | "shf" | "lop3" | "popc" | "clz" | "brev" | "bfind"
        | "bfe" | "bfi" | "prmt" | "bmsk" | "szext" | "fns" => bits::decode(decoder),
        "setp" | "set" => compare::compare(decoder),
        "selp" | "slct" => compare::select(decoder),
        "testp" => compare::classify(decoder),
        "cvt" => convert::decode(decoder),
        "mov" => moves::copy(decoder),
        "cvta" | "isspacep" | "mapa" | "getctarank" => moves::address(decoder),
        "ld" | "ldu" | "st" => load_store::decode(decoder),
        "atom" | "red" => atomic::update(decoder),
        "membar" | "fence" => atomic::fence(decoder),
        "cp" => async_copy::decode(decoder),
        "mbarrier" => mbarrier::decode(decoder),
        "shfl" => collective::shuffle(decoder),
        "vote" | "match" | "redux" | "elect" => collective::gather(decoder),
        "bar" | "barrier" => collective::barrier(decoder),
        "mma" => mma::multiply(decoder),
        "ldmatrix" | "stmatrix" => mma::transfer(decoder),
        "movmatrix" => mma::transpose(decoder),
        "wmma" => wmma::decode(decoder),
        _ => control::decode(decoder),
    }
}

/// One lane at a time, which suits any width. The result is cut to `kind`, and then extended to its register.
fn lanewise<const N: usize>(
    decoder: &mut Decoder,
    kind: Type,
    source_kinds: [Type; N],
    result: impl Fn([u64; N]) -> u64 + Send + Sync + 'static,
) -> Decoded<Action> {
    if decoder.operand_count() > N + 1 {
        return Err(decoder.unsupported());
    }
    let (target, sources): (Slot, _) = (decoder.destination(kind)?, decoder.sources(source_kinds)?);
    Ok(compute(move |registers, lanes| {
        for lane in each_lane(lanes) {
            let values = std::array::from_fn(|index| source_kinds[index].extend(registers.get(sources[index], lane)));
            registers.set(target, lane, kind.extend(result(values)));
        }
    }))
}
