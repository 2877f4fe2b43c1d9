//! Barriers that live in shared memory, and count arrivals and bytes.

use lltm_protocol::trace::{Barrier, Phase};

use super::{
    async_copy::land,
    load_store::{take_ordering, take_scope},
};
use crate::{
    FaultKind,
    checks::{Access, Clock, Queue, Scope, Site},
    execute::{
        address_space::Class,
        context::{Context, Step},
        decoder::{Decoded, Decoder, Sum},
        program::{Action, effect},
        registers::Slot,
        warp::Poll,
    },
    lanes::each_lane,
    ptx::{Space, Type},
};

/// Of arrivals, and of bytes.
const MOST_COUNT: i64 = (1 << 20) - 1;

/// A barrier's state. Its 8 bytes in shared memory are opaque, and hold nothing.
#[derive(Default)]
pub struct Mbarrier {
    phase: u64,
    expected: i64,
    pending: i64,
    /// Those that are expected, less those that have come. It is negative if copies end before they are announced.
    pending_bytes: i64,
    /// What the arrivals so far have released, and what they had when a phase last ended.
    gathered: Clock,
    completed: Clock,
}

impl Mbarrier {
    pub fn awaits_bytes(&self) -> bool {
        self.pending == 0
    }

    /// Why its phase never ends.
    pub fn shortfall(&self) -> String {
        let Self { phase, expected, pending, pending_bytes, .. } = *self;
        let cause = match (pending, pending_bytes) {
            (0, 1..) => {
                format!("it expects {pending_bytes} more bytes than its copies bring; check the count of expect_tx")
            }
            (0, _) => {
                format!("its copies bring {} more bytes than it expects; check the count of expect_tx", -pending_bytes)
            }
            _ if pending == expected => {
                "no thread arrives in it; check the parity, and that every producer runs".into()
            }
            _ => format!("{pending} of its {expected} arrivals never come"),
        };
        format!("this waits for phase {phase} of an mbarrier to end, and {cause}")
    }
}

/// What one lane adds to a barrier.
#[derive(Default, Clone, Copy)]
pub struct Change {
    pub arrivals: i64,
    /// They also leave the count of later phases.
    pub drops: bool,
    pub expected_bytes: i64,
}

/// A barrier's block in the cluster, and its offset there.
#[derive(Clone, Copy)]
pub struct Place {
    pub rank: usize,
    pub offset: u32,
}

/// An instruction's barrier.
#[derive(Clone, Copy)]
pub struct Operand {
    pub address: Sum,
    pub space: Space,
    pub site: usize,
}

impl Operand {
    pub fn decode(decoder: &mut Decoder, index: usize, space: Space, access: Access) -> Decoded<Self> {
        let (address, site) = decoder.site(index, space, access, 8)?;
        // Initialisation is a plain write. Other blocks may arrive whatever scope this block's own threads name.
        let scope = (access != Access::Write).then_some(Scope::Cluster);
        let site = decoder.add_site(Site { scope, space: Space::Shared, ..site });
        Ok(Self { address, space, site })
    }

    /// Each lane with its barrier.
    pub fn places(self, context: &mut Context, addresses: &[u64; 32], lanes: u32) -> Step<Vec<(usize, Place)>> {
        context.locate(self.site, addresses, lanes)?;
        let place = |lane: usize| {
            let index = context.grid.space.region_holding(addresses[lane], 8)?;
            let region = &context.grid.space.regions[index];
            let offset = (region.host + addresses[lane] - region.start) as u32;
            matches!(region.class, Class::Shared { .. })
                .then(|| (lane, Place { rank: context.owner_of(index), offset }))
        };
        Ok(each_lane(lanes).filter_map(place).collect())
    }

    fn own_places(self, context: &mut Context, lanes: u32) -> Step<Vec<(usize, Place)>> {
        self.places(context, &context.addresses(self.address, self.space), lanes)
    }
}

