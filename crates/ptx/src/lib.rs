//! Reads PTX text into a syntax tree of typed instructions. What they compute is the executor's business.

mod body;
mod instruction;
mod lexer;
mod lowering;
mod opcode;
mod parser;
mod source_map;
mod syntax;
mod types;

pub use instruction::Instruction;
pub use opcode::{Class, Opcode, Writes};
pub use parser::{link, parse};
pub use source_map::{Location, SourceMap};
pub use syntax::{Declared, Function, NumberedRegisters, Operand, Scope, Space, Unit, Variable};
pub use types::Type;

use lltm_protocol::{Fault, FaultKind};

/// The fault for PTX that cannot be read.
pub fn malformed(line: u32, cause: impl std::fmt::Display) -> Fault {
    Fault::new(FaultKind::Malformed, format!("malformed PTX, at its line {line}: {cause}"))
}
