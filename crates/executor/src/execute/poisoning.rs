//! Follows poison through a warp's registers, and finds where it is used: as an address, in a branch, or in a store
//! to global memory. A branch that only chooses between computations spoils their results instead.
//! A warp that holds none pays nothing.

use std::ops::Range;

use lltm_protocol::LINE_BYTES;

use super::{
    address_space::Class,
    context::Context,
    program::{Action, Compute, Program},
    registers::{Slot, Width},
    reports::Spot,
};
use crate::{
    checks::{Conflict, Taint},
    lanes::each_lane,
};

/// Past this, an operation's further origins are taken for its first.
const MOST_ORIGINS: usize = 60_000;

/// Where poison was made.
#[derive(Debug, Clone, Copy)]
pub struct Origin {
    pub pc: usize,
    pub block: [u32; 3],
    pub thread: u16,
    pub source: Source,
}

#[derive(Debug, Clone, Copy)]
pub enum Source {
    Unwritten {
        spot: Spot,
        may_be_padding: bool,
    },
    Race {
        spot: Spot,
        conflict: Conflict,
        value: u64,
    },
    /// A shuffle has read this lane.
    AbsentLane(usize),
    DivisionByZero,
}

/// The registers of one operation, and how its results follow from them.
#[derive(Default)]
pub struct Flow {
    pub sources: Vec<Slot>,
    pub addresses: Vec<Slot>,
    pub targets: Vec<Slot>,
    pub rule: Rule,
}

