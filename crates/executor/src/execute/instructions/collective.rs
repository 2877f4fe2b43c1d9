//! Operations that lanes do together: shuffles, votes, matches, reductions and barriers.

use super::load_store::take_ordering;
use crate::{
    checks::Taint,
    execute::{
        barriers::{Reduction, Request},
        context::{Context, Step},
        decoder::{Decoded, Decoder},
        poisoning::Source,
        program::{Action, Effect, effect, vector_compute},
        registers::{ALL_LANES, Registers, Slot, for_all_lanes},
        warp::{Collective, Exchange},
    },
    lanes::{each_lane, mask_where},
    ptx::{Opcode, Type},
};

/// Makes an effect wait for the lanes that take part.
fn together(key: String, members: Option<Slot>, value: Option<Slot>, finish: Action) -> Action {
    let Action::Effect(finish) = finish else { unreachable!("a collective operation ends with an effect") };
    Action::Collective(Box::new(Collective { key, members, value, finish, shortcut: None }))
}

/// For an instruction that all 32 lanes must run at once.
pub fn whole_warp(decoder: &mut Decoder, run: impl Fn(&mut Context) -> Step + Send + Sync + 'static) -> Action {
    decoder.ignore(&["sync", "aligned"]);
    let cause = format!("divergent warp operation: `{}` needs all 32 lanes", decoder.instruction.opcode.mnemonic());
    let finish = effect(move |context, lanes| match lanes {
        u32::MAX => run(context),
        _ => Err(context.fault(lanes.trailing_zeros() as usize, crate::FaultKind::Divergence, &cause)),
    });
    together(decoder.pc().to_string(), None, None, finish)
}

/// Orders the lanes' earlier accesses before their later ones.
pub fn order_memory(context: &mut Context, lanes: u32) {
    if let Some(now) = context.tick() {
        context.warp.order.meet(lanes, context.warp.alive, now);
    }
}

/// The last operand, which is the mask of the lanes that take part.
fn take_members(decoder: &mut Decoder) -> Decoded<Slot> {
    if !decoder.flag("sync") {
        return Err(decoder.unsupported());
    }
    let members = decoder.source(decoder.operand_count().saturating_sub(1), Type::U32)?;
    decoder.narrow(members)
}

pub fn shuffle(decoder: &mut Decoder) -> Decoded<Action> {
    let members = take_members(decoder)?;
    let mode = decoder.one_of(&["up", "down", "bfly", "idx"]);
    decoder.ignore(&["b32"]);
    let (target, in_range) = decoder.destination_pair(Type::U32)?;
    let [value, offset, bounds] = decoder.sources([Type::U32; 3])?;
    let [target, value, offset, bounds] = [target, value, offset, bounds].map(|slot| decoder.narrow(slot));
    let shuffle = Shuffle { target: target?, in_range, value: value?, offset: offset?, bounds: bounds?, members };
    let key = decoder.instruction.name.clone();
    Ok(match mode {
        Some("up") => shuffle.action(key, |lane, offset, _, limit| (lane - offset, lane - offset >= limit)),
        Some("down") => shuffle.action(key, |lane, offset, _, limit| (lane + offset, lane + offset <= limit)),
        Some("bfly") => shuffle.action(key, |lane, offset, _, limit| (lane ^ offset, lane ^ offset <= limit)),
        _ => shuffle.action(key, |lane, offset, segment, limit| {
            let source = lane & segment | offset & !segment;
            (source, source <= limit)
        }),
    })
}

/// From the lane, the offset, the segment's mask and the limit: a lane, and whether that is in range.
trait SourceLane: Fn(i32, i32, i32, i32) -> (i32, bool) + Copy + Send + Sync + 'static {}
impl<F: Fn(i32, i32, i32, i32) -> (i32, bool) + Copy + Send + Sync + 'static> SourceLane for F {}

#[derive(Clone, Copy)]
struct Shuffle {
    target: Slot,
    in_range: Option<Slot>,
    value: Slot,
    offset: Slot,
    bounds: Slot,
    members: Slot,
}

