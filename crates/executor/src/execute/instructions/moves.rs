//! Moves between registers, and conversions between addresses.

use super::lanewise;
use crate::{
    FaultKind,
    execute::{
        address_space::{ARGUMENTS, LOCAL, RANK_SHIFT, SHARED, WINDOW_BYTES},
        decoder::{Decoded, Decoder, Sum},
        program::{Action, compute, effect, vector_compute},
        registers::{Slot, Width, for_all_lanes},
    },
    lanes::each_lane,
    ptx::{Opcode, Operand, Space, Type},
};

pub fn copy(decoder: &mut Decoder) -> Decoded<Action> {
    let kind = decoder.kind()?;
    let part_of = |parts: &[Operand]| Type::Bits(kind.bits() / parts.len() as u32);
    match (decoder.operand(0)?, decoder.operand(1)?) {
        (Operand::Vector(parts), _) if [2, 4].contains(&parts.len()) && kind.bits() >= 16 => {
            let part = part_of(parts);
            let targets = decoder.destination_vector(parts.len(), part)?;
            let whole = decoder.source(1, kind)?;
            if let [low, high] = targets[..]
                && are_halves(whole, [low, high])
                && kind.bits() == 64
            {
                return Ok(vector_compute(
                    #[inline(always)]
                    move |registers, lanes| {
                        let row = *registers.row::<u64>(whole);
                        registers.write(low, lanes, for_all_lanes(|lane| row[lane] as u32));
                        registers.write(high, lanes, for_all_lanes(|lane| (row[lane] >> 32) as u32));
                    },
                ));
            }
            Ok(compute(move |registers, lanes| {
                for lane in each_lane(lanes) {
                    let bits = registers.get(whole, lane);
                    for (&target, index) in targets.iter().zip(0..) {
                        registers.set(target, lane, part.extend(bits >> (index * part.bits())));
                    }
                }
            }))
        }
        (_, Operand::Vector(parts)) if [2, 4].contains(&parts.len()) && kind.bits() >= 16 => {
            let part = part_of(parts);
            let target = decoder.destination(kind)?;
            let sources = decoder.source_vector(1, parts.len(), part)?;
            if let [low, high] = sources[..]
                && are_halves(target, [low, high])
                && kind.bits() == 64
            {
                return Ok(vector_compute(
                    #[inline(always)]
                    move |registers, lanes| {
                        let low = registers.row::<u32>(low);
                        let high = registers.row::<u32>(high);
                        registers.write(
                            target,
                            lanes,
                            for_all_lanes(|lane| u64::from(high[lane]) << 32 | u64::from(low[lane])),
                        );
                    },
                ));
            }
            Ok(compute(move |registers, lanes| {
                for lane in each_lane(lanes) {
                    let parts = sources.iter().rev().map(|&source| part.extend(registers.get(source, lane)));
                    registers.set(target, lane, parts.fold(0, |whole, bits| whole << part.bits() | bits));
                }
            }))
        }
        // Instructions stand in for time, so that a timed wait ends and a run repeats.
        (_, Operand::Name(name)) if name.starts_with("%clock") || name.starts_with("%globaltimer") => {
            let target = decoder.destination(kind)?;
            let shift = if name.ends_with("_hi") { 32 } else { 0 };
            Ok(effect(move |context, lanes| {
                context.warp.registers.fill(
                    target,
                    lanes,
                    kind.extend((context.grid.instructions - context.cluster.began_at) >> shift),
                );
                Ok(())
            }))
        }
        (_, source) if decoder.is_in_frame(source) || matches!(source, Operand::Offset(..)) => {
            let sum = decoder.sum(source)?;
            add_offset(decoder, kind, sum)
        }
        _ => lanewise(decoder, kind, [kind], |[bits]| bits),
    }
}

fn are_halves(whole: Slot, parts: [Slot; 2]) -> bool {
    whole.width == Width::Wide && parts.iter().all(|part| part.width == Width::Narrow)
}

fn add_offset(decoder: &mut Decoder, kind: Type, Sum { base, offset }: Sum) -> Decoded<Action> {
    let target = decoder.destination(kind)?;
    Ok(match (target.width, base.width) {
        (Width::Wide, Width::Wide) => vector_compute(
            #[inline(always)]
            move |registers, lanes| {
                let row = registers.row::<u64>(base);
                registers.write(target, lanes, for_all_lanes(|lane| row[lane].wrapping_add(offset)));
            },
        ),
        _ => compute(move |registers, lanes| {
            each_lane(lanes)
                .for_each(|lane| registers.set(target, lane, registers.get(base, lane).wrapping_add(offset)))
        }),
    })
}

pub fn address(decoder: &mut Decoder) -> Decoded<Action> {
    let to_space = decoder.flag("to");
    let space = decoder.space();
    let rank_bits = (WINDOW_BYTES - 1) >> RANK_SHIFT << RANK_SHIFT;
    match decoder.instruction.opcode {
        Opcode::Cvta => {
            let window = match space {
                Space::Shared => SHARED,
                Space::Local => LOCAL,
                _ => 0,
            };
            let kind = decoder.kind()?;
            let Sum { base, offset } = decoder.sum(decoder.operand(1)?)?;
            let offset = if to_space { offset.wrapping_sub(window) } else { offset.wrapping_add(window) };
            add_offset(decoder, kind, Sum { base, offset })
        }
        Opcode::Isspacep => {
            let window = match space {
                Space::Global => 0..SHARED,
                Space::Shared if decoder.instruction.has("shared::cluster") => SHARED..SHARED + WINDOW_BYTES,
                Space::Shared => SHARED..SHARED + (1 << RANK_SHIFT),
                Space::Local => LOCAL..LOCAL + WINDOW_BYTES,
                Space::Parameter => ARGUMENTS..ARGUMENTS + WINDOW_BYTES,
                Space::Constant | Space::Generic => return Err(decoder.unsupported()),
            };
            lanewise(decoder, Type::Pred, [Type::U64], move |[address]| window.contains(&address).into())
        }
        Opcode::Mapa => {
            let kind = decoder.kind()?;
            let target = decoder.destination(kind)?;
            let sources = decoder.sources([kind, Type::U32])?;
            Ok(effect(move |context, lanes| {
                for lane in each_lane(lanes) {
                    let [address, rank] = context.warp.registers.get_each(sources, lane);
                    let blocks = context.cluster.blocks.len();
                    if rank >= blocks as u64 {
                        let cause = format!("out-of-bounds rank {rank} in a cluster of {blocks} blocks");
                        return Err(context.fault(lane, FaultKind::IllegalAddress, &cause));
                    }
                    let tag = if rank as usize == context.warp.rank { 0 } else { rank + 1 };
                    context.warp.registers.set(target, lane, address & !rank_bits | tag << RANK_SHIFT);
                }
                Ok(())
            }))
        }
        Opcode::Getctarank => {
            let kind = decoder.kind()?;
            let target = decoder.destination(Type::U32)?;
            let address = decoder.source(1, kind)?;
            Ok(effect(move |context, lanes| {
                let registers = &mut context.warp.registers;
                let own = context.warp.rank as u64;
                for lane in each_lane(lanes) {
                    let tag = (registers.get(address, lane) & rank_bits) >> RANK_SHIFT;
                    registers.set(target, lane, tag.checked_sub(1).unwrap_or(own));
                }
                Ok(())
            }))
        }
        _ => Err(decoder.unsupported()),
    }
}
