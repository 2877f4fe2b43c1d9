//! Resolves one instruction's modifiers and operands, for the modules that give it its meaning.

use super::{
    address_space::{ARGUMENTS, RESERVED_SHARED_BYTES, function_address},
    instructions,
    link::{Layout, Linker},
    poisoning::{Flow, Rule},
    program::{Operation, SharedExtent, effect},
    registers::{Slot, Width},
    special::Special,
};
use crate::{
    Fault, FaultKind,
    checks::{Access, Cache, Engine, Provenance, Site},
    ptx::{Class, Declared, Instruction, Opcode, Operand, Space, Type, Variable, malformed},
};

pub type Decoded<T> = Result<T, Fault>;

pub struct Decoder<'d, 'a> {
    pub linker: &'d mut Linker<'a>,
    pub layout: &'d Layout<'a>,
    pub instruction: &'a Instruction,
    /// Those not taken yet. If any is left at the end, the instruction is refused.
    modifiers: Vec<&'a str>,
    /// The registers that have been resolved so far.
    pub flow: Flow,
}

/// A value that is a slot's plus a constant.
#[derive(Clone, Copy)]
pub struct Sum {
    pub base: Slot,
    pub offset: u64,
}

impl<'d, 'a> Decoder<'d, 'a> {
    /// An instruction that the emulator lacks is a fault only once it is reached.
    pub fn decode(
        linker: &'d mut Linker<'a>,
        layout: &'d Layout<'a>,
        instruction: &'a Instruction,
    ) -> Decoded<(Operation, Flow)> {
        let mut decoder =
            Self { linker, layout, instruction, modifiers: instruction.modifiers().collect(), flow: Flow::default() };
        let guard = instruction.guard.as_ref().map(|guard| decoder.value(guard, Type::Pred)).transpose()?;
        decoder.flow = Flow::default();
        let action = instructions::decode(&mut decoder)
            .and_then(|action| if decoder.modifiers.is_empty() { Ok(action) } else { Err(decoder.unsupported()) });
        let action = match action {
            Err(Fault { kind: kind @ FaultKind::Unsupported, message, .. }) => {
                effect(move |context, lanes| Err(context.fault(lanes.trailing_zeros() as usize, kind, &message)))
            }
            other => other?,
        };
        Ok((Operation { guard, action }, Flow { rule: rule_of(instruction), ..decoder.flow }))
    }

    pub fn unsupported(&self) -> Fault {
        self.lacking(&format!("the instruction `{}`", self.instruction.name))
    }

    pub fn lacking(&self, what: &str) -> Fault {
        Fault::new(FaultKind::Unsupported, format!("the emulator lacks {what}"))
    }

    pub fn malformed(&self, cause: &str) -> Fault {
        malformed(self.instruction.ptx_line, format!("`{}` {cause}", self.instruction.name))
    }

    pub fn pc(&self) -> usize {
        self.linker.program.operations.len()
    }

