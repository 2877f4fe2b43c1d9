//! Atomic updates and fences.

use super::{
    float::{Floats, extreme},
    load_store::{ignore_cache_hints, take_ordering, take_scope, take_vector_length},
};
use crate::{
    checks::{Access, Cache, Scope, Site},
    execute::{
        access::{Ordering, read, write},
        address_space::SHARED,
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        program::{Action, compute, effect},
        rounding::{Format, Rounding},
    },
    lanes::each_lane,
    ptx::{Opcode, Space, Type},
};

/// The new value, from the old one and the two operands.
pub type Update = Box<dyn Fn([u64; 3]) -> u64 + Send + Sync>;

pub fn take_operation<'a>(decoder: &mut Decoder<'_, 'a>) -> Decoded<&'a str> {
    decoder.ignore(&["noftz"]);
    let names = ["add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"];
    decoder.one_of(&names).ok_or_else(|| decoder.unsupported())
}

pub fn update_of(operation: &str, kind: Type, space: Space) -> Option<Update> {
    if let Some(mut floats) = Floats::plain(kind) {
        let format = floats.format;
        floats.flushes = format == Format::F32 && space != Space::Shared;
        let combine: Box<dyn Fn([f64; 2]) -> f64 + Send + Sync> = match operation {
            "add" => Box::new(move |[a, b]| format.add(a, b, Rounding::Nearest)),
            "min" => Box::new(|[a, b]| extreme(a, b, true)),
            "max" => Box::new(|[a, b]| extreme(a, b, false)),
            _ => return None,
        };
        return Some(Box::new(move |[old, operand, _]| floats.map([old, operand], &combine)));
    }
    Some(match operation {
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
    let ordering = take_ordering(decoder).unwrap_or_default();
    let scope = take_scope(decoder).or(Some(Scope::Device));
    let operation = take_operation(decoder)?;
    let update = update_of(operation, kind, space).ok_or_else(|| decoder.unsupported())?;
    let replaces = operation == "exch";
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
    let site = decoder.add_site(Site { scope, cache: Cache::Shared, ..site });
    let counts = matches!(operation, "add" | "inc" | "dec");
    Ok(effect(move |context, lanes| {
        let addresses = context.addresses(address, space);
        let pointers = context.locate(site, &addresses, lanes)?;
        if context.warp.is_poisoned || context.grid.suspects.lanes != 0 {
            let mut stored = Vec::new();
            for (lane, (&operand, index)) in
                each_lane(lanes).flat_map(|lane| operands.iter().zip(0..).map(move |part| (lane, part)))
            {
                let old = context.grid.suspects.taint_of(lane, index * bytes, bytes);
                let given = context.warp.poison.get(operand, lane).union(context.warp.poison.get(last, lane));
                let new = if replaces { given } else { given.union(old).spread(u8::MAX) };
                stored.push((lane, addresses[lane] + u64::from(index * bytes), new.part(0, bytes)));
                targets.get(index as usize).inspect(|&&target| context.set_taint(target, lane, old));
            }
            context.store_taints(stored);
        }
        let mut unchanged = 0;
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
                unchanged |= u32::from(new == old) << lane;
                context.grid.activity.wrote_memory |= new != old;
                context.grid.activity.made_progress |= new != old && addresses[lane] < SHARED;
            }
        }
        if returns && unchanged != 0 {
            context.note_poll(site, unchanged);
        }
        let ordering = Ordering { counts: counts && unchanged == 0, ..ordering };
        context.synchronise(site, ordering, &addresses, &pointers, lanes);
        Ok(())
    }))
}

pub fn fence(decoder: &mut Decoder) -> Decoded<Action> {
    if decoder.flag("proxy") {
        let shows_shared_memory = decoder.flag("async") && !decoder.flag("global");
        decoder.ignore_all();
        return Ok(if shows_shared_memory { effect(fence_proxy) } else { compute(|_, _| {}) });
    }
    decoder.ignore(&["mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"]);
    let both = Ordering { acquires: true, releases: true, counts: false };
    let Ordering { acquires, releases, .. } = take_ordering(decoder).unwrap_or(both);
    let scope = take_scope(decoder).ok_or_else(|| decoder.unsupported())?;
    decoder.linker.program.has_fences = true;
    // A flag may be polled with any load that the compiler cannot move.
    decoder.linker.program.has_signals |= scope == Scope::Device;
    Ok(effect(move |context, lanes| {
        let Some(now) = context.tick() else { return Ok(()) };
        let alive = context.warp.alive;
        if acquires && scope != Scope::Block {
            context.warp.order.acquire_observed(lanes, alive);
        }
        if releases {
            context.warp.order.cover(lanes, alive, now, scope);
        }
        Ok(())
    }))
}

fn fence_proxy(context: &mut Context, lanes: u32) -> Step {
    if let Some(now) = context.tick() {
        context.cluster.proxy_fenced.join(&context.warp.order.snapshot(lanes, context.warp.alive, now));
    }
    Ok(())
}
