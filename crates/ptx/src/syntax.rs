//! The syntax tree of a PTX module.

use std::collections::HashMap;

use super::{Instruction, SourceMap, Type};

/// A whole module.
#[derive(Debug, Default)]
pub struct Unit {
    /// 90 for sm_90.
    pub architecture: u32,
    /// Those outside any function.
    pub variables: Vec<Variable>,
    /// Those that have a body.
    pub functions: Vec<Function>,
    /// Where its instructions came from.
    pub source_map: SourceMap,
}

/// A state space.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Space {
    /// Any of the others, chosen by the address.
    Generic,
    /// The device's memory.
    Global,
    /// Memory that kernels only read.
    Constant,
    /// A block's own memory.
    Shared,
    /// A thread's own memory.
    Local,
    /// The parameters of a kernel or a function.
    Parameter,
}

impl Space {
    /// The space that this modifier or directive names.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "const" => Self::Constant,
            "shared" | "shared::cta" | "shared::cluster" => Self::Shared,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Parameter,
            _ => return None,
        })
    }
}

/// A scalar or an array in memory.
#[derive(Debug, Clone)]
pub struct Variable {
    /// As the PTX has it, which may be mangled.
    pub name: String,
    /// Where it lies.
    pub space: Space,
    /// The type of each element.
    pub element: Type,
    /// Its whole size.
    pub bytes: u64,
    /// In bytes.
    pub alignment: u64,
    /// Whether it is only declared, as dynamic shared memory is.
    pub is_extern: bool,
    /// The first elements' values.
    pub initial: Vec<Operand>,
}

/// A kernel or a device function.
#[derive(Debug, Default)]
pub struct Function {
    /// As the PTX has it, which is mangled.
    pub name: String,
    /// Whether it is an `.entry`.
    pub is_kernel: bool,
    /// Which of the linked texts it came from.
    pub module: usize,
    /// Indices into `variables`.
    pub parameters: Vec<usize>,
    /// What it returns, also as indices into `variables`.
    pub results: Vec<usize>,
    /// Those of all its scopes, with its parameters and results.
    pub variables: Vec<Variable>,
    /// From `.maxntid`.
    pub most_threads: Option<[u32; 3]>,
    /// From `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    /// From `.reqnctapercluster`.
    pub required_cluster: Option<[u32; 3]>,
    /// The first is the outermost.
    pub scopes: Vec<Scope>,
    /// In the order in which they were written.
    pub instructions: Vec<Instruction>,
}

/// The declarations between one pair of braces.
#[derive(Debug, Default)]
pub struct Scope {
    /// The index of the scope around it.
    pub parent: Option<usize>,
    /// All that is declared by its own name.
    pub names: HashMap<String, Declared>,
    /// The registers that are declared in ranges.
    pub numbered: Vec<NumberedRegisters>,
}

/// `%r<12>`, which declares `%r0` to `%r11`.
#[derive(Debug)]
pub struct NumberedRegisters {
    /// `%r`.
    pub prefix: String,
    /// 12.
    pub count: u32,
    /// The id of `%r0`. The others' follow it.
    pub first_id: u32,
    /// The type of each.
    pub kind: Type,
}

/// What a name in a function stands for.
#[derive(Debug, Clone, PartialEq)]
pub enum Declared {
    /// A register.
    Register {
        /// Unique in its function.
        id: u32,
        /// Its declared type.
        kind: Type,
    },
    /// An index into [`Function::variables`].
    Variable(usize),
    /// The index of the instruction that follows it.
    Label(usize),
    /// The labels of a table for `brx`.
    BranchTargets(Vec<Operand>),
}

impl Function {
    /// Looks the name up in this scope, and then in those around it.
    pub fn find(&self, scope: usize, name: &str) -> Option<Declared> {
        let mut scopes = std::iter::successors(self.scopes.get(scope), |scope| self.scopes.get(scope.parent?));
        scopes.find_map(|scope| {
            let numbered = scope.numbered.iter().find_map(|range| {
                let number =
                    name.strip_prefix(&range.prefix)?.parse::<u32>().ok().filter(|&number| number < range.count)?;
                Some(Declared::Register { id: range.first_id + number, kind: range.kind })
            });
            numbered.or_else(|| scope.names.get(name).cloned())
        })
    }
}

/// An instruction's operand, or a value in an initialiser.
#[derive(Debug, Clone, PartialEq)]
pub enum Operand {
    /// A register, a variable, a label or a function. A special register keeps its `.x`.
    Name(String),
    /// A literal, in two's complement.
    Integer(u64),
    /// The bits of `0f3F800000`.
    Single(u32),
    /// A literal in decimal, or in the form `0d3FF0000000000000`.
    Double(f64),
    /// `_`.
    Sink,
    /// `!p`.
    Not(Box<Operand>),
    /// `name+8`.
    Offset(Box<Operand>, u64),
    /// `[a]`. Only a texture's has several parts.
    Address(Vec<Operand>),
    /// `{a, b}`.
    Vector(Vec<Operand>),
    /// `(a, b)`.
    List(Vec<Operand>),
    /// `a|b`.
    Pair(Vec<Operand>),
    /// `generic(a)`, or a byte of it such as `0xFF00(a)`, in an initialiser.
    Masked(u64, Box<Operand>),
}

impl Operand {
    /// Calls `visit` with each name in it, from left to right.
    pub fn visit_names<'a>(&'a self, visit: &mut impl FnMut(&'a str)) {
        match self {
            Self::Name(name) => visit(name),
            Self::Not(inner) | Self::Offset(inner, _) | Self::Masked(_, inner) => inner.visit_names(visit),
            Self::Address(parts) | Self::Vector(parts) | Self::List(parts) | Self::Pair(parts) => {
                parts.iter().for_each(|part| part.visit_names(visit))
            }
            Self::Integer(_) | Self::Single(_) | Self::Double(_) | Self::Sink => {}
        }
    }

    /// The operand without its constant offset, and that offset.
    pub fn split_offset(&self) -> (&Self, u64) {
        if let Self::Offset(base, offset) = self { (base, *offset) } else { (self, 0) }
    }

    /// A literal's bits as a value of this type.
    pub fn literal(&self, kind: Type) -> Option<u64> {
        Some(match (self, kind.bits()) {
            (Self::Integer(bits), _) => *bits,
            (Self::Single(bits), 64) if kind.is_float() => f64::from(f32::from_bits(*bits)).to_bits(),
            (Self::Single(bits), _) => (*bits).into(),
            (Self::Double(value), 64) => value.to_bits(),
            (Self::Double(value), 32) => (*value as f32).to_bits().into(),
            _ => return None,
        })
    }
}