    /// Takes the first modifier that `meaning` knows.
    pub fn take<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, found) =
            self.modifiers.iter().enumerate().find_map(|(index, name)| Some((index, meaning(name)?)))?;
        self.modifiers.remove(index);
        Some(found)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.take(|name| names.contains(&name).then_some(name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Drops modifiers that change nothing here.
    pub fn ignore(&mut self, names: &[&str]) {
        self.modifiers.retain(|name| !names.contains(name));
    }

    pub fn ignore_all(&mut self) {
        self.modifiers.clear();
    }

    pub fn required<T>(&mut self, meaning: impl Fn(&'a str) -> Option<T>) -> Decoded<T> {
        self.take(meaning).ok_or_else(|| self.unsupported())
    }

    /// The next of its types.
    pub fn kind(&mut self) -> Decoded<Type> {
        self.required(|name| Type::named(name).filter(|kind| kind.bits() <= 64))
    }

    pub fn space(&mut self) -> Space {
        self.take(Space::named).unwrap_or(Space::Generic)
    }

    pub fn operand(&self, index: usize) -> Decoded<&'a Operand> {
        self.instruction.operands.get(index).ok_or_else(|| self.malformed("has too few operands"))
    }

    pub fn operand_count(&self) -> usize {
        self.instruction.operands.len()
    }

    pub fn literal(&self, index: usize) -> Decoded<u64> {
        self.operand(index)?.literal(Type::U64).ok_or_else(|| self.malformed("needs a number"))
    }

    /// A slot that holds this number.
    pub fn number(&mut self, kind: Type, bits: u64) -> Slot {
        self.linker.constant(Width::of(kind.bits()), bits)
    }

    pub fn source(&mut self, index: usize, kind: Type) -> Decoded<Slot> {
        self.value(self.operand(index)?, kind)
    }

    /// The operands after the destination.
    pub fn sources<const N: usize>(&mut self, kinds: [Type; N]) -> Decoded<[Slot; N]> {
        let mut slots = [self.linker.carry; N];
        for (index, (slot, kind)) in slots.iter_mut().zip(kinds).enumerate() {
            *slot = self.source(index + 1, kind)?;
        }
        Ok(slots)
    }

    pub fn destination(&mut self, kind: Type) -> Decoded<Slot> {
        self.target(self.operand(0)?, kind)
    }

    /// The destinations `a|b`, of which the second is a predicate and may be absent.
    pub fn destination_pair(&mut self, kind: Type) -> Decoded<(Slot, Option<Slot>)> {
        let Operand::Pair(pair) = self.operand(0)? else { return Ok((self.destination(kind)?, None)) };
        Ok((self.target(&pair[0], kind)?, Some(self.target(&pair[1], Type::Pred)?)))
    }

    fn elements(&self, index: usize, count: usize) -> Decoded<&'a [Operand]> {
        let operand = self.operand(index)?;
        let elements = if let Operand::Vector(elements) = operand { elements } else { std::slice::from_ref(operand) };
        if elements.len() == count { Ok(elements) } else { Err(self.malformed(&format!("needs {count} elements"))) }
    }

    pub fn source_vector(&mut self, index: usize, count: usize, kind: Type) -> Decoded<Vec<Slot>> {
        self.elements(index, count)?.iter().map(|element| self.value(element, kind)).collect()
    }

    pub fn destination_vector(&mut self, count: usize, kind: Type) -> Decoded<Vec<Slot>> {
        self.elements(0, count)?.iter().map(|element| self.target(element, kind)).collect()
    }

    pub fn register(&self, name: &str) -> Option<Slot> {
        let Declared::Register { id, .. } = self.layout.function.find(self.instruction.scope, name)? else {
            return None;
        };
        self.layout.slot_of.get(&id).copied()
    }

    /// A register may be wider than the type, and no narrower.
    fn fitting(&self, slot: Slot, kind: Type) -> Decoded<Slot> {
        let wanted = Width::of(kind.bits());
        let fits = slot.width == wanted || (slot.width, wanted) == (Width::Wide, Width::Narrow);
        if fits { Ok(slot) } else { Err(self.malformed("has a register of the wrong type")) }
    }

    pub fn narrow(&self, slot: Slot) -> Decoded<Slot> {
        if slot.width == Width::Narrow { Ok(slot) } else { Err(self.malformed("needs 32-bit registers")) }
    }

    fn target(&mut self, operand: &Operand, kind: Type) -> Decoded<Slot> {
        self.resolve_target(operand, kind).inspect(|&slot| self.flow.targets.push(slot))
    }

    pub fn value(&mut self, operand: &Operand, kind: Type) -> Decoded<Slot> {
        self.resolve_value(operand, kind).inspect(|&slot| self.flow.sources.push(slot))
    }

    fn resolve_target(&mut self, operand: &Operand, kind: Type) -> Decoded<Slot> {
        match operand {
            Operand::Sink => Ok(self.linker.program.new_slot(Width::of(kind.bits()))),
            Operand::Vector(only) if only.len() == 1 => self.resolve_target(&only[0], kind),
            Operand::Name(name) if let Some(slot) = self.register(name) => self.fitting(slot, kind),
            _ => Err(self.malformed("needs a declared register for its result")),
        }
    }

    fn resolve_value(&mut self, operand: &Operand, kind: Type) -> Decoded<Slot> {
        let width = Width::of(kind.bits());
        match operand {
            Operand::Not(inner) if kind == Type::Pred => {
                let slot = self.resolve_value(inner, kind)?;
                let width = if slot.width == Width::Predicate { Width::NegatedPredicate } else { Width::Predicate };
                Ok(Slot { width, ..slot })
            }
            Operand::Vector(only) | Operand::List(only) if only.len() == 1 => self.resolve_value(&only[0], kind),
            Operand::Sink => Ok(self.linker.constant(width, 0)),
            Operand::Name(name) if let Some(slot) = self.register(name) => self.fitting(slot, kind),
            Operand::Name(name) if let Some(special) = Special::named(name) => {
                let program = &mut self.linker.program;
                let known = program.specials.iter().find(|(slot, known)| (slot.width, *known) == (width, special));
                Ok(known
                    .copied()
                    .unwrap_or_else(|| {
                        let slot = program.new_slot(width);
                        *program.specials.push_mut((slot, special))
                    })
                    .0)
            }
            Operand::Integer(value) if kind == Type::Pred => Ok(self.linker.constant(width, (*value != 0).into())),
            _ if let Some(bits) = operand.literal(kind) => Ok(self.linker.constant(width, bits)),
            _ => match self.resolve_sum(operand)? {
                Sum { base, offset } if base == self.linker.constant(Width::Wide, 0) => {
                    Ok(self.linker.constant(width, offset))
                }
                _ => Err(self.unsupported()),
            },
        }
    }

    /// The function's variable of this name, with its index.
    pub fn own_variable(&self, name: &str) -> Option<(usize, &'a Variable)> {
        let function = self.layout.function;
        let Declared::Variable(index) = function.find(self.instruction.scope, name)? else { return None };
        Some((index, &function.variables[index]))
    }

    /// Whether the variable lies in the frame, as every function's parameters but a kernel's do.
    pub fn is_in_frame(&self, operand: &Operand) -> bool {
        let (Operand::Name(name), function) = (operand.split_offset().0, self.layout.function) else { return false };
        self.own_variable(name).is_some_and(|(index, variable)| {
            variable.space != Space::Shared && !(function.is_kernel && function.parameters.contains(&index))
        })
    }

    /// A register, a number or a symbol's address in its own state space, with any offset.
    pub fn sum(&mut self, operand: &Operand) -> Decoded<Sum> {
        self.resolve_sum(operand).inspect(|sum| self.flow.sources.push(sum.base))
    }

    /// The same, for one that is used as an address.
    pub fn address(&mut self, operand: &Operand) -> Decoded<Sum> {
        self.resolve_sum(operand).inspect(|sum| self.flow.addresses.push(sum.base))
    }

    fn resolve_sum(&mut self, operand: &Operand) -> Decoded<Sum> {
        let (base, offset) = operand.split_offset();
        let address = match base {
            Operand::Integer(address) => *address,
            Operand::Name(name) if let Some(slot) = self.register(name) => {
                return Ok(Sum { base: self.fitting(slot, Type::U32)?, offset });
            }
            Operand::Name(name) => self.symbol(name)?,
            _ => return Err(self.malformed("has an operand of the wrong kind")),
        };
        let base = if self.is_in_frame(base) { self.layout.frame } else { self.linker.constant(Width::Wide, 0) };
        Ok(Sum { base, offset: address.wrapping_add(offset) })
    }

    fn symbol(&mut self, name: &str) -> Decoded<u64> {
        let image = self.linker.image;
        if let Some((index, variable)) = self.own_variable(name) {
            let start = self.layout.places[index].start.into();
            return match variable.space {
                Space::Shared => self.linker.shared_variable(variable),
                _ if self.is_in_frame(&Operand::Name(name.into())) => Ok(start),
                _ => Ok(ARGUMENTS + start),
            };
        }
        if let Some(range) = image.addresses.get(name) {
            return Ok(range.start);
        }
        if let Some(&function) = image.functions.get(name) {
            return Ok(function_address(function));
        }
        if let Some(variable) = image.unit.variables.iter().find(|variable| variable.name == name) {
            return self.linker.shared_variable(variable);
        }
        let mut reserved = || self.linker.shared_array("the driver's shared memory".into(), SharedExtent::Reserved);
        match name.strip_prefix("%reserved_smem_offset_") {
            Some("begin" | "0" | "1") => reserved(),
            Some("end" | "cap") => Ok(reserved()? + u64::from(RESERVED_SHARED_BYTES)),
            _ if name.starts_with("%pm") || name.ends_with("_size") => Err(self.lacking(&format!("`{name}`"))),
            _ => Err(self.malformed(&format!("names `{name}`, which is not declared"))),
        }
    }

    /// The operand `[a+8]`.
    pub fn address_operand(&self, index: usize) -> Decoded<&'a Operand> {
        match self.operand(index)? {
            Operand::Address(parts) if parts.len() == 1 => Ok(&parts[0]),
            _ => Err(self.malformed("needs an address in brackets")),
        }
    }

    /// A plain access through the address at this index.
    pub fn site(&mut self, index: usize, space: Space, access: Access, bytes: u32) -> Decoded<(Sum, Site)> {
        let operand = self.address_operand(index)?;
        let space = match space {
            Space::Parameter if self.is_in_frame(operand) || !self.layout.function.is_kernel => Space::Local,
            Space::Generic if self.is_in_frame(operand) => Space::Local,
            other => other,
        };
        let provenance = self.layout.provenances.of(self.layout.function, self.instruction, operand);
        Ok((self.address(operand)?, Site { provenance, ..self.plain_site(space, access, bytes) }))
    }

    /// One whose address may have come from anywhere.
    pub fn plain_site(&self, space: Space, access: Access, bytes: u32) -> Site {
        Site {
            pc: self.pc(),
            space,
            access,
            bytes,
            scope: None,
            is_volatile: false,
            cache: Cache::Local,
            engine: Engine::Lanes,
            provenance: Provenance::UNKNOWN,
        }
    }

    /// Returns the index that names the site at run time.
    pub fn add_site(&mut self, site: Site) -> usize {
        self.linker.program.sites.push(site);
        self.linker.program.sites.len() - 1
    }
}

