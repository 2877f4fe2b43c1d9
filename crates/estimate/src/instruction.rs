//! One machine instruction, from the text and the encoding that nvdisasm lists.

/// A unit that takes so many cycles for each of one scheduler's instructions.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Pipe {
    Float,
    /// Integer products, which have half of the f32 lanes where those are 128, and share them otherwise.
    Multiply,
    Integer,
    Double,
    Half,
    Special,
    Tensor,
    /// Arithmetic that is done once for the warp.
    Uniform,
    Memory,
    /// What needs only its turn to issue.
    Control,
}

impl Pipe {
    pub const COUNT: usize = Self::Control as usize + 1;
}

/// The type of a matrix product's factors, or of its sums where that decides its speed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Factors {
    Half,
    HalfIntoHalf,
    Tf32,
    Byte,
    Double,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    /// With its floating-point operations for each lane.
    Compute(Pipe, u8),
    /// Of global or shared memory, with its bytes for each lane.
    Access {
        bytes: u32,
        may_be_shared: bool,
    },
    Local {
        bytes: u32,
        offset: u32,
        is_store: bool,
    },
    Constant,
    Shuffle,
    /// `cp.async`.
    Copy,
    /// Ends when the warp's copies have landed.
    AfterCopies,
    BulkCopy,
    Barrier,
    Fence {
        is_for_device: bool,
    },
    InvalidateL1,
    /// One warp's part of it. An asynchronous one has its bytes of shared memory.
    Product {
        multiply_adds: u32,
        factors: Factors,
        shared_bytes: Option<u32>,
    },
    /// Waits until a scoreboard has no more than so many results outstanding.
    Await {
        scoreboard: u8,
        left: u8,
    },
    Branch,
    Call,
    Return,
    Exit,
}

/// What ptxas has decided about an instruction's dependences, which the hardware does not check.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Control {
    /// Cycles until the warp may issue again.
    pub stall: u8,
    /// The scoreboard that is held until its result is there.
    pub result: Option<u8>,
    /// The one that is held until it has read its operands.
    pub operands: Option<u8>,
    /// A mask of the scoreboards that it waits for.
    pub awaited: u8,
}

/// There are six, and one more for `wgmma`.
pub const SCOREBOARDS: usize = 7;
const PRODUCT_SCOREBOARD: u8 = 6;

impl Control {
    /// From the upper half of the encoding, as it has been since Volta.
    fn decode(upper: u64) -> Self {
        let field = |first: u32, bits: u32| (upper >> first & ((1 << bits) - 1)) as u8;
        let scoreboard = |first| Some(field(first, 3)).filter(|&index| index < PRODUCT_SCOREBOARD);
        let yields = field(45, 1) == 0;
        Self {
            stall: field(41, 4).max(1 + u8::from(yields)),
            result: scoreboard(46),
            operands: scoreboard(49),
            awaited: field(52, 6),
        }
    }
}

#[derive(Debug, Clone)]
pub struct Instruction {
    /// The opcode with its modifiers.
    pub name: String,
    pub kind: Kind,
    pub control: Control,
    pub ptx_line: u32,
    /// Whether a predicate may turn it off.
    pub is_guarded: bool,
    /// The labels that it may go to.
    pub targets: Vec<String>,
}

impl Instruction {
    /// `text` is as in `@!P0 LDG.E.64 R2, [R6+0x1400]`.
    pub fn parse(text: &str, upper_encoding: u64, ptx_line: u32) -> Self {
        let mut words = text.split([' ', ',', ';']).filter(|word| !word.is_empty()).peekable();
        let guard = words.next_if(|word| word.starts_with('@'));
        let name = words.next().unwrap_or_default();
        let operands: Vec<&str> = words.collect();
        let labels =
            text.split(['(', ')', ',', ' ', '"']).filter(|word| word.starts_with(".L") || word.starts_with('$'));
        let targets: Vec<String> = labels.map(Into::into).collect();
        let kind = match kind_of(name, &operands) {
            // ptxas leaves a long loop by a call that never returns.
            Kind::Call if targets.first().is_some_and(|label| label.starts_with(".L")) => Kind::Branch,
            kind => kind,
        };
        let is_predicate = |word: &&str| word.trim_start_matches(['!', 'U']).starts_with('P') && !word.ends_with("PT");
        let has_condition = matches!(kind, Kind::Branch | Kind::Exit) && operands.first().is_some_and(is_predicate);
        let mut control = Control::decode(upper_encoding);
        if matches!(kind, Kind::Product { .. }) && operands.contains(&"gsb0") {
            control.result = Some(PRODUCT_SCOREBOARD);
        }
        let is_guarded = guard.is_some_and(|guard| guard != "@PT") || has_condition;
        Self { name: name.into(), kind, control, ptx_line, is_guarded, targets }
    }

