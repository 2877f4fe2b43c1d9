//! The syntax tree of a PTX module.

use std::collections::HashMap;

use super::{Instruction, SourceMap, Type};

#[derive(Debug, Default)]
pub struct Unit {
    /// 90 for sm_90.
    pub architecture: u32,
    /// Judged by `.reqntid`, which Triton gives every kernel and nvcc hardly any.
    pub is_from_triton: bool,
    pub variables: Vec<Variable>,
    /// Those that have a body.
    pub functions: Vec<Function>,
    pub source_map: SourceMap,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Constant,
    Shared,
    Local,
    Parameter,
}

impl Space {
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

#[derive(Debug, Clone)]
pub struct Variable {
    pub name: String,
    pub space: Space,
    pub element: Type,
    pub bytes: u64,
    pub alignment: u64,
    pub is_extern: bool,
    /// The first elements' values.
    pub initial: Vec<Operand>,
}

#[derive(Debug, Default)]
pub struct Function {
    pub name: String,
    pub is_kernel: bool,
    /// These two index `variables`.
    pub parameters: Vec<usize>,
    pub results: Vec<usize>,
    pub variables: Vec<Variable>,
    pub most_threads: Option<[u32; 3]>,
    pub required_block: Option<[u32; 3]>,
    pub required_cluster: Option<[u32; 3]>,
    /// The first is the outermost.
    pub scopes: Vec<Scope>,
    pub instructions: Vec<Instruction>,
}

#[derive(Debug, Default)]
pub struct Scope {
    pub parent: Option<usize>,
    pub names: HashMap<String, Declared>,
    pub numbered: Vec<NumberedRegisters>,
}

/// `%r<12>`, which declares `%r0` to `%r11`.
#[derive(Debug)]
pub struct NumberedRegisters {
    pub prefix: String,
    pub count: u32,
    pub first_id: u32,
    pub kind: Type,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Declared {
    /// The id is unique in its function.
    Register {
        id: u32,
        kind: Type,
    },
    Variable(usize),
    /// The index of the instruction that follows it.
    Label(usize),
    BranchTargets(Vec<Operand>),
}

impl Function {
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

#[derive(Debug, Clone, PartialEq)]
pub enum Operand {
    /// A register, a variable, a label or a function. A special register keeps its `.x`.
    Name(String),
    Integer(u64),
    /// The bits of `0f3F800000`.
    Single(u32),
    Double(f64),
    /// `_`.
    Sink,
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
