//! Traces each address back to the kernel parameters that it may have been computed from.
//!
//! An allocator puts tensors side by side, so an overrun of one may land in the next. It is still a fault if the
//! address came from a pointer to the first.

use std::{collections::HashMap, ops::Range};

use crate::ptx::{Declared, Function, Instruction, Opcode, Operand, Type};

/// A set of 8-byte words of the parameters, by their places in a list of offsets.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Provenance(pub u64);

impl Provenance {
    /// It may have come from anywhere, as a pointer that was loaded from memory may.
    pub const UNKNOWN: Self = Self(1 << 63);

    /// Those of `pointers` that it must have come from; none if that is not known.
    pub fn among(self, pointers: Self) -> Option<Self> {
        Some(Self(self.0 & pointers.0)).filter(|found| found.0 != 0 && !self.meets(Self::UNKNOWN))
    }

    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

/// For each 64-bit register of a kernel, whatever path is taken. Of other functions' registers nothing is known.
#[derive(Default)]
pub struct Provenances(HashMap<u32, Provenance>);

fn wide_registers(function: &Function, instruction: &Instruction, operands: &[Operand]) -> Vec<u32> {
    let mut found = Vec::new();
    for operand in operands {
        operand.visit_names(&mut |name| match function.find(instruction.scope, name) {
            Some(Declared::Register { id, kind }) if kind.bits() == 64 && kind != Type::F64 => found.push(id),
            _ => {}
        });
    }
    found
}

impl Provenances {
    /// `places` has each parameter's place. The offsets of the words that are read are added to `offsets`.
    pub fn trace(function: &Function, places: &[Range<u32>], offsets: &mut Vec<usize>) -> Self {
        let mut known = HashMap::<u32, Provenance>::new();
        let mut flows = Vec::new();
        for instruction in &function.instructions {
            let results = instruction.destination().map(std::slice::from_ref).unwrap_or_default();
            let sources = instruction.sources();
            for (position, result) in wide_registers(function, instruction, results).into_iter().enumerate() {
                let is_register_or_number = |operand: &Operand| match operand {
                    Operand::Name(name) => {
                        matches!(function.find(instruction.scope, name), Some(Declared::Register { .. }))
                    }
                    other => matches!(other, Operand::Integer(_)),
                };
                let (own, inherited) = match instruction.opcode {
                    Opcode::Mov
                    | Opcode::Cvta
                    | Opcode::Add
                    | Opcode::Sub
                    | Opcode::Selp
                    | Opcode::And
                    | Opcode::Or
                    | Opcode::Min
                    | Opcode::Max
                        if sources.iter().all(is_register_or_number) =>
                    {
                        (Provenance::default(), sources)
                    }
                    Opcode::Mad => (Provenance::default(), sources.get(2..).unwrap_or_default()),
                    Opcode::Mul
                    | Opcode::Shl
                    | Opcode::Shr
                    | Opcode::Div
                    | Opcode::Rem
                    | Opcode::Neg
                    | Opcode::Not
                    | Opcode::Cvt => (Provenance::default(), &[][..]),
                    Opcode::Ld if let Some(offset) = parameter_offset(function, instruction, places) => {
                        (word_at(offset + 8 * position, offsets), &[][..])
                    }
                    _ => (Provenance::UNKNOWN, &[][..]),
                };
                known.entry(result).or_default().0 |= own.0;
                flows.extend(wide_registers(function, instruction, inherited).into_iter().map(|from| (from, result)));
            }
        }
        let mut has_grown = true;
        while std::mem::take(&mut has_grown) {
            for (from, to) in &flows {
                let added = known.get(from).copied().unwrap_or_default();
                let set = known.entry(*to).or_default();
                has_grown |= added.0 & !set.0 != 0;
                set.0 |= added.0;
            }
        }
        Self(known)
    }

    pub fn of(&self, function: &Function, instruction: &Instruction, address: &Operand) -> Provenance {
        let registers = wide_registers(function, instruction, std::slice::from_ref(address));
        registers.first().and_then(|id| self.0.get(id)).copied().unwrap_or(Provenance::UNKNOWN)
    }
}

/// Where a load reads the kernel's parameters, if it reads whole words of them by name.
fn parameter_offset(function: &Function, load: &Instruction, places: &[Range<u32>]) -> Option<usize> {
    let [Operand::Address(address)] = load.sources() else { return None };
    let (Operand::Name(name), offset) = address.first()?.split_offset() else { return None };
    let Declared::Variable(index) = function.find(load.scope, name)? else { return None };
    let is_word = function.parameters.contains(&index) && load.types().any(|kind| kind.bits() == 64);
    is_word.then_some(places[index].start as usize + usize::from(u16::try_from(offset).ok()?))
}

fn word_at(offset: usize, offsets: &mut Vec<usize>) -> Provenance {
    let index = offsets.iter().position(|&known| known == offset).unwrap_or(offsets.len());
    if index == 63 {
        return Provenance::UNKNOWN;
    }
    if index == offsets.len() {
        offsets.push(offset);
    }
    Provenance(1 << index)
}
