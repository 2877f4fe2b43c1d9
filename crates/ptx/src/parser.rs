//! A module's directives, declarations and operands.

use std::collections::HashSet;

use super::{
    Function, Operand, Space, Type, Unit, Variable,
    lexer::{Lexer, Token},
    lowering::RegisterParameter,
    malformed,
    syntax::{Declared, Scope},
};
use lltm_protocol::{Fault, FaultKind};

/// Deeper operands are refused, so that the parser's stack is bounded.
const MOST_NESTING: u32 = 64;
const MOST_VARIABLE_BYTES: u64 = 1 << 32;

pub(super) struct Parser<'a> {
    pub lexer: Lexer<'a>,
    pub unit: Unit,
    /// Added to the number of each `.file`, so that those of several modules stay apart.
    pub first_file: u32,
    /// The module's place among those that are linked.
    pub module: usize,
    /// Names that stand for other operands, each with the depth of the scope that declared it. The module's is 0.
    pub aliases: Vec<(usize, String, Operand)>,
    /// The present function's parameters and results that are registers.
    pub register_parameters: Vec<RegisterParameter>,
}

/// Reads a whole module.
pub fn parse(text: &str) -> Result<Unit, Fault> {
    link(&[text])
}

/// Reads modules that were compiled apart as one. What each does not export gets a name of its own.
pub fn link(texts: &[impl AsRef<str>]) -> Result<Unit, Fault> {
    let mut unit = Unit::default();
    for (module, text) in texts.iter().enumerate() {
        let first_file = unit.source_map.files.keys().max().map_or(0, |last| last.saturating_add(1));
        let lexer = Lexer::new(text.as_ref())?;
        let mut parser =
            Parser { lexer, unit, first_file, module, aliases: Vec::new(), register_parameters: Vec::new() };
        if parser.lexer.next != Token::Dot("version") {
            return Err(parser.lexer.unexpected("`.version`"));
        }
        while parser.lexer.next != Token::End {
            parser.directive()?;
        }
        unit = parser.unit;
    }
    // A definition wins over declarations, and the first of several weak ones over the rest.
    unit.variables.sort_by_key(|variable| variable.is_extern);
    let mut names = HashSet::new();
    unit.variables.retain(|variable| names.insert(variable.name.clone()));
    unit.functions.retain(|function| names.insert(function.name.clone()));
    Ok(unit)
}

