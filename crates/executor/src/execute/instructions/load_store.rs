//! `ld` and `st`.

use bytemuck::Pod;

use crate::{
    checks::{Access, Scope, Site},
    execute::{
        access::{read, write},
        address_space::{ARGUMENTS, WIDEST_ACCESS},
        decoder::{Decoded, Decoder, Sum},
        program::{Action, effect, vector_effect},
        registers::{Slot, Width, for_all_lanes},
    },
    lanes::each_lane,
    ptx::{Opcode, Space, Type},
};

/// Drops what only advises the caches. A policy for them is an operand after the others, which is never read.
pub fn ignore_cache_hints(decoder: &mut Decoder) {
    decoder.ignore(&["ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc", "weak"]);
    while decoder.take(|name| (name.starts_with("L1::") || name.starts_with("L2::")).then_some(())).is_some() {}
}

pub fn take_scope(decoder: &mut Decoder) -> Option<Scope> {
    decoder
        .one_of(&["cta", "cluster", "gpu", "sys", "gl"])
        .map(|name| if name == "cta" { Scope::Block } else { Scope::Device })
}

/// Whether it releases. Any atomic read is taken to acquire.
pub fn take_ordering(decoder: &mut Decoder) -> bool {
    matches!(decoder.one_of(&["relaxed", "acquire", "release", "acq_rel", "sc"]), Some("release" | "acq_rel" | "sc"))
}

pub fn take_vector_length(decoder: &mut Decoder) -> usize {
    decoder.take(|name| name.strip_prefix('v')?.parse().ok().filter(|count| [2, 4, 8].contains(count))).unwrap_or(1)
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    ignore_cache_hints(decoder);
    let space = decoder.space();
    let count = take_vector_length(decoder);
    let kind = decoder.kind()?;
    let releases = take_ordering(decoder);
    let is_volatile = decoder.flag("volatile") | decoder.flag("mmio");
    let scope = take_scope(decoder).or(is_volatile.then_some(Scope::Device));
    let bytes = count as u32 * kind.bytes();
    if u64::from(bytes) > WIDEST_ACCESS {
        return Err(decoder.unsupported());
    }
    let (access, address_index, slots) = match decoder.instruction.opcode {
        Opcode::St => (Access::Write, 0, decoder.source_vector(1, count, kind)?),
        _ => (Access::Read, 1, decoder.destination_vector(count, kind)?),
    };
    let (address, site) = decoder.site(address_index, space, access, bytes)?;
    if site.space == Space::Parameter && access == Access::Read && address.base == decoder.number(Type::U64, 0) {
        return load_parameter(decoder, address.offset.wrapping_sub(ARGUMENTS), kind, slots);
    }
    let space = site.space;
    let site = decoder.add_site(Site { scope, is_volatile, releases, ..site });
    let transfer = Transfer { address, space, site, slots };
    let fills = |width| {
        kind.bits() >= 32 && Width::of(kind.bits()) == width && transfer.slots.iter().all(|slot| slot.width == width)
    };
    Ok(match access {
        Access::Read if fills(Width::Narrow) && count == 1 => transfer.load_rows::<u32, 1>(),
        Access::Read if fills(Width::Narrow) && count == 2 => transfer.load_rows::<u32, 2>(),
        Access::Read if fills(Width::Narrow) && count == 4 => transfer.load_rows::<u32, 4>(),
        Access::Read if fills(Width::Wide) && count == 1 => transfer.load_rows::<u64, 1>(),
        Access::Read if fills(Width::Wide) && count == 2 => transfer.load_rows::<u64, 2>(),
        Access::Read => transfer.load(kind),
        _ => match kind.bytes() {
            1 => transfer.store::<1>(),
            2 => transfer.store::<2>(),
            4 => transfer.store::<4>(),
            _ => transfer.store::<8>(),
        },
    })
}

/// Every lane reads the same bytes, which need no check at run time.
fn load_parameter(decoder: &Decoder, start: u64, kind: Type, targets: Vec<Slot>) -> Decoded<Action> {
    let element = kind.bytes() as usize;
    let available = decoder.linker.program.parameters.last().map_or(0, |last| last.end);
    if start.saturating_add((element * targets.len()) as u64) > available as u64 {
        return Err(decoder.malformed("reads past the parameters"));
    }
    Ok(vector_effect(
        #[inline(always)]
        move |context, lanes| {
            let parameters = context.grid.launch.parameters.get(start as usize..).unwrap_or_default();
            for (&target, bytes) in targets.iter().zip(parameters.chunks_exact(element)) {
                let bits = bytes.iter().rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte));
                context.warp.registers.fill(target, lanes, kind.extend(bits));
            }
            Ok(())
        },
    ))
}

struct Transfer {
    address: Sum,
    space: Space,
    site: usize,
    /// One for each element of a vector.
    slots: Vec<Slot>,
}

impl Transfer {
    /// For elements that are exactly as wide as their registers.
    fn load_rows<T: Pod + Default, const COUNT: usize>(self) -> Action {
        let slots: [Slot; COUNT] = std::array::from_fn(|index| self.slots[index]);
        vector_effect(
            #[inline(always)]
            move |context, lanes| {
                let addresses = context.addresses(self.address, self.space);
                let pointers =
                    match context.locate_plain_read(self.site, &addresses, lanes, size_of::<[T; COUNT]>() as u64) {
                        Some(pointers) => pointers,
                        None => context.locate(self.site, &addresses, lanes)?,
                    };
                let mut vectors = [[T::default(); COUNT]; 32];
                for (vector, &pointer) in vectors.iter_mut().zip(&pointers) {
                    // SAFETY: the site's whole vector is readable at each lane's pointer.
                    *vector = unsafe { (pointer as *const [T; COUNT]).read_unaligned() };
                }
                for (index, slot) in slots.into_iter().enumerate() {
                    context.warp.registers.write(slot, lanes, for_all_lanes(|lane| vectors[lane][index]));
                }
                Ok(())
            },
        )
    }

    fn load(self, kind: Type) -> Action {
        effect(move |context, lanes| {
            let pointers = context.locate(self.site, &context.addresses(self.address, self.space), lanes)?;
            for (&slot, offset) in self.slots.iter().zip((0..).step_by(kind.bytes() as usize)) {
                for lane in each_lane(lanes) {
                    // SAFETY: the site's whole vector is readable at each lane's pointer.
                    let bits = unsafe { read(pointers[lane] + offset, kind.bytes()) };
                    context.warp.registers.set(slot, lane, kind.extend(bits));
                }
            }
            Ok(())
        })
    }

    fn store<const BYTES: u32>(self) -> Action {
        vector_effect(
            #[inline(always)]
            move |context, lanes| {
                let pointers = context.locate(self.site, &context.addresses(self.address, self.space), lanes)?;
                for (&slot, offset) in self.slots.iter().zip((0..).step_by(BYTES as usize)) {
                    for lane in each_lane(lanes) {
                        // SAFETY: the site's whole vector is writable at each lane's pointer.
                        unsafe { write(pointers[lane] + offset, BYTES, context.warp.registers.get(slot, lane)) }
                    }
                }
                Ok(())
            },
        )
    }
}
