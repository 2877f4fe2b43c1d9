//! Gives registers their slots. Most of PTX's live for a few instructions, and share slots so as to stay in the cache.

use std::collections::HashMap;

use super::{
    flow::BasicBlock,
    program::Program,
    registers::{Slot, Width},
};
use crate::ptx::{Declared, Function, Instruction, Opcode, Operand};

impl Program {
    pub fn new_slot(&mut self, width: Width) -> Slot {
        let (used, size) = match width {
            Width::Predicate | Width::NegatedPredicate => (&mut self.predicates, 1),
            Width::Narrow => (&mut self.rows, 1),
            Width::Wide => (&mut self.rows, 2),
        };
        *used += size;
        Slot { index: (*used - size) as u32, width }
    }
}

/// One function's registers.
pub struct Assignment {
    /// By register id.
    pub slot_of: HashMap<u32, Slot>,
    pub slots: Vec<Slot>,
}

struct Lifetime {
    block: usize,
    last_use: usize,
    /// No value comes into its block from before.
    is_temporary: bool,
}

pub fn registers_in<'a>(
    function: &Function,
    instruction: &Instruction,
    operands: impl IntoIterator<Item = &'a Operand>,
) -> Vec<(u32, Width)> {
    let mut found = Vec::new();
    for operand in operands {
        operand.visit_names(&mut |name| {
            if let Some(Declared::Register { id, kind }) = function.find(instruction.scope, name) {
                found.push((id, Width::of(kind.bits())));
            }
        });
    }
    found
}

pub fn assign(function: &Function, blocks: &[BasicBlock], program: &mut Program) -> Assignment {
    let mut lifetimes: HashMap<u32, Lifetime> = HashMap::new();
    let mut mentions = Vec::new();
    let has_products = function.instructions.iter().any(|instruction| instruction.opcode == Opcode::Wgmma);
    for (block, BasicBlock { instructions, .. }) in blocks.iter().enumerate() {
        for instruction in &function.instructions[instructions.clone()] {
            let mut named = registers_in(function, instruction, instruction.sources().iter().chain(&instruction.guard));
            let read = named.len();
            named.extend(registers_in(function, instruction, instruction.destination()));
            for (position, &(id, _)) in named.iter().enumerate() {
                // What a `wgmma` has in flight is followed by its slot.
                let is_followed = has_products && matches!(instruction.opcode, Opcode::Wgmma | Opcode::Mov);
                let is_temporary = position >= read && instruction.guard.is_none();
                let lifetime = lifetimes.entry(id).or_insert(Lifetime { block, last_use: 0, is_temporary });
                lifetime.last_use = mentions.len();
                lifetime.is_temporary &= lifetime.block == block && !is_followed;
            }
            mentions.push(named);
        }
    }

    let mut assignment = Assignment { slot_of: HashMap::new(), slots: Vec::new() };
    let mut spare: HashMap<Width, Vec<Slot>> = HashMap::new();
    for (index, named) in mentions.iter().enumerate() {
        for &(id, width) in named {
            assignment.slot_of.entry(id).or_insert_with(|| {
                let reused = lifetimes[&id].is_temporary.then(|| spare.get_mut(&width)?.pop()).flatten();
                reused.unwrap_or_else(|| *assignment.slots.push_mut(program.new_slot(width)))
            });
        }
        // Only now, so that a result never shares a slot with another register of its instruction.
        for &(id, width) in named {
            if lifetimes.get(&id).is_some_and(|lifetime| lifetime.is_temporary && lifetime.last_use == index) {
                lifetimes.remove(&id);
                spare.entry(width).or_default().push(assignment.slot_of[&id]);
            }
        }
    }
    assignment
}