impl Shuffle {
    /// `fetch` takes a lane and the lane that it reads. Returns those lanes, modulo 32.
    #[inline(always)]
    fn run(
        self,
        registers: &mut Registers,
        lanes: u32,
        source: impl SourceLane,
        fetch: impl Fn(usize, usize) -> u32,
    ) -> [i32; 32] {
        let offsets = registers.row::<i32>(self.offset);
        let bounds = registers.row::<i32>(self.bounds);
        // Negative where it is out of range, and the lane keeps its own value.
        let sources = for_all_lanes(
            #[inline(always)]
            |lane| {
                let (lane, offset, segment, clamp) =
                    (lane as i32, offsets[lane] & 31, bounds[lane] >> 8 & 31, bounds[lane] & 31);
                let (source, is_valid) = source(lane, offset, segment, lane & segment | clamp & !segment);
                if is_valid { source } else { lane - 32 }
            },
        );
        registers.write(self.target, lanes, for_all_lanes(|lane| fetch(lane, sources[lane] as usize % 32)));
        if let Some(slot) = self.in_range {
            registers.write_mask(slot, lanes, mask_where(|lane| sources[lane] >= 0));
        }
        sources
    }

    fn pass_taints(self, context: &mut Context, lanes: u32, sources: &[i32; 32]) {
        for lane in each_lane(lanes) {
            let from = sources[lane] as usize % 32;
            let Exchange { taints, members, present, .. } = &context.warp.exchange;
            let taint = match (present & members[lane]) >> from & 1 {
                0 => context.new_origin(lane, Source::AbsentLane(from)),
                _ => taints[from],
            };
            let steering = context.warp.poison.get(self.offset, lane).spread(u8::MAX);
            context.set_taint(self.target, lane, taint.union(steering));
        }
        self.in_range.inspect(|&slot| context.warp.poison.clean(slot, lanes));
    }

    fn action(self, key: String, source: impl SourceLane) -> Action {
        let finish: Effect = Box::new(move |context, lanes| {
            let Exchange { values, members, present, .. } = &context.warp.exchange;
            // A lane that takes no part gives an undefined value. All ones is a NaN, which shows if it is used.
            let fetch = |lane: usize, from| {
                if (present & members[lane]) >> from & 1 != 0 { values[from] as u32 } else { u32::MAX }
            };
            let sources = self.run(&mut context.warp.registers, lanes, source, fetch);
            if context.grid.is_checked {
                self.pass_taints(context, lanes, &sources);
            }
            Ok(())
        });
        let shortcut = vector_compute(
            #[inline(always)]
            move |registers, _| {
                let values = *registers.row::<u32>(self.value);
                self.run(registers, ALL_LANES, source, |_, from: usize| values[from]);
            },
        );
        let Action::Compute(shortcut) = shortcut else { unreachable!("it was made as one") };
        let members = Some(self.members);
        let value = Some(self.value);
        let shortcut = Some(shortcut);
        Action::Collective(Box::new(Collective { key, members, value, finish, shortcut }))
    }
}

/// From a lane, its fellow members and their values, a result and a predicate.
type Summary = Box<dyn Fn(usize, u32, &[u64; 32]) -> (u64, bool) + Send + Sync>;

