//! What each instruction does. A form that none of these modules takes whole is refused by name.

mod approximate;
mod async_copy;
mod atomic;
mod bits;
mod bulk_copy;
mod collective;
mod compare;
mod control;
mod convert;
mod float;
mod fragment;
mod integer;
mod load_store;
mod mbarrier;
mod mma;
mod moves;
mod tensor_map;
mod vector;
mod wgmma;
mod wmma;

pub use async_copy::AsyncCopies;
pub use bulk_copy::BulkGroups;
pub use mbarrier::Mbarrier;
pub use wgmma::{Products, WarpgroupFence};

use super::{
    decoder::{Decoded, Decoder},
    poisoning::Flow,
    program::{Action, compute},
    registers::Slot,
};
use crate::{
    lanes::each_lane,
    ptx::{Class, Opcode, Type},
};

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    if let Some(action) = vector::decode(decoder) {
        return Ok(action);
    }
    decoder.flow = Flow::default();
    decode_any_form(decoder)
}

fn decode_any_form(decoder: &mut Decoder) -> Decoded<Action> {
    let instruction = decoder.instruction;
    let is_float = instruction.types().any(Type::is_float);
    match instruction.opcode {
        _ if instruction.has("approx") || instruction.has("full") => approximate::decode(decoder),
        Opcode::Add
        | Opcode::Sub
        | Opcode::Mul
        | Opcode::Mad
        | Opcode::Fma
        | Opcode::Div
        | Opcode::Rcp
        | Opcode::Sqrt
            if is_float =>
        {
            float::decode(decoder)
        }
        Opcode::Abs | Opcode::Neg | Opcode::Min | Opcode::Max | Opcode::Copysign if is_float => float::decode(decoder),
        Opcode::Add
        | Opcode::Addc
        | Opcode::Sub
        | Opcode::Subc
        | Opcode::Mul
        | Opcode::Mad
        | Opcode::Madc
        | Opcode::Mul24
        | Opcode::Mad24 => integer::sum(decoder),
        Opcode::Div | Opcode::Rem => integer::divide(decoder),
        Opcode::Abs | Opcode::Neg | Opcode::Min | Opcode::Max | Opcode::Sad => integer::choose(decoder),
        Opcode::Dp4a | Opcode::Dp2a => integer::dot(decoder),
        opcode if opcode.class() == Class::Bitwise => bits::decode(decoder),
        Opcode::Setp | Opcode::Set => compare::compare(decoder),
        Opcode::Selp | Opcode::Slct => compare::select(decoder),
        Opcode::Testp => compare::classify(decoder),
        Opcode::Cvt => convert::decode(decoder),
        Opcode::Mov => moves::copy(decoder),
        Opcode::Cvta | Opcode::Isspacep | Opcode::Mapa | Opcode::Getctarank => moves::address(decoder),
        Opcode::Ld | Opcode::Ldu | Opcode::St => load_store::decode(decoder),
        Opcode::Atom | Opcode::Red => atomic::update(decoder),
        Opcode::Membar | Opcode::Fence => atomic::fence(decoder),
        Opcode::Cp if instruction.has("bulk") => bulk_copy::decode(decoder),
        Opcode::Tensormap => tensor_map::decode(decoder),
        Opcode::Wgmma => wgmma::decode(decoder),
        Opcode::Cp => async_copy::decode(decoder),
        Opcode::Mbarrier => mbarrier::decode(decoder),
        Opcode::Shfl => collective::shuffle(decoder),
        Opcode::Vote | Opcode::Match | Opcode::Redux | Opcode::Elect => collective::gather(decoder),
        Opcode::Bar | Opcode::Barrier => collective::barrier(decoder),
        Opcode::Mma => mma::multiply(decoder),
        Opcode::Ldmatrix | Opcode::Stmatrix => mma::transfer(decoder),
        Opcode::Movmatrix => mma::transpose(decoder),
        Opcode::Wmma => wmma::decode(decoder),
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
