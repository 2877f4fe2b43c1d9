//! Tells from a caller's x86-64 code whether it drops a call's result. In any doubt, it does not.

/// How far the code is followed.
const MOST_INSTRUCTIONS: usize = 48;
const MOST_INSTRUCTION_BYTES: usize = 15;

/// What one instruction means for `eax`.
#[derive(Debug, PartialEq)]
enum Effect {
    /// It leaves the register alone, and the next instruction is so many bytes on.
    Passes(isize),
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
    use Effect::{MayRead, Overwrites, Passes, Returns};
    let prefixes = code.iter().take(3).take_while(|byte| [0x2e, 0x64, 0x66, 0xf2, 0xf3].contains(byte)).count();
    let rex = if code[prefixes] & 0xf0 == 0x40 { code[prefixes] } else { 0 };
    let at = prefixes + usize::from(rex != 0);
    let rest = &code[at + 1..];
    let passes = |bytes: usize| Passes((at + 1 + bytes) as isize);
    let word = if code[..prefixes].contains(&0x66) { 2 } else { 4 };
    let Operands { bytes, is_register_eax, is_other_eax, has_eax_in_address } = operands(rest, rex);
    let reads_other = is_other_eax || has_eax_in_address;
    match code[at] {
        // Calls.
        0xe8 => Overwrites,
        0xff if rest[0] >> 3 & 7 == 2 && !reads_other => Overwrites,
        0xc3 => Returns,
        // Jumps.
        0xeb => Passes(at as isize + 2 + isize::from(rest[0] as i8)),
        0xe9 => Passes(at as isize + 5 + i32::from_le_bytes([rest[0], rest[1], rest[2], rest[3]]) as isize),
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
        0x83 | 0xc6 if !reads_other => passes(bytes + 1),
        0x81 | 0xc7 if !reads_other => passes(bytes + word),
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
    let mut callers = return_addresses.iter().copied().filter(|_| cfg!(target_arch = "x86_64"));
    let mut next = callers.next();
    for _ in 0..MOST_INSTRUCTIONS {
        let Some(address) = next else { break };
        // SAFETY: it is code that is about to run, and code is followed by more of its library.
        match effect(&unsafe { (address as *const [u8; MOST_INSTRUCTION_BYTES]).read() }) {
            Effect::Passes(bytes) => next = Some(address.wrapping_add_signed(bytes)),
            Effect::Returns => next = callers.next(),
            Effect::Overwrites => return true,
            Effect::MayRead => break,
        }
    }
    false
}