/// Votes, matches, reductions and elections.
pub fn gather(decoder: &mut Decoder) -> Decoded<Action> {
    let opcode = decoder.instruction.opcode;
    let members = take_members(decoder)?;
    let mode = decoder.one_of(&["all", "any", "uni", "ballot", "add", "min", "max", "and", "or", "xor"]);
    let kind = if opcode == Opcode::Elect { Type::U32 } else { decoder.kind()? };
    let equal = |members: u32, values: &[u64; 32], value: u64| members & mask_where(|lane| values[lane] == value);
    let fold = |combine: fn(i128, i128) -> i128| -> Summary {
        Box::new(move |_, members, values| {
            (each_lane(members).map(|lane| kind.integer(values[lane])).reduce(combine).unwrap_or(0) as u64, false)
        })
    };
    let summary: Summary =
        match (opcode, mode.unwrap_or_default()) {
            (Opcode::Vote, "ballot") => Box::new(move |_, members, values| (equal(members, values, 1).into(), false)),
            (Opcode::Vote, "all") => {
                Box::new(move |_, members, values| ((equal(members, values, 1) == members).into(), false))
            }
            (Opcode::Vote, "any") => {
                Box::new(move |_, members, values| ((equal(members, values, 1) != 0).into(), false))
            }
            (Opcode::Vote, "uni") => {
                Box::new(move |lane, members, values| ((equal(members, values, values[lane]) == members).into(), false))
            }
            (Opcode::Match, "any") => {
                Box::new(move |lane, members, values| (equal(members, values, values[lane]).into(), false))
            }
            (Opcode::Match, "all") => Box::new(move |lane, members, values| {
                if equal(members, values, values[lane]) == members { (members.into(), true) } else { (0, false) }
            }),
            (Opcode::Elect, "") => Box::new(|lane, members, _| {
                (members.trailing_zeros().into(), lane == members.trailing_zeros() as usize)
            }),
            _ if opcode != Opcode::Redux || kind.is_float() => return Err(decoder.unsupported()),
            (_, "add") => fold(|a, b| a + b),
            (_, "min") => fold(i128::min),
            (_, "max") => fold(i128::max),
            (_, "and") => fold(|a, b| a & b),
            (_, "or") => fold(|a, b| a | b),
            (_, "xor") => fold(|a, b| a ^ b),
            _ => return Err(decoder.unsupported()),
        };
    let (target, second) = decoder.destination_pair(if kind == Type::Pred { kind } else { Type::U32 })?;
    let value = (opcode != Opcode::Elect)
        .then(|| decoder.source(1, if opcode == Opcode::Vote { Type::Pred } else { kind }))
        .transpose()?;
    let is_ballot = mode == Some("ballot");
    let depends_on_lane = matches!(opcode, Opcode::Match | Opcode::Elect);
    let finish = effect(move |context, lanes| {
        let registers = &mut context.warp.registers;
        let exchange = &context.warp.exchange;
        let mut last = None;
        for lane in each_lane(lanes) {
            let members = exchange.members[lane] & exchange.present;
            let known = last.filter(|&(same, _)| same == members && !depends_on_lane).map(|(_, result)| result);
            let (result, holds) = known.unwrap_or_else(|| summary(lane, members, &exchange.values));
            last = Some((members, (result, holds)));
            registers.set(target, lane, result);
            second.inspect(|&slot| registers.set(slot, lane, holds.into()));
        }
        for lane in each_lane(if context.warp.is_poisoned { lanes } else { 0 }) {
            let exchange = &context.warp.exchange;
            let members = if value.is_some() { exchange.members[lane] & exchange.present } else { 0 };
            // A ballot's bits stand for lanes, so a lane spoils only its own byte.
            let of =
                |member: usize| exchange.taints[member].spread(if is_ballot { 1 << (member / 8) } else { u8::MAX });
            let taint = each_lane(members).map(of).fold(Taint::default(), Taint::union);
            [Some(target), second].into_iter().flatten().for_each(|slot| context.set_taint(slot, lane, taint));
        }
        Ok(())
    });
    Ok(together(decoder.instruction.name.clone(), Some(members), value, finish))
}

pub fn barrier(decoder: &mut Decoder) -> Decoded<Action> {
    if decoder.flag("warp") {
        let finish = effect(|context, mut lanes| {
            while lanes != 0 {
                let exchange = &context.warp.exchange;
                let members = exchange.members[lanes.trailing_zeros() as usize] & exchange.present;
                order_memory(context, members);
                lanes &= !members;
            }
            Ok(())
        });
        return Ok(together(decoder.instruction.name.clone(), Some(take_members(decoder)?), None, finish));
    }
    let is_aligned = decoder.flag("aligned") || decoder.instruction.opcode == Opcode::Bar;
    let mode = decoder.one_of(&["sync", "arrive", "wait", "red"]).ok_or_else(|| decoder.unsupported())?;
    if decoder.flag("cluster") {
        let orders_memory = !decoder.flag("relaxed");
        let waits = mode == "wait";
        take_ordering(decoder);
        let finish = effect(move |context, _| {
            if waits {
                context.wait_at_cluster_barrier()
            } else {
                context.arrive_at_cluster_barrier(orders_memory)
            }
            Ok(())
        });
        return Ok(together(decoder.instruction.name.clone(), None, None, finish));
    }
    decoder.ignore(&["cta"]);
    let mut numbers = 0..decoder.operand_count();
    let mut reduction = None;
    let mut vote = None;
    if mode == "red" {
        let (how, kind) = match decoder.one_of(&["popc", "and", "or"]) {
            Some("popc") => (Reduction::Count, decoder.kind()?),
            Some("and") => (Reduction::All, decoder.kind()?),
            _ => (Reduction::Any, decoder.kind()?),
        };
        numbers = 1..numbers.end.saturating_sub(1);
        (reduction, vote) = (Some((how, decoder.destination(kind)?)), Some(decoder.source(numbers.end, Type::Pred)?));
    }
    let number = decoder.source(numbers.start, Type::U32)?;
    let threads = (numbers.len() > 1).then(|| decoder.source(numbers.start + 1, Type::U32)).transpose()?;
    let waits = mode != "arrive";
    let finish = effect(move |context, lanes| {
        let value = |slot| context.warp.registers.get(slot, lanes.trailing_zeros() as usize) as u32;
        let request =
            Request { barrier: value(number) as usize, threads: threads.map(value), waits, is_aligned, reduction };
        context.arrive_at_barrier(request, lanes)
    });
    Ok(together("barrier".into(), None, vote, finish))
}
