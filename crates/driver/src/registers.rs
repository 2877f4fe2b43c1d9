//! How many registers a kernel's machine code has. PTX does not say.

use std::{
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use lltm_protocol::control::SESSION_VARIABLE;
use lltm_system::{files, scratch::ScratchFolder};
use object::{Object, ObjectSection, ObjectSymbol, SymbolIndex};

use super::{
    image::{self, Code},
    journal::{self, session},
};

/// `.nv.info` is a list of a format, an attribute and 16 bits, which in one format are the size of what follows.
fn in_cubin(cubin: &[u8], kernel: &str) -> Option<u32> {
    const SIZED: u8 = 4;
    const REGISTER_COUNT: u8 = 0x2f;
    let file = object::File::parse(cubin).ok()?;
    let mut rest = file.section_by_name(".nv.info")?.data().ok()?;
    while let Some((&[format, attribute, low, high], after)) = rest.split_first_chunk() {
        let (value, after) =
            after.split_at_checked(if format == SIZED { u16::from_le_bytes([low, high]).into() } else { 0 })?;
        if let (REGISTER_COUNT, &[symbol, count]) = (attribute, value.as_chunks().0) {
            let symbol = file.symbol_by_index(SymbolIndex(u32::from_le_bytes(symbol) as usize)).ok()?;
            if symbol.name() == Ok(kernel) {
                return Some(u32::from_le_bytes(count));
            }
        }
        rest = after;
    }
    None
}

fn assemble(assembler: &Path, ptx: &str, is_linked: bool, kernel: &str, architecture: u32) -> Option<u32> {
    let folder = ScratchFolder::new("registers").ok()?;
    let source = folder.path().join("kernel.ptx");
    let cubin = folder.path().join("kernel.cubin");
    fs::write(&source, ptx).ok()?;
    let suffix = if image::target_name(ptx).is_some_and(|target| target.ends_with('a')) { "a" } else { "" };
    let mut command = Command::new(assembler);
    command.arg(format!("-arch=sm_{architecture}{suffix}")).args(["--entry", kernel]).args(is_linked.then_some("-c"));
    command.arg(source).arg("-o").arg(&cubin).env_remove("LD_PRELOAD").env_remove(SESSION_VARIABLE);
    // A program that ignores SIGCHLD gets no status, so the file alone decides.
    let _ = command.stdin(Stdio::null()).output();
    in_cubin(&fs::read(cubin).ok()?, kernel)
}

/// From the machine code that the card would run, or else from what ptxas makes of the PTX, as a driver would.
pub fn count(code: &Code, kernel: &str, architecture: u32) -> Option<u32> {
    if let Some(count) = code.cubin.as_deref().and_then(|cubin| in_cubin(cubin, kernel)) {
        return Some(count);
    }
    let session = session()?;
    let entry = format!(".entry {kernel}");
    let ptx = code.texts.iter().find(|text| text.contains(&entry))?;
    let mut hasher = DefaultHasher::new();
    (ptx, kernel, architecture, &session.assembler).hash(&mut hasher);
    let path = session.registers.join(format!("{:016x}", hasher.finish()));
    if let Some(count) = fs::read_to_string(&path).ok().and_then(|text| text.parse().ok()) {
        return Some(count);
    }
    let _pause = journal::pause_time_limits();
    let assembled =
        session.assembler.as_ref().and_then(|tool| assemble(tool, ptx, code.is_linked, kernel, architecture));
    match assembled {
        Some(count) => drop(files::write_atomically(&path, |file| write!(file, "{count}"))),
        None => journal::say_once(&format!(
            "note: ptxas is missing or failed, so registers are not counted; compile with -arch=sm_{architecture}"
        )),
    }
    assembled
}
