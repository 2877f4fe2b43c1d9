//! Finds the accesses to shared memory that ptxas merges into one vector access. Counters follow the machine code.
//!
//! It merges neighbours from one base register in one basic block, where it can prove the base aligned.

use std::collections::HashMap;

use super::flow::BasicBlock;
use crate::ptx::{Class, Declared, Function, Instruction, Opcode, Operand, Type, Unit, Variable};

/// The widest access has 2⁴ bytes.
const MOST_ZEROS: u32 = 4;

struct Alignments<'a, Offsets> {
    unit: &'a Unit,
    function: &'a Function,
    offset_of: Offsets,
    /// By register, how many low bits are zero on every path. One that is absent has not been lowered yet.
    zeros: HashMap<u32, u32>,
}

impl<Offsets: Fn(&Variable) -> Option<u64>> Alignments<'_, Offsets> {
    fn of(&self, instruction: &Instruction, operand: &Operand) -> u32 {
        let of_variable = |variable| (self.offset_of)(variable).map_or(0, u64::trailing_zeros);
        let zeros = match operand {
            Operand::Integer(value) => value.trailing_zeros(),
            Operand::Offset(base, offset) => self.of(instruction, base).min(offset.trailing_zeros()),
            Operand::Name(name) => match self.function.find(instruction.scope, name) {
                Some(Declared::Register { id, .. }) => self.zeros.get(&id).copied().unwrap_or(MOST_ZEROS),
                Some(Declared::Variable(index)) => of_variable(&self.function.variables[index]),
                _ => self.unit.variables.iter().find(|variable| variable.name == *name).map_or(0, of_variable),
            },
            _ => 0,
        };
        zeros.min(MOST_ZEROS)
    }

    fn of_result(&self, instruction: &Instruction) -> u32 {
        let of = |operand| self.of(instruction, operand);
        match (instruction.opcode, instruction.sources()) {
            _ if instruction.has("hi") || instruction.types().any(Type::is_float) => 0,
            (Opcode::Mov | Opcode::Cvt | Opcode::Cvta, [a]) => of(a),
            (Opcode::Add | Opcode::Sub | Opcode::Or | Opcode::Xor | Opcode::Selp, [a, b, ..]) => of(a).min(of(b)),
            (Opcode::And, [a, b]) => of(a).max(of(b)),
            (Opcode::Mul, [a, b]) => of(a) + of(b),
            (Opcode::Mad, [a, b, c]) => (of(a) + of(b)).min(of(c)),
            (Opcode::Shl, [a, Operand::Integer(count)]) => of(a) + (*count).min(MOST_ZEROS.into()) as u32,
            _ => 0,
        }
    }

    fn settle(&mut self) {
        let mut has_changed = true;
        while std::mem::take(&mut has_changed) {
            for instruction in &self.function.instructions {
                let zeros = self.of_result(instruction).min(MOST_ZEROS);
                let mut lower = |name: &str| {
                    if let Some(Declared::Register { id, .. }) = self.function.find(instruction.scope, name) {
                        let known = self.zeros.entry(id).or_insert(MOST_ZEROS);
                        has_changed |= zeros < *known;
                        *known = zeros.min(*known);
                    }
                };
                instruction.destination().inspect(|destination| destination.visit_names(&mut lower));
            }
        }
    }
}

struct Candidate<'a> {
    index: usize,
    base: &'a Operand,
    offset: u64,
    bytes: u64,
    zeros: u32,
}

fn is_mergeable(instruction: &Instruction) -> bool {
    matches!(instruction.opcode, Opcode::Ld | Opcode::St)
        && instruction.guard.is_none()
        && instruction.modifiers().all(|name| ["shared", "v2"].contains(&name) || Type::named(name).is_some())
        && instruction.has("shared")
}

/// Each instruction whose access changes, by its index, with the bytes that it now has: 0 for all but one of a group.
pub fn merged_accesses(
    unit: &Unit,
    function: &Function,
    blocks: &[BasicBlock],
    offset_of: impl Fn(&Variable) -> Option<u64>,
) -> Vec<(usize, u32)> {
    let mut merged = Vec::new();
    if !function.instructions.iter().any(is_mergeable) {
        return merged;
    }
    let mut alignments = Alignments { unit, function, offset_of, zeros: HashMap::new() };
    alignments.settle();
    for block in blocks {
        let mut group = Vec::new();
        let mut opcode = Opcode::Ld;
        for (index, instruction) in block.instructions.clone().zip(&function.instructions[block.instructions.clone()]) {
            let class = instruction.opcode.class();
            let touches_shared =
                matches!(class, Class::Load | Class::Store | Class::Atomic) && instruction.has("shared");
            let is_rebased = group.iter().any(|known: &Candidate| Some(known.base) == instruction.destination());
            if matches!(class, Class::Barrier | Class::Fence)
                || is_rebased
                || (touches_shared && instruction.opcode != opcode)
            {
                merge(std::mem::take(&mut group), &mut merged);
            }
            let address = instruction.operands.iter().find_map(|operand| match operand {
                Operand::Address(parts) if is_mergeable(instruction) => parts.first(),
                _ => None,
            });
            if let (Some((base, offset)), Some(kind)) = (address.map(Operand::split_offset), instruction.types().next())
            {
                opcode = instruction.opcode;
                let bytes = u64::from(kind.bytes()) << u32::from(instruction.has("v2"));
                group.push(Candidate { index, base, offset, bytes, zeros: alignments.of(instruction, base) });
            }
        }
        merge(group, &mut merged);
    }
    merged
}

fn merge(mut group: Vec<Candidate>, merged: &mut Vec<(usize, u32)>) {
    for width in [16, 8] {
        let mut place = 0;
        while let Some(&Candidate { base, offset, bytes, zeros, .. }) = group.get(place) {
            let at =
                |offset| group.iter().find(|other| (other.base, other.offset, other.bytes) == (base, offset, bytes));
            let may_lead = (4..width).contains(&bytes) && 1 << zeros >= width && offset % width == 0;
            let members = (0..width / bytes).map(|part| Some(at(offset.wrapping_add(part * bytes))?.index));
            match may_lead.then(|| members.collect::<Option<Vec<_>>>()).flatten() {
                Some(members) => {
                    merged.extend(members.iter().zip([width as u32, 0, 0, 0]).map(|(&index, bytes)| (index, bytes)));
                    place -= group[..place].iter().filter(|earlier| members.contains(&earlier.index)).count();
                    group.retain(|candidate| !members.contains(&candidate.index));
                }
                None => place += 1,
            }
        }
    }
}