impl Flow {
    /// Whether its targets are all that it changes.
    fn only_computes(&self) -> bool {
        !matches!(self.rule, Rule::Own | Rule::Product | Rule::Steers) && !self.targets.is_empty()
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Rule {
    /// Any poisoned byte spoils the whole result.
    #[default]
    Mixes,
    /// The same within each half of 32 bits.
    MixesHalves,
    /// Two values become the halves of one, the first the upper.
    Packs,
    /// A `mov`.
    Copies,
    /// It moves or masks the bits of so many sources, as the rest say.
    Moves { data: usize },
    /// Its results come from memory.
    Loads,
    /// Its sources steer it, as a barrier's number does.
    Steers,
    /// The operation sees to its own results.
    Own,
    /// The same, for a `wgmma`.
    Product,
}

/// The taints of a warp's registers.
#[derive(Default)]
pub struct Poison {
    /// For each row and each predicate, the lanes that are poisoned. It is empty until one is.
    lanes: Vec<u32>,
    taints: Vec<[Taint; 32]>,
    choices: Vec<Choice>,
}

/// A lane is among operations that poison has chosen from. What any of them writes is poison at their end.
struct Choice {
    operations: Range<usize>,
    lane: usize,
    taint: Taint,
}

/// The operations from a branch to where its ways meet again, if they only load and compute, with no loop.
fn harmless_ways(program: &Program, branch: usize) -> Option<Range<usize>> {
    let mut end = branch + 1;
    let mut pc = branch;
    while pc < end {
        match program.operations.get(pc)?.action {
            Action::Branch(target) | Action::Jump(target) if target > pc => end = end.max(target),
            Action::Compute(_) if pc > branch => {}
            Action::Effect(_) if program.flows[pc].only_computes() => {}
            _ => return None,
        }
        pc += 1;
    }
    Some(branch + 1..end)
}

impl Poison {
    fn index(slot: Slot) -> usize {
        2 * slot.index as usize + usize::from(matches!(slot.width, Width::Predicate | Width::NegatedPredicate))
    }

    pub fn clear(&mut self) {
        self.lanes.clear();
        self.choices.clear();
    }

    #[inline]
    pub fn lanes_of(&self, slot: Slot) -> u32 {
        self.lanes.get(Self::index(slot)).copied().unwrap_or(0)
    }

    pub fn lanes_of_any(&self, slots: &[Slot]) -> u32 {
        slots.iter().fold(0, |lanes, &slot| lanes | self.lanes_of(slot))
    }

    pub fn get(&self, slot: Slot, lane: usize) -> Taint {
        if self.lanes_of(slot) >> lane & 1 != 0 { self.taints[Self::index(slot)][lane] } else { Taint::default() }
    }

    fn union_of(&self, slots: &[Slot], lane: usize) -> Taint {
        slots.iter().fold(Taint::default(), |taint, &slot| taint.union(self.get(slot, lane)))
    }

    #[inline]
    pub fn clean(&mut self, slot: Slot, lanes: u32) {
        if let Some(poisoned) = self.lanes.get_mut(Self::index(slot)) {
            *poisoned &= !lanes;
        }
    }
}

impl Context<'_, '_> {
    pub fn origin_here(&self, lane: usize, source: Source) -> Origin {
        let block = self.cluster.blocks[self.warp.rank].index;
        Origin { pc: self.pc, block, thread: self.warp.order.thread(lane), source }
    }

    /// The taint of a value that the present operation makes.
    pub fn new_origin(&mut self, lane: usize, source: Source) -> Taint {
        let origin = self.origin_here(lane, source);
        let origins = &mut self.cluster.origins;
        let is_alike = |known: &Origin| {
            known.pc == origin.pc && std::mem::discriminant(&known.source) == std::mem::discriminant(&source)
        };
        let known = origins.iter().take(if origins.len() < MOST_ORIGINS { 0 } else { usize::MAX }).position(is_alike);
        let index = known.unwrap_or_else(|| {
            origins.truncate(u16::MAX.into());
            origins.push(origin);
            origins.len() - 1
        });
        Taint { bytes: u8::MAX, is_verbatim: true, origin: index as u16 }
    }

    pub fn set_taint(&mut self, slot: Slot, lane: usize, taint: Taint) {
        let poison = &mut self.warp.poison;
        if taint.is_clean() {
            return poison.clean(slot, 1 << lane);
        }
        let index = Poison::index(slot);
        if poison.lanes.len() <= index {
            poison.lanes.resize(index + 1, 0);
            poison.taints.resize(poison.taints.len().max(index + 1), Default::default());
        }
        poison.lanes[index] |= 1 << lane;
        poison.taints[index][lane] = taint;
        self.warp.is_poisoned = true;
    }

    pub fn use_poison(&mut self, taint: Taint, usage: &str) {
        if !taint.is_clean() {
            self.note_use(self.cluster.origins[usize::from(taint.origin)], usage);
        }
    }

    /// For registers whose values must be proper ones.
    pub fn require_clean(&mut self, slots: &[Slot], lanes: u32, usage: &str) {
        if let Some(lane) = each_lane(self.warp.poison.lanes_of_any(slots) & lanes).next() {
            self.use_poison(self.warp.poison.union_of(slots, lane), usage);
        }
    }

    /// Gives memory the taint of at most 8 bytes that a lane has just stored at this generic address.
    ///
    /// Returns it if that is a use, which the caller must report.
    pub fn store_taint(&mut self, lane: usize, address: u64, taint: Taint) -> Taint {
        let region = (!taint.is_clean()).then(|| self.grid.space.region_holding(address, 1)).flatten();
        let Some(index) = region else { return Taint::default() };
        let owner = self.owner_of(index);
        let region = &self.grid.space.regions[index];
        let offset = address - region.start;
        let (definedness, start) = match region.class {
            Class::Shared { .. } => (&mut self.cluster.blocks[owner].definedness, region.host + offset),
            Class::Local => {
                (&mut self.warp.local_definedness, lane as u64 * u64::from(self.grid.space.stack_bytes) + offset)
            }
            Class::Global | Class::Arguments => {
                let source = self.cluster.origins[usize::from(taint.origin)].source;
                if !taint.is_verbatim || !matches!(source, Source::Unwritten { may_be_padding: true, .. }) {
                    return taint;
                }
                if let Some(allocation) = region.allocation.as_ref().filter(|found| !found.is_wholly_written()) {
                    allocation.unmark_line(address / LINE_BYTES, u128::from(taint.bytes) << (address % LINE_BYTES));
                }
                return Taint::default();
            }
        };
        each_lane(taint.bytes.into()).for_each(|byte| definedness.spoil(start + byte as u64, Some(taint)));
        Taint::default()
    }

    /// [`store_taint`](Self::store_taint) for each of an operation's lanes, addresses and taints.
    pub fn store_taints(&mut self, stored: impl IntoIterator<Item = (usize, u64, Taint)>) {
        let uses = stored.into_iter().map(|(lane, address, taint)| self.store_taint(lane, address, taint));
        let first = uses.fold(Taint::default(), Taint::union);
        self.use_poison(first, "is stored to global memory");
    }

    /// Comes before each operation of a warp that holds poison. `lanes` are those of `group` that its guard lets run.
    #[inline(never)]
    pub fn follow_poison(&mut self, group: u32, lanes: u32) {
        let program = &self.grid.kernel.program;
        let operation = &program.operations[self.pc];
        let flow = &program.flows[self.pc];
        if !self.warp.poison.choices.is_empty() {
            self.end_choices(group);
        }
        let undecided = operation.guard.map_or(0, |guard| self.warp.poison.lanes_of(guard) & group);
        if undecided != 0 && !flow.only_computes() {
            self.branch_on_poison(operation.guard.as_slice(), undecided);
        }
        self.require_clean(&flow.addresses, lanes & !undecided, "is used in an address");
        let poisoned = self.warp.poison.lanes_of_any(&flow.sources) & lanes;
        let mut clean = lanes;
        match (flow.rule, &operation.action) {
            (Rule::Own | Rule::Product, _) => return,
            (Rule::Steers, _) => self.require_clean(&flow.sources, lanes, "decides what the thread does"),
            (Rule::Loads, _) => {}
            _ if poisoned == 0 => {}
            (Rule::Copies, Action::Compute(run)) => {
                self.probe(flow, run, flow.sources.len(), poisoned);
                clean &= !poisoned;
            }
            (Rule::Moves { data }, Action::Compute(run)) => {
                self.probe(flow, run, data.min(flow.sources.len()), poisoned);
                clean &= !poisoned;
            }
            (rule, _) => {
                for lane in each_lane(poisoned) {
                    let taint = self.mixed(rule, &flow.sources, lane);
                    flow.targets.iter().for_each(|&target| self.set_taint(target, lane, taint));
                }
                clean &= !poisoned;
            }
        }
        flow.targets.iter().for_each(|&target| self.warp.poison.clean(target, clean));
        for (guard, lane) in
            operation.guard.iter().flat_map(|&guard| each_lane(undecided).map(move |lane| (guard, lane)))
        {
            let taint = self.warp.poison.get(guard, lane).spread(u8::MAX);
            flow.targets.iter().for_each(|&target| self.set_taint(target, lane, taint));
        }
    }

    fn branch_on_poison(&mut self, guard: &[Slot], lanes: u32) {
        let Some(operations) = harmless_ways(&self.grid.kernel.program, self.pc) else {
            return self.require_clean(guard, lanes, "decides a branch");
        };
        let poison = &mut self.warp.poison;
        for lane in each_lane(lanes) {
            let taint = poison.union_of(guard, lane).spread(u8::MAX);
            poison.choices.push(Choice { operations: operations.clone(), lane, taint });
        }
    }

    fn end_choices(&mut self, group: u32) {
        let pc = self.pc;
        let has_ended = |choice: &mut Choice| choice.operations.end == pc && group >> choice.lane & 1 != 0;
        let ended: Vec<Choice> = self.warp.poison.choices.extract_if(.., has_ended).collect();
        for Choice { operations, lane, taint } in ended {
            let targets = self.grid.kernel.program.flows[operations].iter().flat_map(|flow| &flow.targets);
            targets.for_each(|&target| self.set_taint(target, lane, taint));
        }
    }

    fn mixed(&self, rule: Rule, sources: &[Slot], lane: usize) -> Taint {
        let poison = &self.warp.poison;
        let all = poison.union_of(sources, lane);
        match (rule, sources) {
            (Rule::MixesHalves, _) => all.part(0, 2).spread(0b0011).union(all.part(2, 2).spread(0b1100)),
            (Rule::Packs, &[high, low]) => {
                poison.get(high, lane).spread(0b1100).union(poison.get(low, lane).spread(0b0011))
            }
            _ => all.spread(u8::MAX),
        }
    }

    /// Runs the operation with the poisoned bytes all zeros, and all ones. The bytes that differ are poisoned.
    fn probe(&mut self, flow: &Flow, run: &Compute, data: usize, lanes: u32) {
        let (moved, controls) = flow.sources.split_at(data);
        let poison = &self.warp.poison;
        let registers = &mut self.warp.registers;
        let places = |slots: &[Slot]| -> Vec<(Slot, usize)> {
            slots.iter().flat_map(|&slot| each_lane(lanes).map(move |lane| (slot, lane))).collect()
        };
        let mut sources = places(moved);
        sources.retain(|&(slot, lane)| !poison.get(slot, lane).is_clean() && slot.width != Width::NegatedPredicate);
        let targets = places(&flow.targets);
        let saved: Vec<_> =
            sources.iter().chain(&targets).map(|&(slot, lane)| (slot, lane, registers.get(slot, lane))).collect();
        let mut changes = vec![0; targets.len()];
        for fill in [0, u64::MAX] {
            for &(slot, lane, bits) in &saved[..sources.len()] {
                let bytes = poison.get(slot, lane).bytes;
                let mask = u64::from_le_bytes(std::array::from_fn(|byte| (bytes >> byte & 1).wrapping_neg()));
                registers.set(slot, lane, bits & !mask | fill & mask);
            }
            run(registers, lanes);
            changes.iter_mut().zip(&targets).for_each(|(change, &(slot, lane))| *change ^= registers.get(slot, lane));
            saved.iter().for_each(|&(slot, lane, bits)| registers.set(slot, lane, bits));
        }
        let taint = |(change, &(_, lane)): (&u64, &(Slot, usize))| {
            let bytes = change.to_le_bytes().iter().rev().fold(0, |mask, &byte| mask << 1 | u8::from(byte != 0));
            poison.union_of(controls, lane).spread(u8::MAX).union(Taint { bytes, ..poison.union_of(moved, lane) })
        };
        let taints: Vec<Taint> = changes.iter().zip(&targets).map(taint).collect();
        targets.into_iter().zip(taints).for_each(|((slot, lane), taint)| self.set_taint(slot, lane, taint));
    }
}