impl Context<'_, '_> {
    fn mbarrier(&mut self, lane: usize, Place { rank, offset }: Place) -> Step<&mut Mbarrier> {
        if !self.cluster.blocks[rank].mbarriers.contains_key(&offset) {
            let cause = "crash: an mbarrier is used before its mbarrier.init, or with no barrier after that";
            return Err(self.fault(lane, FaultKind::Crash, cause));
        }
        Ok(self.cluster.blocks[rank].mbarriers.entry(offset).or_default())
    }

    /// Returns the phase that it was in.
    pub fn change_mbarrier(&mut self, lane: usize, place: Place, change: Change, released: &Clock) -> Step<u64> {
        let now = self.tick();
        let block = self.cluster.blocks[place.rank].serial;
        let barrier = self.mbarrier(lane, place)?;
        let phase = barrier.phase;
        barrier.gathered.join(released);
        barrier.pending_bytes += change.expected_bytes;
        barrier.pending -= change.arrivals;
        barrier.expected -= if change.drops { change.arrivals } else { 0 };
        if barrier.pending < 0 || barrier.pending_bytes.abs() > MOST_COUNT {
            return Err(self.fault(lane, FaultKind::Crash, "crash: a count that this mbarrier does not allow"));
        }
        if barrier.pending == 0 && barrier.pending_bytes == 0 {
            barrier.phase += 1;
            barrier.pending = barrier.expected;
            now.inspect(|&now| barrier.gathered.join(&Clock::of_queue(block, Queue::mbarrier(place.offset), now)));
            barrier.completed = barrier.gathered.clone();
        }
        self.trace_arrival(Phase { barrier: Barrier::InMemory(place.offset), round: phase as u32 });
        self.grid.activity.wrote_memory = true;
        self.grid.activity.made_progress = true;
        Ok(phase)
    }

    /// What an arrival of these lanes passes on. A relaxed one has only what their fences have covered.
    fn released_by(&mut self, lanes: u32, releases: bool) -> Clock {
        let Some(now) = self.tick() else { return Clock::default() };
        let order = &self.warp.order;
        let mut released = order.knowledge.fenced_for_block.of(lanes);
        released.join(&order.knowledge.fenced_for_device.of(lanes));
        if releases {
            released.join(&order.snapshot(lanes, self.warp.alive, now));
        }
        released
    }
}

pub fn decode(decoder: &mut Decoder) -> Decoded<Action> {
    let releases = take_ordering(decoder).is_none_or(|ordering| ordering.releases);
    take_scope(decoder);
    decoder.ignore(&["b64", "noComplete"]);
    let space = decoder.space();
    let names = ["init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx", "test_wait", "try_wait"];
    match decoder.one_of(&names).ok_or_else(|| decoder.unsupported())? {
        name @ ("init" | "inval") => {
            let count = (name == "init").then(|| decoder.source(1, Type::U32)).transpose()?;
            let operand = Operand::decode(decoder, 0, space, Access::Write)?;
            Ok(effect(move |context, lanes| initialise(context, lanes, operand, count)))
        }
        name @ ("arrive" | "arrive_drop") => {
            let expects = decoder.flag("expect_tx");
            let count =
                if decoder.operand_count() > 2 { decoder.source(2, Type::U32)? } else { decoder.number(Type::U32, 1) };
            let target = decoder.destination(Type::U64)?;
            let drops = name == "arrive_drop";
            let operand = Operand::decode(decoder, 1, space, Access::Atomic)?;
            Ok(effect(move |context, lanes| {
                let places = operand.own_places(context, lanes)?;
                let released = context.released_by(lanes, releases);
                for (lane, place) in places {
                    let count = context.warp.registers.get(count, lane) as i64;
                    let change = match expects {
                        true => Change { arrivals: 1, drops, expected_bytes: count },
                        false => Change { arrivals: count, drops, expected_bytes: 0 },
                    };
                    let phase = context.change_mbarrier(lane, place, change, &released)?;
                    context.warp.registers.set(target, lane, phase);
                }
                Ok(())
            }))
        }
        name @ ("expect_tx" | "complete_tx") => {
            let sign = if name == "expect_tx" { 1 } else { -1 };
            let count = decoder.source(1, Type::U32)?;
            let operand = Operand::decode(decoder, 0, space, Access::Atomic)?;
            Ok(effect(move |context, lanes| {
                operand.own_places(context, lanes)?.into_iter().try_for_each(|(lane, place)| {
                    let change = Change {
                        expected_bytes: sign * context.warp.registers.get(count, lane) as i64,
                        ..Change::default()
                    };
                    context.change_mbarrier(lane, place, change, &Clock::default()).map(drop)
                })
            }))
        }
        _ => {
            let target = decoder.destination(Type::Pred)?;
            let kind = if decoder.flag("parity") { Type::U32 } else { Type::U64 };
            let phase = decoder.source(2, kind)?;
            let operand = Operand::decode(decoder, 1, space, Access::Read)?;
            Ok(effect(move |context, lanes| test(context, lanes, operand, phase, target)))
        }
    }
}

