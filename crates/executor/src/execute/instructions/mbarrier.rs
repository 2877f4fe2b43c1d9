//! Barriers that live in shared memory, as `cuda::barrier` and `cuda::pipeline` use.

use super::{
    async_copy::land,
    load_store::{take_ordering, take_scope},
};
use crate::{
    FaultKind,
    checks::{Access, Scope, Site},
    execute::{
        access::{read, write},
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        program::{Action, effect},
        registers::Slot,
    },
    lanes::each_lane,
    ptx::Type,
};

const COUNT_BITS: u32 = 20;

/// The 64 bits of a barrier, which are also what an arrival returns.
#[derive(Clone, Copy)]
struct State {
    phase: u64,
    expected: u64,
    pending: u64,
}

impl State {
    fn unpack(bits: u64) -> Self {
        let count = |bits| bits % (1 << COUNT_BITS);
        Self { phase: bits >> (2 * COUNT_BITS), expected: count(bits >> COUNT_BITS), pending: count(bits) }
    }

    fn pack(self) -> u64 {
        (self.phase << COUNT_BITS | self.expected) << COUNT_BITS | self.pending
    }

    /// None if more arrive than are expected.
    fn after_arrivals(self, count: u64) -> Option<Self> {
        Some(match self.pending.checked_sub(count)? {
            0 => Self { phase: self.phase + 1, pending: self.expected, ..self },
            pending => Self { pending, ..self },
        })
    }
}

/// For each lane, turns the barrier and an operand into the new barrier and a result.
fn operation(
    decoder: &mut Decoder,
    (address_index, access): (usize, Access),
    (operand, target): (Slot, Option<Slot>),
    change: impl Fn(State, u64) -> Option<(State, u64)> + Send + Sync + 'static,
) -> Decoded<impl Fn(&mut Context, u32) -> Step + Send + Sync + 'static> {
    let releases = !decoder.flag("relaxed") && access == Access::Atomic;
    take_ordering(decoder);
    decoder.ignore(&["b64", "noComplete"]);
    let space = decoder.space();
    let scope = take_scope(decoder).unwrap_or(Scope::Block);
    let (address, site) = decoder.site(address_index, space, access, 8)?;
    // Initialisation is a plain write. Other blocks may arrive whatever scope this block's own threads name.
    let site = Site { scope: (access != Access::Write).then_some(Scope::Device), ..site };
    let space = site.space;
    let site = decoder.add_site(site);
    Ok(move |context: &mut Context, lanes: u32| {
        if let Some(now) = context.tick().filter(|_| releases) {
            context.warp.order.fence(lanes, context.warp.alive, now, scope);
        }
        let pointers = context.locate(site, &context.addresses(address, space), lanes)?;
        for lane in each_lane(lanes) {
            // SAFETY: eight bytes are readable at each lane's pointer.
            let state = State::unpack(unsafe { read(pointers[lane], 8) });
            let Some((state, result)) = change(state, context.warp.registers.get(operand, lane)) else {
                return Err(context.fault(lane, FaultKind::Crash, "crash: a count that this mbarrier does not allow"));
            };
            if access != Access::Read {
                // SAFETY: the site is one that writes.
                unsafe { write(pointers[lane], 8, state.pack()) }
            }
            target.inspect(|&slot| context.warp.registers.set(slot, lane, result));
        }
        Ok(())
    })
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    match decoder.one_of(&["init", "inval", "arrive", "arrive_drop", "test_wait", "try_wait"]) {
        Some(name @ ("init" | "inval")) => {
            let count = if name == "init" { decoder.source(1, Type::U32)? } else { decoder.number(Type::U32, 0) };
            let reset = |_, count: u64| {
                (count >> COUNT_BITS == 0).then_some((State { phase: 0, expected: count, pending: count }, 0))
            };
            operation(decoder, (0, Access::Write), (count, None), reset).map(effect)
        }
        Some(name @ ("arrive" | "arrive_drop")) => {
            let count =
                if decoder.operand_count() > 2 { decoder.source(2, Type::U32)? } else { decoder.number(Type::U32, 1) };
            let target = decoder.destination(Type::U64)?;
            let drops = name == "arrive_drop";
            let arrive = move |state: State, count| {
                let expected = state.expected.checked_sub(if drops { count } else { 0 })?;
                Some((State { expected, ..state }.after_arrivals(count)?, state.pack()))
            };
            operation(decoder, (1, Access::Atomic), (count, Some(target)), arrive).map(effect)
        }
        Some(_) => {
            let by_parity = decoder.flag("parity");
            let target = decoder.destination(Type::Pred)?;
            let operand = decoder.source(2, if by_parity { Type::U32 } else { Type::U64 })?;
            let test = move |state: State, operand| {
                let phase = if by_parity { operand } else { State::unpack(operand).phase };
                Some((state, (state.phase ^ phase) & 1))
            };
            operation(decoder, (1, Access::Read), (operand, Some(target)), test).map(effect)
        }
        None => Err(decoder.unsupported()),
    }
}

/// `cp.async.mbarrier.arrive`. The copies land now, and other threads are ordered after them by waiting.
pub fn arrive_after_copies(decoder: &mut Decoder) -> Decoded<Action> {
    decoder.ignore(&["arrive"]);
    // Without `.noinc`, it expects one more arrival and then makes it.
    let counts = decoder.flag("noinc");
    let change = move |state: State, _| Some((if counts { state.after_arrivals(1)? } else { state }, 0));
    let none = decoder.number(Type::U32, 0);
    let arrive = operation(decoder, (0, Access::Atomic), (none, None), change)?;
    Ok(effect(move |context, lanes| {
        land(context, lanes, None);
        arrive(context, lanes)
    }))
}
