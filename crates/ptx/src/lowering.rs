//! Rewrites PTX's rarer forms as its common ones: vectors of registers, parameters in registers, and private names.

use lltm_protocol::Fault;

use super::{
    Declared, Function, Instruction, Opcode, Operand, Scope, Space, Type, Variable,
    body::Cursor,
    malformed,
    parser::{Parser, declare},
};

/// Each costs a search for every operand.
const MOST_VECTORS: u32 = 1024;

/// It is passed in memory, like any other.
pub(super) struct RegisterParameter {
    pub name: String,
    pub kind: Type,
    pub is_result: bool,
}

impl RegisterParameter {
    /// No name in PTX has a space.
    pub fn memory(&self) -> String {
        format!("{} in memory", self.name)
    }
}

/// A load from a parameter, or a store to it.
fn transfer(opcode: Opcode, kind: Type, value: Operand, parameter: String, like: &Instruction) -> Instruction {
    let address = Operand::Address(vec![Operand::Name(parameter)]);
    Instruction {
        guard: like.guard.clone(),
        opcode,
        name: format!("{}.param.b{}", opcode.mnemonic(), kind.bits()),
        operands: if opcode == Opcode::Ld { vec![value, address] } else { vec![address, value] },
        ..*like
    }
}

impl Parser<'_> {
    /// Makes a name stand for one that nothing else in the unit has, until its scope ends.
    pub(super) fn private_name(&mut self, name: &str, depth: usize) -> String {
        let is_declared = |(known, alias, _): &&(usize, String, Operand)| *known == 0 && depth == 0 && alias == name;
        if let Some((.., Operand::Name(private))) = self.aliases.iter().find(is_declared) {
            return private.clone();
        }
        let private = format!("{name}${}${}", self.module, self.unit.variables.len());
        self.aliases.push((depth, name.into(), Operand::Name(private.clone())));
        private
    }

    /// Each element becomes a register, and the name stands for all of them.
    pub(super) fn declare_vectors(
        &mut self,
        scope: &mut Scope,
        cursor: &mut Cursor,
        (prefix, count): (&str, Option<u32>),
        kind: Type,
        length: usize,
    ) -> Result<(), Fault> {
        if count > Some(MOST_VECTORS) {
            return Err(malformed(self.lexer.line, format!("more than {MOST_VECTORS} vector registers are declared")));
        }
        let names: Vec<String> =
            count.map_or(vec![prefix.into()], |count| (0..count).map(|number| format!("{prefix}{number}")).collect());
        for name in names {
            let mut elements = Vec::new();
            for (axis, colour) in "xyzw".chars().zip("rgba".chars()).take(length) {
                let element = format!("{name}.{axis}");
                cursor.declare_register(scope, element.clone(), kind);
                self.aliases.push((cursor.depth, format!("{name}.{colour}"), Operand::Name(element.clone())));
                elements.push(Operand::Name(element));
            }
            self.aliases.push((cursor.depth, name, Operand::Vector(elements)));
        }
        Ok(())
    }

    fn blank(&self, cursor: &Cursor, guard: Option<Operand>) -> Instruction {
        let Cursor { scope, location, .. } = *cursor;
        Instruction {
            guard,
            opcode: Opcode::Unknown,
            name: String::new(),
            operands: Vec::new(),
            scope,
            location,
            ptx_line: self.lexer.line,
        }
    }

    pub(super) fn receive_register_parameters(&self, function: &mut Function, cursor: &mut Cursor) {
        for parameter @ RegisterParameter { name, kind, is_result } in &self.register_parameters {
            cursor.declare_register(&mut function.scopes[0], name.clone(), *kind);
            let load =
                transfer(Opcode::Ld, *kind, Operand::Name(name.clone()), parameter.memory(), &self.blank(cursor, None));
            function.instructions.extend((!is_result).then_some(load));
        }
    }

    pub(super) fn send_register_results(&self, function: &mut Function, cursor: &Cursor, guard: Option<Operand>) {
        let like = self.blank(cursor, guard);
        for result in self.register_parameters.iter().filter(|parameter| parameter.is_result) {
            let value = Operand::Name(result.name.clone());
            function.instructions.push(transfer(Opcode::St, result.kind, value, result.memory(), &like));
        }
    }

    /// Adds an instruction, or those that it stands for.
    pub(super) fn lower(&self, function: &mut Function, cursor: &Cursor, mut instruction: Instruction) {
        let is_whole_vector = instruction.has("b128") || instruction.has("v2") || instruction.has("v4");
        match (instruction.opcode, &instruction.operands[..]) {
            (Opcode::Ret, _) => self.send_register_results(function, cursor, instruction.guard.clone()),
            (Opcode::Call, _) => return lower_call(function, instruction),
            (Opcode::Mov, [Operand::Vector(targets), Operand::Vector(sources)]) if is_whole_vector => {
                let name =
                    format!("mov.{}", instruction.modifiers().last().filter(|&name| name != "b128").unwrap_or("b64"));
                return function.instructions.extend(targets.iter().zip(sources).map(|(target, source)| Instruction {
                    guard: instruction.guard.clone(),
                    name: name.clone(),
                    operands: vec![target.clone(), source.clone()],
                    ..instruction
                }));
            }
            (Opcode::Ld | Opcode::St, _) => instruction.name = instruction.name.replace(".b128", ".v2.b64"),
            _ => {}
        }
        function.instructions.push(instruction);
    }
}

/// Operands that are registers or numbers go through parameters.
fn lower_call(function: &mut Function, mut call: Instruction) {
    let mut operands = std::mem::take(&mut call.operands);
    let mut loads = Vec::new();
    for (position, operand) in operands.iter_mut().enumerate() {
        let Operand::List(values) = operand else { continue };
        for value in values {
            let kind = match &*value {
                Operand::Name(name) => match function.find(call.scope, name) {
                    Some(Declared::Register { kind, .. }) => kind,
                    _ => continue,
                },
                Operand::Single(_) => Type::F32,
                _ => Type::U64,
            };
            let name = format!("operand {}", function.variables.len());
            let bytes = kind.bytes().into();
            let variable = Variable {
                name: name.clone(),
                space: Space::Parameter,
                element: kind,
                bytes,
                alignment: bytes,
                is_extern: false,
                initial: Vec::new(),
            };
            declare(function, call.scope, variable);
            let value = std::mem::replace(value, Operand::Name(name.clone()));
            match position {
                0 => loads.push(transfer(Opcode::Ld, kind, value, name, &call)),
                _ => function.instructions.push(transfer(Opcode::St, kind, value, name, &call)),
            }
        }
    }
    function.instructions.push(Instruction { operands, ..call });
    function.instructions.append(&mut loads);
}