    /// Whether it does what a trace's events describe.
    pub fn takes_events(&self) -> bool {
        matches!(self.kind, Kind::Access { .. } | Kind::Copy | Kind::BulkCopy | Kind::Barrier)
            || self.name.starts_with("ARRIVES")
    }

    /// Whether it only puts a value where another instruction needs it. ptxas gives those any nearby line.
    pub fn is_helper(&self) -> bool {
        const HELPERS: [&str; 15] = [
            "MOV",
            "UMOV",
            "IMAD.MOV",
            "IMAD.U32",
            "HFMA2.MMA",
            "ULDC",
            "LDC",
            "S2",
            "CS2R",
            "R2",
            "P2R",
            "PLOP3",
            "NOP",
            "LDL",
            "STL",
        ];
        HELPERS.iter().any(|helper| self.name.starts_with(helper))
    }
}

fn hexadecimal(text: &str) -> u32 {
    let digits = text.split_once("0x").map_or("", |(_, rest)| rest);
    u32::from_str_radix(digits.split(|letter: char| !letter.is_ascii_hexdigit()).next().unwrap_or(""), 16).unwrap_or(0)
}

fn kind_of(name: &str, operands: &[&str]) -> Kind {
    let mut parts = name.split('.');
    let opcode = parts.next().unwrap_or_default();
    let modifiers: Vec<&str> = parts.collect();
    let has = |modifier: &str| modifiers.contains(&modifier);
    let sizes = [("128", 16), ("64", 8), ("U16", 2), ("S16", 2), ("U8", 1), ("S8", 1)];
    let bytes = sizes.into_iter().find(|(size, _)| has(size)).map_or(4, |(_, bytes)| bytes);
    let number = |index: usize| operands.get(index).map_or(0, |operand| hexadecimal(operand) as u8);
    match opcode {
        "FFMA" => Kind::Compute(Pipe::Float, 2),
        "FADD" | "FMUL" => Kind::Compute(Pipe::Float, 1),
        "IMAD" | "IMUL" | "IDP" => Kind::Compute(Pipe::Multiply, 0),
        // With zeros for factors, it is how ptxas moves a constant.
        "HFMA2" if operands.get(1) == Some(&"-RZ") => Kind::Compute(Pipe::Half, 0),
        "HFMA2" => Kind::Compute(Pipe::Half, 4),
        "HADD2" | "HMUL2" => Kind::Compute(Pipe::Half, if has("F32") { 0 } else { 2 }),
        "HSETP2" | "HSET2" | "HMNMX2" => Kind::Compute(Pipe::Half, 0),
        "DFMA" => Kind::Compute(Pipe::Double, 2),
        "DADD" | "DMUL" => Kind::Compute(Pipe::Double, 1),
        "DSETP" => Kind::Compute(Pipe::Double, 0),
        "F2F" | "F2I" | "I2F" | "FRND" if has("F64") => Kind::Compute(Pipe::Double, 0),
        "MUFU" | "FCHK" | "F2F" | "F2I" | "I2F" | "FRND" | "POPC" | "FLO" | "BREV" => Kind::Compute(Pipe::Special, 0),
        "HMMA" | "IMMA" | "DMMA" | "QMMA" | "HGMMA" | "IGMMA" | "QGMMA" => product(opcode, &modifiers, operands),
        "LDS" | "STS" | "LD" | "ST" => Kind::Access { bytes, may_be_shared: true },
        "LDG" | "STG" | "ATOM" | "ATOMG" | "ATOMS" | "RED" | "REDG" | "LDSM" | "STSM" | "STAS" | "REDAS" => {
            Kind::Access { bytes, may_be_shared: false }
        }
        "LDL" | "STL" => {
            let offset =
                operands.iter().find(|operand| operand.contains('[')).map_or(0, |address| hexadecimal(address));
            Kind::Local { bytes, offset, is_store: opcode == "STL" }
        }
        "LDC" => Kind::Constant,
        "SHFL" | "MATCH" | "REDUX" | "MOVM" => Kind::Shuffle,
        "LDGSTS" => Kind::Copy,
        "LDGDEPBAR" | "ARRIVES" => Kind::AfterCopies,
        "UTMALDG" | "UTMASTG" | "UTMAREDG" | "UBLKCP" | "UBLKRED" => Kind::BulkCopy,
        "BAR" | "SYNCS" | "UCGABAR_ARV" | "UCGABAR_WAIT" => Kind::Barrier,
        "MEMBAR" => Kind::Fence { is_for_device: !has("CTA") },
        "CCTL" if has("IVALL") => Kind::InvalidateL1,
        "DEPBAR" => {
            let scoreboard = operands.first().and_then(|operand| operand.strip_prefix("SB")?.parse().ok());
            Kind::Await { scoreboard: scoreboard.unwrap_or(0).min(PRODUCT_SCOREBOARD), left: number(1) }
        }
        "WARPGROUP" if has("DEPBAR") => Kind::Await { scoreboard: PRODUCT_SCOREBOARD, left: number(1) },
        "BRA" | "BRX" | "JMP" | "JMX" => Kind::Branch,
        "CALL" => Kind::Call,
        "RET" => Kind::Return,
        "EXIT" | "BPT" => Kind::Exit,
        "BSSY" | "BSYNC" | "BREAK" | "BMOV" | "WARPSYNC" | "WARPGROUP" | "YIELD" | "NOP" | "S2R" | "S2UR"
        | "ERRBAR" | "CGAERRBAR" | "NANOSLEEP" | "FENCE" | "CCTL" => Kind::Compute(Pipe::Control, 0),
        _ if opcode.starts_with('U') || opcode == "VOTEU" => Kind::Compute(Pipe::Uniform, 0),
        _ => Kind::Compute(Pipe::Integer, 0),
    }
}

