//! A function's statements.

use super::{
    Function, Instruction, Location, Opcode, Space, Type, Variable,
    lexer::Token,
    malformed,
    parser::{Parser, declare},
    source_map::Position,
    syntax::{Declared, NumberedRegisters, Scope},
};
use lltm_protocol::Fault;

const MOST_REGISTERS: u32 = 1 << 24;

/// What carries over from one statement to the next.
#[derive(Default)]
pub(super) struct Cursor {
    pub scope: usize,
    /// Of its scope, from 1.
    pub depth: usize,
    pub location: Option<Location>,
    pub registers: u32,
}

impl Cursor {
    pub fn declare_register(&mut self, scope: &mut Scope, name: String, kind: Type) {
        scope.names.insert(name, Declared::Register { id: self.registers, kind });
        self.registers += 1;
    }
}

impl Parser<'_> {
    pub(super) fn body(&mut self, function: &mut Function) -> Result<(), Fault> {
        self.lexer.expect('{')?;
        let mut cursor = Cursor { depth: 1, ..Cursor::default() };
        self.receive_register_parameters(function, &mut cursor);
        loop {
            if self.lexer.accept(Token::Mark('{'))? {
                function.scopes.push(Scope { parent: Some(cursor.scope), ..Scope::default() });
                cursor.scope = function.scopes.len() - 1;
                cursor.depth += 1;
            } else if self.lexer.accept(Token::Mark('}'))? {
                self.aliases.retain(|&(depth, ..)| depth < cursor.depth);
                cursor.depth -= 1;
                let Some(parent) = function.scopes[cursor.scope].parent else {
                    self.send_register_results(function, &cursor, None);
                    return Ok(());
                };
                cursor.scope = parent;
            } else if let Token::Dot(name) = self.lexer.next {
                self.lexer.take()?;
                self.local_directive(name, function, &mut cursor)?;
            } else if !self.lexer.accept(Token::Mark(';'))? {
                self.statement(function, &cursor)?;
            }
        }
    }

    fn local_directive(&mut self, name: &str, function: &mut Function, cursor: &mut Cursor) -> Result<(), Fault> {
        match name {
            "reg" => self.registers(&mut function.scopes[cursor.scope], cursor)?,
            "loc" => cursor.location = self.location()?.or(cursor.location),
            "file" => self.file()?,
            "pragma" => self.lexer.skip_past(';')?,
            _ => {
                let space = Space::named(name);
                let space = space.ok_or_else(|| malformed(self.lexer.line, format!("`.{name}` cannot stand here")))?;
                for variable in self.variables(space, false)? {
                    if matches!(space, Space::Global | Space::Constant) {
                        let name = self.private_name(&variable.name, cursor.depth);
                        self.unit.variables.push(Variable { name, ..variable });
                    } else {
                        declare(function, cursor.scope, variable);
                    }
                }
            }
        }
        Ok(())
    }

    fn registers(&mut self, scope: &mut Scope, cursor: &mut Cursor) -> Result<(), Fault> {
        let mut length = 1;
        for (name, elements) in [("v2", 2), ("v4", 4)] {
            length = if self.lexer.accept(Token::Dot(name))? { elements } else { length };
        }
        let kind = if let Token::Dot(name) = self.lexer.next { Type::named(name) } else { None };
        let kind = kind.ok_or_else(|| self.lexer.unexpected("a register's type"))?;
        self.lexer.take()?;
        let (kind, length) = if kind == Type::Bits(128) { (Type::Bits(64), 2) } else { (kind, length) };
        loop {
            let name = self.lexer.word()?.to_owned();
            let count = self.lexer.accept(Token::Mark('<'))?.then(|| self.lexer.integer::<u32>()).transpose()?;
            count.map(|_| self.lexer.expect('>')).transpose()?;
            match count {
                _ if length > 1 => self.declare_vectors(scope, cursor, (&name, count), kind, length)?,
                Some(count) => {
                    scope.numbered.push(NumberedRegisters { prefix: name, count, first_id: cursor.registers, kind });
                    cursor.registers = cursor.registers.saturating_add(count);
                }
                None => cursor.declare_register(scope, name, kind),
            }
            if cursor.registers > MOST_REGISTERS {
                return Err(malformed(self.lexer.line, format!("more than {MOST_REGISTERS} registers are declared")));
            }
            if !self.lexer.accept(Token::Mark(','))? {
                return self.lexer.expect(';');
            }
        }
    }

    /// None for line 0, which the compiler gives to code that it made up.
    fn location(&mut self) -> Result<Option<Location>, Fault> {
        let position = self.position()?;
        let mut inlined_at = None;
        while self.lexer.accept(Token::Mark(','))? {
            if self.lexer.word()? == "inlined_at" {
                inlined_at = Some(self.position()?);
            } else if self.lexer.take().and_then(|_function_name| self.lexer.accept(Token::Mark('+')))? {
                self.lexer.take()?;
            }
        }
        let location = self.unit.source_map.add(position, inlined_at);
        Ok((position.line != 0).then_some(location))
    }

    fn position(&mut self) -> Result<Position, Fault> {
        Ok(Position {
            file: self.first_file.saturating_add(self.lexer.integer()?),
            line: self.lexer.integer()?,
            column: self.lexer.integer()?,
        })
    }

    fn statement(&mut self, function: &mut Function, cursor: &Cursor) -> Result<(), Fault> {
        let ptx_line = self.lexer.line;
        let guard = self.lexer.accept(Token::Mark('@'))?.then(|| self.term(0)).transpose()?;
        let word = self.lexer.word()?;
        if guard.is_none() && self.lexer.accept(Token::Mark(':'))? {
            let declared = if self.lexer.accept(Token::Dot("branchtargets"))? {
                Declared::BranchTargets(self.operands(';', 0)?)
            } else if let Token::Dot("callprototype" | "calltargets") = self.lexer.next {
                return self.lexer.skip_past(';');
            } else {
                Declared::Label(function.instructions.len())
            };
            function.scopes[cursor.scope].names.insert(word.into(), declared);
            return Ok(());
        }
        let name = self.with_modifiers(word)?;
        let operands = self.operands(';', 0)?;
        let Cursor { scope, location, .. } = *cursor;
        self.lower(
            function,
            cursor,
            Instruction { guard, opcode: Opcode::named(word), name, operands, scope, location, ptx_line },
        );
        Ok(())
    }
}