impl Parser<'_> {
    fn directive(&mut self) -> Result<(), Fault> {
        let is_extern = self.lexer.accept(Token::Dot("extern"))?;
        let mut is_exported = is_extern;
        for linkage in ["visible", "weak", "common"] {
            is_exported |= self.lexer.accept(Token::Dot(linkage))?;
        }
        let Token::Dot(name) = self.lexer.next else { return Err(self.lexer.unexpected("a directive")) };
        let line = self.lexer.line;
        self.lexer.take()?;
        match name {
            "version" => drop(self.lexer.take()?),
            "target" => self.target()?,
            "address_size" => {
                if self.lexer.integer::<u32>()? != 64 {
                    return Err(Fault::new(FaultKind::Unsupported, "the emulator lacks 32-bit addresses"));
                }
            }
            "file" => self.file()?,
            "section" => self.lexer.skip_past('}')?,
            "pragma" | "alias" => self.lexer.skip_past(';')?,
            "entry" | "func" => self.function(name == "entry", is_exported)?,
            _ => {
                let space = Space::named(name).filter(|space| !matches!(space, Space::Local | Space::Parameter));
                let space = space.ok_or_else(|| malformed(line, format!("`.{name}` is no directive")))?;
                for variable in self.variables(space, is_extern)? {
                    let is_taken = |unit: &Unit| unit.variables.iter().any(|known| known.name == variable.name);
                    let is_private = !is_exported && self.module > 0 && is_taken(&self.unit);
                    let name = if is_private { self.private_name(&variable.name, 0) } else { variable.name.clone() };
                    self.unit.variables.push(Variable { name, ..variable });
                }
            }
        }
        Ok(())
    }

    fn target(&mut self) -> Result<(), Fault> {
        let name = self.lexer.word()?;
        let number = name.strip_prefix("sm_").and_then(|rest| rest.trim_end_matches(['a', 'f']).parse().ok());
        self.unit.architecture = number.ok_or_else(|| malformed(self.lexer.line, format!("`{name}` is no target")))?;
        while self.lexer.accept(Token::Mark(','))? {
            self.lexer.word()?;
        }
        Ok(())
    }

    pub(super) fn file(&mut self) -> Result<(), Fault> {
        let number = self.first_file.saturating_add(self.lexer.integer()?);
        let Token::Text(_) = self.lexer.next else { return Err(self.lexer.unexpected("a file's name")) };
        // A folder may come first.
        while let Token::Text(path) = self.lexer.next {
            self.unit.source_map.files.insert(number, path.replace("\\\"", "\"").replace("\\\\", "\\"));
            self.lexer.take()?;
        }
        while self.lexer.accept(Token::Mark(','))? {
            self.lexer.take()?;
        }
        Ok(())
    }

    fn function(&mut self, is_kernel: bool, is_exported: bool) -> Result<(), Fault> {
        let mut function =
            Function { is_kernel, module: self.module, scopes: vec![Scope::default()], ..Function::default() };
        if self.lexer.accept(Token::Dot("attribute"))? {
            self.operand(0)?;
        }
        self.register_parameters.clear();
        function.results = self.parameters(&mut function, true)?;
        let name = self.lexer.word()?;
        let is_private = !is_exported && self.module > 0 && self.unit.functions.iter().any(|known| known.name == name);
        function.name = if is_private { self.private_name(name, 0) } else { name.into() };
        function.parameters = self.parameters(&mut function, false)?;
        while let Token::Dot(name) = self.lexer.next {
            self.lexer.take()?;
            let mut sizes = [1; 3];
            for size in &mut sizes {
                if let Token::Integer(_) = self.lexer.next {
                    *size = self.lexer.integer()?;
                    self.lexer.accept(Token::Mark(','))?;
                }
            }
            match name {
                "maxntid" => function.most_threads = Some(sizes),
                "reqntid" => function.required_block = Some(sizes),
                "reqnctapercluster" => function.required_cluster = Some(sizes),
                "pragma" => self.lexer.skip_past(';')?,
                _ => {}
            }
        }
        if !self.lexer.accept(Token::Mark(';'))? {
            self.body(&mut function)?;
            self.unit.functions.push(function);
        }
        Ok(())
    }

    fn parameters(&mut self, function: &mut Function, are_results: bool) -> Result<Vec<usize>, Fault> {
        let mut indices = Vec::new();
        if !self.lexer.accept(Token::Mark('('))? {
            return Ok(indices);
        }
        while !self.lexer.accept(Token::Mark(')'))? {
            if !indices.is_empty() {
                self.lexer.expect(',')?;
            }
            let is_register = self.lexer.accept(Token::Dot("reg"))?;
            if !is_register && !self.lexer.accept(Token::Dot("param"))? {
                return Err(self.lexer.unexpected("`.param`"));
            }
            let form = self.variable_form(Space::Parameter, false)?;
            let mut variable = self.variable(&form)?;
            if is_register {
                let parameter =
                    RegisterParameter { name: variable.name, kind: variable.element, is_result: are_results };
                variable.name = parameter.memory();
                self.register_parameters.push(parameter);
            }
            indices.push(declare(function, 0, variable));
        }
        Ok(indices)
    }

    /// A declaration's variables, from after its state space to its semicolon.
    pub(super) fn variables(&mut self, space: Space, is_extern: bool) -> Result<Vec<Variable>, Fault> {
        let form = self.variable_form(space, is_extern)?;
        let mut variables = vec![self.variable(&form)?];
        while self.lexer.accept(Token::Mark(','))? {
            variables.push(self.variable(&form)?);
        }
        self.lexer.expect(';').map(|()| variables)
    }

    /// One element with no name, from the directives before a name.
    fn variable_form(&mut self, space: Space, is_extern: bool) -> Result<Variable, Fault> {
        let mut element = None;
        let mut alignment = None;
        let mut length = 1;
        let mut is_pointer = false;
        while let Token::Dot(name) = self.lexer.next {
            self.lexer.take()?;
            match name {
                // After `.ptr`, the alignment is that of what it points to.
                "align" => alignment = Some(self.lexer.integer::<u16>()?).filter(|_| !is_pointer).or(alignment),
                "ptr" => is_pointer = true,
                "v2" => length = 2,
                "v4" => length = 4,
                "attribute" => self.lexer.skip_past(')')?,
                "texref" | "samplerref" | "surfref" => element = Some(Type::U64),
                _ => element = Type::named(name).or(element),
            }
        }
        let element = element.ok_or_else(|| self.lexer.unexpected("a type"))?;
        let bytes = length * u64::from(element.bytes());
        let alignment = alignment.map_or(bytes, u64::from);
        if !alignment.is_power_of_two() {
            return Err(malformed(self.lexer.line, format!("an alignment of {alignment} is no power of two")));
        }
        Ok(Variable { name: String::new(), space, element, bytes, alignment, is_extern, initial: Vec::new() })
    }

    fn variable(&mut self, form: &Variable) -> Result<Variable, Fault> {
        let mut variable = Variable { name: self.lexer.word()?.into(), ..form.clone() };
        while self.lexer.accept(Token::Mark('['))? {
            let length = if self.lexer.next == Token::Mark(']') { 0 } else { self.lexer.integer()? };
            variable.bytes = variable.bytes.saturating_mul(length);
            self.lexer.expect(']')?;
        }
        if self.lexer.accept(Token::Mark('='))? {
            flatten(self.operand(0)?, &mut variable.initial);
            variable.bytes = variable.bytes.max(variable.initial.len() as u64 * u64::from(variable.element.bytes()));
        }
        if variable.bytes > MOST_VARIABLE_BYTES {
            return Err(malformed(self.lexer.line, format!("`{}` is larger than 4 GiB", variable.name)));
        }
        Ok(variable)
    }

    /// Operands up to and with the closing mark.
    pub(super) fn operands(&mut self, close: char, depth: u32) -> Result<Vec<Operand>, Fault> {
        let mut operands = Vec::new();
        while !self.lexer.accept(Token::Mark(close))? {
            if !operands.is_empty() {
                self.lexer.expect(',')?;
            }
            let operand = self.operand(depth)?;
            let is_pair = self.lexer.accept(Token::Mark('|'))?;
            operands.push(if is_pair { Operand::Pair(vec![operand, self.operand(depth)?]) } else { operand });
        }
        Ok(operands)
    }

    fn operand(&mut self, depth: u32) -> Result<Operand, Fault> {
        let mut operand = self.term(depth + 1)?;
        while let Token::Mark(sign @ ('+' | '-' | '*')) = self.lexer.next {
            self.lexer.take()?;
            let Operand::Integer(value) = self.term(depth + 1)? else {
                return Err(malformed(self.lexer.line, "an offset must be a whole number"));
            };
            let offset = if sign == '-' { value.wrapping_neg() } else { value };
            operand = match operand {
                Operand::Integer(left) if sign == '*' => Operand::Integer(left.wrapping_mul(value)),
                _ if sign == '*' => return Err(malformed(self.lexer.line, "only numbers can be multiplied")),
                Operand::Integer(left) => Operand::Integer(left.wrapping_add(offset)),
                Operand::Offset(base, earlier) => Operand::Offset(base, earlier.wrapping_add(offset)),
                base => Operand::Offset(Box::new(base), offset),
            };
        }
        Ok(operand)
    }

    pub(super) fn term(&mut self, depth: u32) -> Result<Operand, Fault> {
        if depth > MOST_NESTING {
            return Err(malformed(self.lexer.line, "an operand is nested too deeply"));
        }
        let is_term = match self.lexer.next {
            Token::Mark(mark) => "[{(!-".contains(mark),
            Token::Dot(_) | Token::Text(_) | Token::End => false,
            _ => true,
        };
        if !is_term {
            return Err(self.lexer.unexpected("an operand"));
        }
        Ok(match self.lexer.take()? {
            Token::Word("generic") if self.lexer.next == Token::Mark('(') => self.masked(u64::MAX, depth)?,
            Token::Integer(mask) if self.lexer.next == Token::Mark('(') => self.masked(mask, depth)?,
            Token::Word("_") => Operand::Sink,
            Token::Word("WARP_SZ") => Operand::Integer(32),
            Token::Word(name) => {
                let name = self.with_modifiers(name)?;
                self.aliases
                    .iter()
                    .rev()
                    .find(|(_, alias, _)| *alias == name)
                    .map_or(Operand::Name(name), |found| found.2.clone())
            }
            Token::Integer(value) => Operand::Integer(value),
            Token::Single(bits) => Operand::Single(bits),
            Token::Double(value) => Operand::Double(value),
            Token::Mark('[') => Operand::Address(self.operands(']', depth)?),
            Token::Mark('{') => Operand::Vector(self.operands('}', depth)?),
            Token::Mark('(') => Operand::List(self.operands(')', depth)?),
            Token::Mark('!') => Operand::Not(Box::new(self.term(depth + 1)?)),
            _minus => match self.term(depth + 1)? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::Single(bits) => Operand::Single(bits ^ 1 << 31),
                Operand::Double(value) => Operand::Double(-value),
                _ => return Err(malformed(self.lexer.line, "only a number can be negated")),
            },
        })
    }

    fn masked(&mut self, mask: u64, depth: u32) -> Result<Operand, Fault> {
        self.lexer.expect('(')?;
        let inner = self.operand(depth)?;
        self.lexer.expect(')').map(|()| Operand::Masked(mask, Box::new(inner)))
    }

    pub(super) fn with_modifiers(&mut self, word: &str) -> Result<String, Fault> {
        let mut name = word.to_owned();
        while let Token::Dot(modifier) = self.lexer.next {
            name.extend([".", modifier]);
            self.lexer.take()?;
        }
        Ok(name)
    }
}

/// Returns the variable's index.
pub(super) fn declare(function: &mut Function, scope: usize, variable: Variable) -> usize {
    let index = function.variables.len();
    function.scopes[scope].names.insert(variable.name.clone(), Declared::Variable(index));
    function.variables.push(variable);
    index
}

fn flatten(operand: Operand, values: &mut Vec<Operand>) {
    match operand {
        Operand::Vector(parts) => parts.into_iter().for_each(|part| flatten(part, values)),
        value => values.push(value),
    }
}
