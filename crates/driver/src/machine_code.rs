//! A kernel's machine code, which alone says how many registers it has and what a card runs.

use std::{
    borrow::Cow,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use lltm_estimate::MachineCode;
use lltm_protocol::control::{Assembler, SESSION_VARIABLE};
use lltm_system::{files, scratch::ScratchFolder};
use object::{Object, ObjectSection, ObjectSymbol, SymbolIndex};

use super::{
    declared,
    image::{self, Code},
    journal,
};

const REGISTER_COUNT: u8 = 0x2f;
const STACK_BYTES: u8 = 0x12;

/// One of a kernel's attributes, and the index of its symbol.
///
/// `.nv.info` is a list of a format, an attribute and 16 bits, which in one format are the size of what follows.
fn attribute(cubin: &[u8], kernel: &str, wanted: u8) -> Option<(u32, u32)> {
    const SIZED: u8 = 4;
    let file = object::File::parse(cubin).ok()?;
    let mut rest = file.section_by_name(".nv.info")?.data().ok()?;
    while let Some((&[format, attribute, low, high], after)) = rest.split_first_chunk() {
        let (value, after) =
            after.split_at_checked(if format == SIZED { u16::from_le_bytes([low, high]).into() } else { 0 })?;
        if let (true, &[symbol, value]) = (attribute == wanted, value.as_chunks().0) {
            let symbol = u32::from_le_bytes(symbol);
            if file.symbol_by_index(SymbolIndex(symbol as usize)).ok()?.name() == Ok(kernel) {
                return Some((u32::from_le_bytes(value), symbol));
            }
        }
        rest = after;
    }
    None
}

/// What `make` gives, which is kept in the cache. `make` gets a folder of its own.
fn cached(assembler: &Assembler, key: impl Hash, make: impl FnOnce(&Path) -> Option<Vec<u8>>) -> Option<Vec<u8>> {
    let mut hasher = DefaultHasher::new();
    (key, &assembler.tools).hash(&mut hasher);
    let path = assembler.cache.join(format!("{:016x}", hasher.finish()));
    fs::read(&path).ok().or_else(|| {
        let _pause = journal::pause_time_limits();
        let made = make(ScratchFolder::new("machine-code").ok()?.path())?;
        let _ = files::write_atomically(&path, |file| file.write_all(&made));
        Some(made)
    })
}

fn tool(assembler: &Assembler, name: &str) -> Command {
    let mut command = Command::new(assembler.tools.join(name));
    command.env_remove("LD_PRELOAD").env_remove(SESSION_VARIABLE).stdin(Stdio::null()).stderr(Stdio::null());
    command
}

/// The line of its text on which the kernel begins.
fn entry_line(ptx: &str, kernel: &str) -> Option<usize> {
    let names_it = |rest: &str| rest.trim_start().split(['(', ' ', '\t']).next() == Some(kernel);
    ptx.lines().position(|line| line.split_once(".entry").is_some_and(|(_, rest)| names_it(rest)))
}

/// What ptxas makes of the PTX, as a driver would.
fn assemble(code: &Code, kernel: &str) -> Option<Vec<u8>> {
    let assembler = declared::assembler()?;
    let ptx = code.texts.iter().find(|text| entry_line(text, kernel).is_some())?;
    let suffix = if image::target_name(ptx).is_some_and(|target| target.ends_with('a')) { "a" } else { "" };
    let architecture = format!("-arch=sm_{}{suffix}", declared::card().architecture);
    cached(&assembler, (ptx, kernel, &architecture, code.is_linked), |folder| {
        let source = folder.join("kernel.ptx");
        let cubin = folder.join("kernel.cubin");
        fs::write(&source, ptx).ok()?;
        let mut command = tool(&assembler, "ptxas");
        command.args([&architecture, "-lineinfo", "--entry", kernel]).args(code.is_linked.then_some("-c"));
        // A program that ignores SIGCHLD gets no status, so the file alone decides.
        let _ = command.arg(source).arg("-o").arg(&cubin).output();
        fs::read(cubin).ok().filter(|cubin| attribute(cubin, kernel, REGISTER_COUNT).is_some())
    })
}

pub fn registers(code: &Code, kernel: &str) -> Option<u32> {
    let count = |cubin: &[u8]| attribute(cubin, kernel, REGISTER_COUNT).map(|(count, _)| count);
    let found = code.cubin.as_deref().and_then(count).or_else(|| count(&assemble(code, kernel)?));
    if found.is_none() && journal::session().is_some() {
        let architecture = declared::card().architecture;
        journal::say_once(&format!(
            "note: ptxas is missing or failed, so registers are not counted; compile with -arch=sm_{architecture}"
        ));
    }
    found
}

/// The program's own, if that names the lines of the PTX that is run. Only it has the program's options for ptxas.
fn with_lines<'a>(code: &'a Code, kernel: &str) -> Option<Cow<'a, [u8]>> {
    let has_the_lines = |cubin: &&[u8]| {
        let embedded = image::texts_in_cubin(cubin).unwrap_or_default();
        matches!((&embedded[..], &code.texts[..]), ([own], [run]) if entry_line(own, kernel) == entry_line(run, kernel))
    };
    code.cubin.as_deref().filter(has_the_lines).map(Cow::Borrowed).or_else(|| assemble(code, kernel).map(Cow::Owned))
}

/// None without ptxas or nvdisasm.
pub fn disassemble(code: &Code, kernel: &str) -> Option<MachineCode> {
    let assembler = declared::assembler()?;
    let cubin = with_lines(code, kernel)?;
    let (registers, symbol) = attribute(&cubin, kernel, REGISTER_COUNT)?;
    // A recursive kernel's is all ones.
    let stack = attribute(&cubin, kernel, STACK_BYTES).map(|(bytes, _)| bytes).filter(|&bytes| bytes != u32::MAX);
    let listing = cached(&assembler, (&cubin, kernel), |folder| {
        let path = folder.join("kernel.cubin");
        fs::write(&path, &cubin).ok()?;
        let mut command = tool(&assembler, "nvdisasm");
        command.args(["-c", "-gp", "-hex", "-fun", &symbol.to_string()]).arg(path).stdout(Stdio::piped());
        let mut listing = Vec::new();
        let mut child = command.spawn().ok()?;
        let read = std::io::copy(child.stdout.as_mut()?, &mut listing);
        // As above, there may be no status.
        let has_failed = child.wait().is_ok_and(|status| !status.success());
        listing.dedup_by(|next, last| *next == b' ' && *last == b' ');
        (read.is_ok() && !has_failed && !listing.is_empty()).then_some(listing)
    })?;
    MachineCode::parse(&String::from_utf8_lossy(&listing), kernel, registers, stack.unwrap_or(0))
}