fn product(opcode: &str, modifiers: &[&str], operands: &[&str]) -> Kind {
    const WARPS_IN_A_GROUP: u32 = 4;
    let shape = modifiers.iter().find(|modifier| modifier.starts_with(|first: char| first.is_ascii_digit()));
    let shape = shape.copied().unwrap_or_default();
    let sizes: Vec<&str> = match shape.strip_prefix("168") {
        _ if shape.contains('x') => shape.split('x').collect(),
        Some(depth) => vec!["16", "8", depth],
        None => vec!["8", "8", shape.get(2..).unwrap_or_default()],
    };
    let [rows, columns, depth] =
        std::array::from_fn(|axis| sizes.get(axis).and_then(|size| size.parse().ok()).unwrap_or(8));
    let (factors, element_bytes) = match &opcode[..1] {
        "D" => (Factors::Double, 8),
        "I" | "Q" => (Factors::Byte, 1),
        _ if modifiers.contains(&"TF32") => (Factors::Tf32, 4),
        _ if modifiers.contains(&"F32") => (Factors::Half, 2),
        _ => (Factors::HalfIntoHalf, 2),
    };
    if !opcode.ends_with("GMMA") {
        return Kind::Product { multiply_adds: rows * columns * depth, factors, shared_bytes: None };
    }
    // The first factor comes from registers or from shared memory, and the second is read once for all four warps.
    let shared_rows = if operands.get(1).is_some_and(|first| first.starts_with('R')) { 0 } else { rows };
    let shared_bytes = Some((shared_rows + columns) * depth * element_bytes / WARPS_IN_A_GROUP);
    Kind::Product { multiply_adds: rows * columns * depth / WARPS_IN_A_GROUP, factors, shared_bytes }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn control_bits_name_the_stall_and_the_scoreboards() {
        let read = Instruction::parse("S2R R9, SR_CTAID.X ;", 0x000e_2800_0000_2500, 1).control;
        assert_eq!(read, Control { stall: 4, result: Some(0), operands: None, awaited: 0 });
        let used = Instruction::parse("IMAD R9, R9, 0x500, R0 ;", 0x001f_ca00_078e_0200, 1).control;
        assert_eq!(used, Control { stall: 5, result: None, operands: None, awaited: 1 });
    }

    #[test]
    fn each_form_has_its_kind() {
        let product = |multiply_adds, factors, shared_bytes| Kind::Product { multiply_adds, factors, shared_bytes };
        for (text, kind, is_guarded) in [
            ("@!P0 LDS.U.128 R4, [R2+0x10] ;", Kind::Access { bytes: 16, may_be_shared: true }, true),
            ("STL.64 [R1+0x28], R2 ;", Kind::Local { bytes: 8, offset: 40, is_store: true }, false),
            ("HMMA.16816.F32.BF16 R4, R8, R12, R4 ;", product(2048, Factors::Half, None), false),
            ("HMMA.1688.F32.TF32 R4, R8, R12, R4 ;", product(1024, Factors::Tf32, None), false),
            ("DMMA.884 R4, R8, R12, R4 ;", product(256, Factors::Double, None), false),
            ("HGMMA.64x128x16.F32 R24, gdesc[UR4], R24, gsb0 ;", product(32768, Factors::Half, Some(1536)), false),
            ("DEPBAR.LE SB0, 0x2 ;", Kind::Await { scoreboard: 0, left: 2 }, false),
            ("BRA.U !UP0, `(.L_x_3) ;", Kind::Branch, true),
            ("@P0 CALL.REL.NOINC `(.L_x_3) ;", Kind::Branch, true),
        ] {
            let instruction = Instruction::parse(text, 0, 1);
            assert_eq!((instruction.kind, instruction.is_guarded), (kind, is_guarded), "{text}");
        }
    }
}
