//! `ld` and `st`.

use bytemuck::Pod;

use crate::{
    checks::{Access, Cache, Scope, Site},
    execute::{
        access::{Ordering, Pointers, read, write},
        address_space::{ARGUMENTS, WIDEST_ACCESS},
        context::Context,
        decoder::{Decoded, Decoder, Sum},
        program::{Action, effect, vector_effect},
        registers::{Slot, Width, for_all_lanes},
        rows::registers_in,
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
    decoder.take(|name| match name {
        "cta" => Some(Scope::Block),
        "cluster" => Some(Scope::Cluster),
        "gpu" | "sys" | "gl" => Some(Scope::Device),
        _ => None,
    })
}

/// None if it names no semantics.
pub fn take_ordering(decoder: &mut Decoder) -> Option<Ordering> {
    let name = decoder.one_of(&["relaxed", "acquire", "release", "acq_rel", "sc"])?;
    Some(Ordering {
        acquires: !matches!(name, "relaxed" | "release"),
        releases: !matches!(name, "relaxed" | "acquire"),
        counts: false,
    })
}

pub fn take_vector_length(decoder: &mut Decoder) -> usize {
    decoder.take(|name| name.strip_prefix('v')?.parse().ok().filter(|count| [2, 4, 8].contains(count))).unwrap_or(1)
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let cache = match decoder.one_of(&["nc", "cg", "cv"]) {
        Some("nc") => Cache::ReadOnly,
        Some(_) if decoder.instruction.has("nc") => Cache::ReadOnly,
        Some(_) => Cache::Shared,
        None if decoder.instruction.opcode == Opcode::Ldu => Cache::ReadOnly,
        None => Cache::Local,
    };
    ignore_cache_hints(decoder);
    let space = decoder.space();
    let count = take_vector_length(decoder);
    let kind = decoder.kind()?;
    let ordering = take_ordering(decoder).unwrap_or_default();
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
    let expected = &decoder.layout.expected_by_swaps;
    let seeds_a_swap = decoder.instruction.destination().is_some_and(|target| {
        registers_in(decoder.layout.function, decoder.instruction, [target]).iter().any(|(id, _)| expected.contains(id))
    });
    let cache = if scope.is_some() { Cache::Shared } else { cache };
    let site =
        decoder.add_site(Site { scope: scope.or(seeds_a_swap.then_some(Scope::Device)), is_volatile, cache, ..site });
    let transfer = Transfer { address, space, site, slots, ordering: scope.map(|_| ordering) };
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
    /// Absent for a plain access.
    ordering: Option<Ordering>,
}

impl Transfer {
    /// What a load does besides moving data. Its elements have this size.
    #[inline(always)]
    fn finish_load(&self, context: &mut Context, addresses: &[u64; 32], pointers: &Pointers, lanes: u32, bytes: u32) {
        if context.grid.suspects.lanes != 0 {
            self.taint_results(context, bytes);
        }
        if let Some(ordering) = self.ordering {
            context.note_poll(self.site, lanes);
            context.synchronise(self.site, ordering, addresses, pointers, lanes);
        }
    }

    #[cold]
    fn taint_results(&self, context: &mut Context, bytes: u32) {
        for lane in each_lane(context.grid.suspects.lanes) {
            for (&slot, index) in self.slots.iter().zip(0..) {
                context.set_taint(slot, lane, context.grid.suspects.taint_of(lane, index * bytes, bytes));
            }
        }
    }

    #[cold]
    fn taint_memory(&self, context: &mut Context, addresses: &[u64; 32], lanes: u32, bytes: u32) {
        let poison = &context.warp.poison;
        let elements = self.slots.iter().zip((0..).step_by(bytes as usize)).flat_map(|(&slot, offset)| {
            let stored = move |lane: usize| (lane, addresses[lane] + offset, poison.get(slot, lane).part(0, bytes));
            each_lane(lanes & poison.lanes_of(slot)).map(stored)
        });
        context.store_taints(elements.collect::<Vec<_>>());
    }

    fn bytes_of(&self, context: &Context, lane: usize, bytes: u32) -> [u8; 32] {
        let mut stored = [0; 32];
        for (part, &slot) in stored.chunks_exact_mut(bytes as usize).zip(&self.slots) {
            part.copy_from_slice(&context.warp.registers.get(slot, lane).to_le_bytes()[..bytes as usize]);
        }
        stored
    }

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
                self.finish_load(context, &addresses, &pointers, lanes, size_of::<T>() as u32);
                Ok(())
            },
        )
    }

    fn load(self, kind: Type) -> Action {
        effect(move |context, lanes| {
            let addresses = context.addresses(self.address, self.space);
            let pointers = context.locate(self.site, &addresses, lanes)?;
            for (&slot, offset) in self.slots.iter().zip((0..).step_by(kind.bytes() as usize)) {
                // SAFETY: the site's whole vector is readable at each lane's pointer.
                let element = |lane: usize, bytes| unsafe { read(pointers[lane] + offset, bytes) };
                let registers = &mut context.warp.registers;
                match (slot.width, kind.bytes()) {
                    (Width::Narrow, 1) if !kind.is_signed() => {
                        registers.write(slot, lanes, for_all_lanes(|lane| element(lane, 1) as u32));
                    }
                    (Width::Narrow, 2) if !kind.is_signed() => {
                        registers.write(slot, lanes, for_all_lanes(|lane| element(lane, 2) as u32));
                    }
                    (_, bytes) => {
                        each_lane(lanes).for_each(|lane| registers.set(slot, lane, kind.extend(element(lane, bytes))))
                    }
                }
            }
            self.finish_load(context, &addresses, &pointers, lanes, kind.bytes());
            Ok(())
        })
    }

    fn store<const BYTES: u32>(self) -> Action {
        vector_effect(
            #[inline(always)]
            move |context, lanes| {
                let addresses = context.addresses(self.address, self.space);
                let pointers = context.locate(self.site, &addresses, lanes)?;
                if context.grid.suspects.has_clashes() {
                    context.settle_clashes(self.site, &pointers, lanes, |context, lane| {
                        self.bytes_of(context, lane, BYTES)
                    });
                }
                for (&slot, offset) in self.slots.iter().zip((0..).step_by(BYTES as usize)) {
                    for lane in each_lane(lanes) {
                        // SAFETY: the site's whole vector is writable at each lane's pointer.
                        unsafe { write(pointers[lane] + offset, BYTES, context.warp.registers.get(slot, lane)) }
                    }
                }
                if context.warp.is_poisoned && context.warp.poison.lanes_of_any(&self.slots) & lanes != 0 {
                    self.taint_memory(context, &addresses, lanes, BYTES);
                }
                if let Some(ordering) = self.ordering {
                    context.synchronise(self.site, ordering, &addresses, &pointers, lanes);
                }
                Ok(())
            },
        )
    }
}
