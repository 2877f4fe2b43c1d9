//! Atomic updates and fences.

use super::{
    float::{Floats, extreme},
    load_store::{ignore_cache_hints, take_ordering, take_scope, take_vector_length},
};
use crate::{
    checks::{Access, Scope, Site},
    execute::{
        access::{read, write},
        address_space::SHARED,
        decoder::{Decoded, Decoder},
        program::{Action, compute, effect},
        rounding::{Format, Rounding},
    },
    lanes::each_lane,
    ptx::{Opcode, Space, Type},
};

/// The new value, from the old one and the two operands.
type Update = Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>;

fn take_update(decoder: &mut Decoder, kind: Type, space: Space) -> Decoded<Update> {
    let operation = decoder.one_of(&["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"]);
    decoder.ignore(&["noftz"]);
    if let Some(mut floats) = Floats::plain(kind) {
        let format = floats.format;
        floats.flushes = format == Format::F32 && space != Space::Shared;
        let combine: Box<dyn Fn([f64; 2]) -> f64 + Send + Sync> = match operation {
            Some("add") => Box::new(move |[a, b]| format.add(a, b, Rounding::Nearest)),
            Some("min") => Box::new(|[a, b]| extreme(a, b, true)),
            Some("max") => Box::new(|[a, b]| extreme(a, b, false)),
            _ => return Err(decoder.unsupported()),
        };
        return Ok(Box::new(move |[old, operand, _]| floats.map([old, operand], &combine)));
    }
    Ok(match operation.ok_or_else(|| decoder.unsupported())? {
        "add" => Box::new(|[old, operand, _]| old.wrapping_add(operand)),
        "min" => Box::new(move |[old, operand, _]| kind.integer(old).min(kind.integer(operand)) as u64),
        "max" => Box::new(move |[old, operand, _]| kind.integer(old).max(kind.integer(operand)) as u64),
        "and" => Box::new(|[old, operand, _]| old & operand),
        "or" => Box::new(|[old, operand, _]| old | operand),
        "xor" => Box::new(|[old, operand, _]| old ^ operand),
        "exch" => Box::new(|[_, operand, _]| operand),
        "cas" => Box::new(|[old, expected, new]| if old == expected { new } else { old }),
        "inc" => Box::new(|[old, most, _]| if old >= most { 0 } else { old + 1 }),
        _dec => Box::new(|[old, most, _]| if old == 0 || old > most { most } else { old - 1 }),
    })
}

pub fn update(decoder: &mut Decoder) -> Decoded<Action> {
    ignore_cache_hints(decoder);
    let space = decoder.space();
    let count = take_vector_length(decoder);
    let kind = decoder.kind()?;
    let releases = take_ordering(decoder);
    let scope = take_scope(decoder).or(Some(Scope::Device));
    let update = take_update(decoder, kind, space)?;
    let bytes = kind.bytes();
    if count as u32 * bytes > 16 {
        return Err(decoder.unsupported());
    }
    let returns = decoder.instruction.opcode == Opcode::Atom;
    let (first, targets) = if returns { (1, decoder.destination_vector(count, kind)?) } else { (0, Vec::new()) };
    let operands = decoder.source_vector(first + 1, count, kind)?;
    let last = if decoder.instruction.has("cas") { decoder.source(first + 2, kind)? } else { operands[0] };
    let (address, site) = decoder.site(first, space, Access::Atomic, count as u32 * bytes)?;
    let space = site.space;
    let site = decoder.add_site(Site { scope, releases, ..site });
    Ok(effect(move |context, lanes| {
        let addresses = context.addresses(address, space);
        let pointers = context.locate(site, &addresses, lanes)?;
        for lane in each_lane(lanes) {
            for (index, &operand) in operands.iter().enumerate() {
                let [operand, last] =
                    context.warp.registers.get_each([operand, last], lane).map(|bits| kind.extend(bits));
                let pointer = pointers[lane] + u64::from(bytes) * index as u64;
                // SAFETY: the site's whole vector is readable and writable at each lane's pointer.
                let old = kind.extend(unsafe { read(pointer, bytes) });
                let new = kind.extend(update([old, operand, last]));
                // SAFETY: as above.
                unsafe { write(pointer, bytes, new) };
                targets.get(index).inspect(|&&target| context.warp.registers.set(target, lane, old));
                context.warp.has_polled |= returns && new == old;
                context.grid.wrote_global_memory |= new != old && addresses[lane] < SHARED;
            }
        }
        Ok(())
    }))
}

pub fn fence(decoder: &mut Decoder) -> Decoded<Action> {
    // These order other ways of reaching memory, which are not emulated.
    if decoder.flag("proxy") || decoder.flag("mbarrier_init") {
        decoder.ignore_all();
        return Ok(compute(|_, _| {}));
    }
    let only_acquires = decoder.flag("acquire");
    take_ordering(decoder);
    let scope = take_scope(decoder).ok_or_else(|| decoder.unsupported())?;
    decoder.linker.program.has_fences = true;
    Ok(effect(move |context, lanes| {
        if let Some(now) = context.tick().filter(|_| !only_acquires) {
            context.warp.order.fence(lanes, context.warp.alive, now, scope);
        }
        Ok(())
    }))
}
