//! One instruction: its opcode, its modifiers, and the operands that it reads and writes.

use super::{Location, Opcode, Operand, Type, Writes};

/// One statement of a function's body.
#[derive(Debug)]
pub struct Instruction {
    /// The predicate that it runs under.
    pub guard: Option<Operand>,
    /// What it does.
    pub opcode: Opcode,
    /// The opcode and its modifiers as they were written, as in `ld.global.f32`.
    pub name: String,
    /// In the order in which they were written.
    pub operands: Vec<Operand>,
    /// The index of the scope in which its names are looked up.
    pub scope: usize,
    /// Where in the user's source it came from.
    pub location: Option<Location>,
    /// Its line in the PTX, from 1.
    pub ptx_line: u32,
}

impl Instruction {
    /// What follows the opcode, without the dots. The types are among them.
    pub fn modifiers(&self) -> impl Iterator<Item = &str> {
        self.name.split('.').skip(1)
    }

    /// Whether it has this modifier.
    pub fn has(&self, modifier: &str) -> bool {
        self.modifiers().any(|own| own == modifier)
    }

    /// Its types. Where there are several, the result's is first.
    pub fn types(&self) -> impl Iterator<Item = Type> {
        self.modifiers().filter_map(Type::named)
    }

    /// The operand that it writes. A vector or a pair holds several registers.
    pub fn destination(&self) -> Option<&Operand> {
        self.operands.first().filter(|first| match self.opcode.writes() {
            Writes::Nothing => false,
            Writes::First => true,
            Writes::FirstUnlessAddress => !matches!(first, Operand::Address(_)),
            Writes::FirstIfReduction => self.has("red"),
            Writes::FirstIfGroup => matches!(first, Operand::List(_) | Operand::Vector(_)),
        })
    }

    /// The other operands, which it reads. The guard is not among them.
    pub fn sources(&self) -> &[Operand] {
        &self.operands[usize::from(self.destination().is_some())..]
    }
}

#[cfg(test)]
mod tests {
    use crate::{Class, Operand, parse};

    fn names<'a>(operands: impl IntoIterator<Item = &'a Operand>) -> String {
        let mut found = Vec::new();
        operands.into_iter().for_each(|operand| operand.visit_names(&mut |name| found.push(name)));
        found.join(" ")
    }

    #[test]
    fn each_form_has_its_class_and_its_written_and_read_operands() {
        for (statement, class, written, read) in [
            ("mad.lo.s32 d, a, b, c", Class::Arithmetic, "d", "a b c"),
            ("setp.lt.f32 p|q, a, b", Class::Comparison, "p q", "a b"),
            ("ld.global.v2.f32 {d, e}, [a+8]", Class::Load, "d e", "a"),
            ("st.shared.f32 [a], b", Class::Store, "", "a b"),
            ("atom.add.u32 d, [a], b", Class::Atomic, "d", "a b"),
            ("red.add.u32 [a], b", Class::Atomic, "", "a b"),
            ("bar.sync a", Class::Barrier, "", "a"),
            ("bar.red.popc.u32 d, a, p", Class::Barrier, "d", "a p"),
            ("mbarrier.init.b64 [a], b", Class::Barrier, "", "a b"),
            ("mbarrier.arrive.b64 d, [a]", Class::Barrier, "d", "a"),
            ("cp.async.cg.shared.global [a], [b], 16", Class::AsyncCopy, "", "a b"),
            ("call (d), f, (a)", Class::Control, "d", "f a"),
            ("call f, (a)", Class::Control, "", "f a"),
            ("brx.idx a, table", Class::Control, "", "a table"),
            ("invented.b32 d, a", Class::Other, "d", "a"),
        ] {
            let unit = parse(&format!(".version 8.0\n.target sm_90\n.entry kernel() {{ {statement}; }}")).unwrap();
            let instruction = &unit.functions[0].instructions[0];
            assert_eq!(instruction.opcode.class(), class, "{statement}");
            assert_eq!(names(instruction.destination()), written, "{statement}");
            assert_eq!(names(instruction.sources()), read, "{statement}");
        }
    }
}
