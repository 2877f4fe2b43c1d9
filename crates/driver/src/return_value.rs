//! Tells from a caller's x86-64 code whether it drops a call's result. In any doubt, it does not.

/// How far the code is followed.
const MOST_INSTRUCTIONS: usize = 48;
const MOST_INSTRUCTION_BYTES: usize = 15;

/// What one instruction means for `eax`.
#[derive(Debug, PartialEq)]
enum Effect {
    /// It leaves the register alone, and the next instruction is so many bytes on.
    Passes(isize),
    /// It leaves the register alone, and either of these comes next.
    Branches([isize; 2]),
    Overwrites,
    Returns,
    MayRead,
}

/// The operands of an instruction with a ModRM byte.
struct Operands {
    bytes: usize,
    is_register_eax: bool,
    is_other_eax: bool,
    has_eax_in_address: bool,
}

fn operands(code: &[u8], rex: u8) -> Operands {
    let mode = code[0] >> 6;
    let other = code[0] & 7;
    let has_index_byte = mode != 3 && other == 4;
    let base = if has_index_byte { code[1] & 7 } else { other };
    let is_base_eax = base == 0 && rex & 1 == 0;
    let displacement = match mode {
        1 => 1,
        2 => 4,
        0 if base == 5 => 4,
        _ => 0,
    };
    Operands {
        bytes: 1 + usize::from(has_index_byte) + displacement,
        is_register_eax: code[0] >> 3 & 7 == 0 && rex & 4 == 0,
        is_other_eax: mode == 3 && is_base_eax,
        has_eax_in_address: mode != 3 && is_base_eax || has_index_byte && code[1] >> 3 & 7 == 0 && rex & 2 == 0,
    }
}

fn effect(code: &[u8; MOST_INSTRUCTION_BYTES]) -> Effect {
    use Effect::{Branches, MayRead, Overwrites, Passes, Returns};
    let prefixes = code.iter().take(3).take_while(|byte| [0x2e, 0x64, 0x66, 0xf2, 0xf3].contains(byte)).count();
    let rex = if code[prefixes] & 0xf0 == 0x40 { code[prefixes] } else { 0 };
    let at = prefixes + usize::from(rex != 0);
    let rest = &code[at + 1..];
    let passes = |bytes: usize| Passes((at + 1 + bytes) as isize);
    let word = if code[..prefixes].contains(&0x66) { 2 } else { 4 };
    let Operands { bytes, is_register_eax, is_other_eax, has_eax_in_address } = operands(rest, rex);
    let reads_other = is_other_eax || has_eax_in_address;
    let near = at as isize + 2 + isize::from(rest[0] as i8);
    let far = |from: usize| {
        (at + from + 5) as isize + i32::from_le_bytes(std::array::from_fn(|byte| rest[from + byte])) as isize
    };
    match code[at] {
        // Calls.
        0xe8 => Overwrites,
        0xff if rest[0] >> 3 & 7 == 2 && !reads_other => Overwrites,
        0xc3 => Returns,
        // Jumps.
        0xeb => Passes(near),
        0xe9 => Passes(far(0)),
        0x70..=0x7f => Branches([near, at as isize + 2]),
        0x0f if rest[0] & 0xf0 == 0x80 => Branches([far(1), at as isize + 6]),
        // nop, leave, and pushes and pops of other registers.
        0x90 | 0xc9 | 0x51..=0x57 | 0x59..=0x5f => passes(0),
        0x50 | 0x58 if rex & 1 != 0 => passes(0),
        // Moves of constants.
        0xb8 if rex & 1 == 0 => Overwrites,
        0xb8..=0xbf => passes(if rex & 8 == 0 { word } else { 8 }),
        0xc7 if is_other_eax => Overwrites,
        // mov, lea and movsxd to a register, mov from one, and xor with itself.
        0x8b | 0x8d | 0x63 if is_register_eax && !reads_other => Overwrites,
        0x89 if is_other_eax && !is_register_eax => Overwrites,
        0x31 if is_other_eax && is_register_eax => Overwrites,
        0x01 | 0x03 | 0x29 | 0x2b | 0x31 | 0x39 | 0x3b | 0x63 | 0x85 | 0x89 | 0x8b | 0x8d
            if !is_register_eax && !reads_other =>
        {
            passes(bytes)
        }
        0x80 | 0x83 | 0xc6 if !reads_other => passes(bytes + 1),
        0x81 | 0xc7 if !reads_other => passes(bytes + word),
        // movzx and movsx.
        0x0f if [0xb6, 0xb7, 0xbe, 0xbf].contains(&rest[0]) => match operands(&rest[1..], rex) {
            Operands { is_other_eax: true, .. } | Operands { has_eax_in_address: true, .. } => MayRead,
            Operands { is_register_eax: true, .. } if word == 4 => Overwrites,
            Operands { bytes, .. } => passes(1 + bytes),
        },
        // Long nops, and moves and clearing of vectors.
        0x0f if [0x10, 0x11, 0x1f, 0x28, 0x29, 0x57, 0x6f, 0x7f, 0xd6, 0xef].contains(&rest[0]) => {
            let vector = operands(&rest[1..], rex);
            if vector.has_eax_in_address && rest[0] != 0x1f { MayRead } else { passes(1 + vector.bytes) }
        }
        _ => MayRead,
    }
}

/// The addresses are those to which the call and its callers return, innermost first.
pub fn is_dropped(return_addresses: &[usize]) -> bool {
    cfg!(target_arch = "x86_64") && is_dropped_on_return(return_addresses, MOST_INSTRUCTIONS)
}

fn is_dropped_on_return(callers: &[usize], instructions: usize) -> bool {
    callers.split_first().is_some_and(|(&address, outer)| is_dropped_from(address, outer, instructions))
}

/// On every path.
fn is_dropped_from(address: usize, callers: &[usize], instructions: usize) -> bool {
    let Some(left) = instructions.checked_sub(1) else { return false };
    let goes_on = |bytes, left| is_dropped_from(address.wrapping_add_signed(bytes), callers, left);
    // SAFETY: it is code that may be about to run, and code is followed by more of its library.
    match effect(&unsafe { (address as *const [u8; MOST_INSTRUCTION_BYTES]).read() }) {
        Effect::Passes(bytes) => goes_on(bytes, left),
        // Each fork shortens its paths, which bounds their number.
        Effect::Branches(targets) => targets.into_iter().all(|bytes| goes_on(bytes, left * 2 / 3)),
        Effect::Returns => is_dropped_on_return(callers, left),
        Effect::Overwrites => true,
        Effect::MayRead => false,
    }
}