/// With no count, it ends the barrier's life.
fn initialise(context: &mut Context, lanes: u32, operand: Operand, count: Option<Slot>) -> Step {
    let addresses = context.addresses(operand.address, operand.space);
    let places = operand.places(context, &addresses, lanes)?;
    // libcu++'s pipeline lets one lane speak for its warp before `inval`. A use that really comes later is a crash.
    if count.is_none() {
        context.grid.suspects.excuse_clashes_with_strong_accesses();
    }
    context.settle_opaque_clashes();
    for (lane, Place { rank, offset }) in places {
        let expected = count.map(|count| context.warp.registers.get(count, lane) as i64);
        let barriers = &mut context.cluster.blocks[rank].mbarriers;
        match expected {
            None => drop(barriers.remove(&offset)),
            Some(expected @ ..=MOST_COUNT) => {
                drop(barriers.insert(offset, Mbarrier { expected, pending: expected, ..Mbarrier::default() }))
            }
            Some(_) => {
                return Err(context.fault(lane, FaultKind::Crash, "crash: a count that this mbarrier does not allow"));
            }
        }
    }
    Ok(())
}

fn test(context: &mut Context, lanes: u32, operand: Operand, phase: Slot, target: Slot) -> Step {
    let places = operand.own_places(context, lanes)?;
    context.trace_poll();
    let key = |context: &Context, (lane, place): (usize, Place)| {
        (place.rank, place.offset, context.warp.registers.get(phase, lane) % 2)
    };
    let mut rest = &places[..];
    while let Some(&(lane, place)) = rest.first() {
        let own = key(context, (lane, place));
        let (alike, others) = rest.split_at(rest.iter().take_while(|&&other| key(context, other) == own).count());
        let alike = alike.iter().fold(0, |lanes, (lane, _)| lanes | 1 << lane);
        rest = others;
        let barrier = context.mbarrier(lane, place)?;
        let completed = (barrier.phase % 2 != own.2).then(|| barrier.completed.clone());
        if let Some(round) = (barrier.phase as u32).checked_sub(1).filter(|_| completed.is_some()) {
            context.trace_wait(Phase { barrier: Barrier::InMemory(place.offset), round });
        }
        let warp = &mut *context.warp;
        warp.registers.fill(target, alike, completed.is_some().into());
        if let Some(completed) = completed {
            warp.order.knowledge.acquired.add(alike, warp.alive, &completed);
        } else {
            context.grid.activity.polled = true;
            warp.last_poll = Some(Poll { pc: context.pc, lane, mbarrier: Some(place.offset) });
            warp.yield_soon();
        }
    }
    Ok(())
}

/// `cp.async.mbarrier.arrive`. The copies land now, and other threads are ordered after them by waiting.
pub fn arrive_after_copies(decoder: &mut Decoder) -> Decoded<Action> {
    decoder.ignore(&["arrive", "b64"]);
    // Without `.noinc`, it expects one more arrival and then makes it.
    let change = Change { arrivals: decoder.flag("noinc").into(), ..Change::default() };
    let space = decoder.space();
    let operand = Operand::decode(decoder, 0, space, Access::Atomic)?;
    Ok(effect(move |context, lanes| {
        land(context, lanes, None);
        let places = operand.own_places(context, lanes)?;
        let released = context.released_by(lanes, true);
        places
            .into_iter()
            .try_for_each(|(lane, place)| context.change_mbarrier(lane, place, change, &released).map(drop))
    }))
}