/// How poison passes through an instruction.
fn rule_of(instruction: &Instruction) -> Rule {
    let is_packed = |kind| matches!(kind, Type::F16x2 | Type::Bf16x2);
    let result = instruction.types().next();
    match instruction.opcode {
        Opcode::Mov => Rule::Copies,
        Opcode::And | Opcode::Or | Opcode::Not | Opcode::Selp | Opcode::Prmt | Opcode::Shf | Opcode::Bfi => {
            Rule::Moves { data: 2 }
        }
        Opcode::Shl | Opcode::Shr | Opcode::Bfe => Rule::Moves { data: 1 },
        Opcode::Cvt if instruction.modifiers().all(|name| Type::named(name).is_some_and(|kind| !kind.is_float())) => {
            Rule::Moves { data: 1 }
        }
        Opcode::Cvt if result.is_some_and(is_packed) && instruction.sources().len() == 2 => Rule::Packs,
        Opcode::Wgmma => Rule::Product,
        Opcode::Activemask => Rule::Loads,
        opcode => match opcode.class() {
            Class::Arithmetic | Class::SpecialFunction if result.is_some_and(is_packed) => Rule::MixesHalves,
            Class::Load => Rule::Loads,
            Class::Store | Class::Atomic | Class::Warp | Class::Matrix => Rule::Own,
            Class::AsyncCopy | Class::Barrier | Class::Control | Class::Fence => Rule::Steers,
            _ => Rule::Mixes,
        },
    }
}
