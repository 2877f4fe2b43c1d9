//! Finds the PTX in what a program loads: a fatbin, a cubin, or PTX itself.

use std::{borrow::Cow, io::Read};

use object::{Object, ObjectSection};

use super::{pointers::In, status::Status};

const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();
const FATBIN_MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const ELF_MAGIC: [u8; 4] = *b"\x7fELF";
const FATBIN_HEADER_BYTES: usize = 16;
const ELF_HEADER_BYTES: usize = 64;
const MOST_UNPACKED_BYTES: usize = 1 << 30;

#[derive(Debug, PartialEq)]
pub enum Unusable {
    Damaged,
    /// A card would refuse it too.
    OtherArchitecture,
    /// A card would run it.
    NoPtx,
}

type Result<T> = std::result::Result<T, Unusable>;

/// A little-endian number of so many bytes.
fn field(bytes: &[u8], offset: usize, width: usize) -> Result<usize> {
    let bytes = bytes.get(offset..offset + width).ok_or(Unusable::Damaged)?;
    Ok(bytes.iter().rev().fold(0, |value, &byte| value << 8 | usize::from(byte)))
}

fn length_in_header(header: &[u8]) -> Result<usize> {
    if header.starts_with(&FATBIN_MAGIC) {
        return Ok(field(header, 6, 2)?.saturating_add(field(header, 8, 8)?));
    }
    // An ELF file ends with its table of segments or of sections.
    let end = |offset, entry_bytes, entries| {
        Ok(field(header, offset, 8)?.saturating_add(field(header, entry_bytes, 2)? * field(header, entries, 2)?))
    };
    Ok(end(32, 54, 56)?.max(end(40, 58, 60)?))
}

/// A caller gives no length, so it is read from the image.
pub fn bytes_at(image: In<u8>) -> std::result::Result<Vec<u8>, Status> {
    // Text may be shorter than a magic number.
    let starts_with = |magic: [u8; 4]| (0..4).all(|index| image.at(index) == Ok(magic[index]));
    let header_bytes = if starts_with(WRAPPER_MAGIC) {
        return bytes_at(image.cast::<In<u8>>().at(1)?);
    } else if starts_with(FATBIN_MAGIC) {
        FATBIN_HEADER_BYTES
    } else if starts_with(ELF_MAGIC) {
        ELF_HEADER_BYTES
    } else {
        return Ok(image.c_string()?.to_bytes().into());
    };
    let length = length_in_header(image.slice(header_bytes)?).ok().filter(|&bytes| bytes <= MOST_UNPACKED_BYTES);
    Ok(image.slice(length.ok_or(Status::InvalidImage)?)?.into())
}

struct Entry<'a> {
    is_ptx: bool,
    architecture: u32,
    header: &'a [u8],
    payload: &'a [u8],
}

impl Entry<'_> {
    fn unpack(&self) -> Result<Cow<'_, [u8]>> {
        const LZ4: usize = 0x2000;
        const ZSTANDARD: usize = 0x8000;
        let flags = field(self.header, 40, 8)?;
        if flags & (LZ4 | ZSTANDARD) == 0 {
            return Ok(self.payload.into());
        }
        let packed = self.payload.get(..field(self.header, 16, 4)?).ok_or(Unusable::Damaged)?;
        let bytes = field(self.header, 56, 8)?.min(MOST_UNPACKED_BYTES);
        if flags & LZ4 != 0 {
            return lz4_flex::block::decompress(packed, bytes).map(Cow::Owned).map_err(|_| Unusable::Damaged);
        }
        let decoder = ruzstd::decoding::StreamingDecoder::new(packed).map_err(|_| Unusable::Damaged)?;
        let mut unpacked = Vec::new();
        decoder.take(bytes as u64).read_to_end(&mut unpacked).map_err(|_| Unusable::Damaged)?;
        Ok(unpacked.into())
    }
}

fn entries(fatbin: &[u8]) -> Result<Vec<Entry<'_>>> {
    const PTX: usize = 1;
    const CUBIN: usize = 2;
    let mut rest = fatbin.get(field(fatbin, 6, 2)?..length_in_header(fatbin)?).ok_or(Unusable::Damaged)?;
    let mut entries = Vec::new();
    while !rest.is_empty() {
        let (header, after) = rest.split_at_checked(field(rest, 4, 4)?).ok_or(Unusable::Damaged)?;
        let (payload, after) = after.split_at_checked(field(header, 8, 8)?).ok_or(Unusable::Damaged)?;
        let kind = field(header, 0, 2)?;
        let architecture = field(header, 28, 4)? as u32;
        if [PTX, CUBIN].contains(&kind) {
            entries.push(Entry { is_ptx: kind == PTX, architecture, header, payload });
        }
        rest = after;
    }
    Ok(entries)
}

/// Zeros pad PTX in a fatbin, and end its lines in a cubin.
fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace('\0', "\n")
}

fn runs_on(machine_code: u32, card: u32) -> bool {
    machine_code / 10 == card / 10 && machine_code <= card
}

/// `-lineinfo` leaves the PTX in a cubin, without its source lines.
fn ptx_in_cubin(cubin: &[u8]) -> Result<String> {
    let file = object::File::parse(cubin).map_err(|_| Unusable::Damaged)?;
    let section = file.section_by_name(".nv_debug_ptx_txt").ok_or(Unusable::NoPtx)?;
    section.data().map(text).map_err(|_| Unusable::Damaged)
}

fn cubin_architecture(cubin: &[u8]) -> Result<u32> {
    const FLAGS: usize = 48;
    let abi_version = field(cubin, 8, 1)?;
    Ok(field(cubin, if abi_version >= 8 { FLAGS + 1 } else { FLAGS }, 1)? as u32)
}

fn target_of(ptx: &str) -> Option<u32> {
    let target = ptx.lines().find_map(|line| line.trim().strip_prefix(".target"))?.trim().strip_prefix("sm_")?;
    target.split(|letter: char| !letter.is_ascii_digit()).next()?.parse().ok()
}

/// A card runs the newest machine code of its own generation, and else compiles the newest PTX that is not too new.
fn ptx_in_fatbin(fatbin: &[u8], card: u32) -> Result<String> {
    let entries = entries(fatbin)?;
    let newest = |fits: &dyn Fn(&Entry) -> bool| {
        entries.iter().filter(|entry| fits(entry)).max_by_key(|entry| entry.architecture)
    };
    let cubin = newest(&|entry| !entry.is_ptx && runs_on(entry.architecture, card));
    let ptx = newest(&|entry| entry.is_ptx && entry.architecture <= cubin.map_or(card, |cubin| cubin.architecture));
    let embedded = match cubin {
        Some(cubin) if ptx.is_none_or(|ptx| ptx.architecture < cubin.architecture) => ptx_in_cubin(&cubin.unpack()?),
        _ => Err(Unusable::OtherArchitecture),
    };
    match (embedded, ptx) {
        (Ok(embedded), Some(ptx)) if target_of(&embedded) != Some(ptx.architecture) => Ok(embedded),
        (_, Some(ptx)) => Ok(text(&ptx.unpack()?)),
        (embedded, None) => embedded,
    }
}

/// The PTX of the code that a card of this architecture would run.
pub fn ptx_in(image: &[u8], card: u32) -> Result<String> {
    if image.starts_with(&FATBIN_MAGIC) {
        return ptx_in_fatbin(image, card);
    } else if image.starts_with(&ELF_MAGIC) {
        let fits = runs_on(cubin_architecture(image)?, card);
        return if fits { ptx_in_cubin(image) } else { Err(Unusable::OtherArchitecture) };
    }
    let ptx = text(image);
    match target_of(&ptx) {
        Some(target) if target > card => Err(Unusable::OtherArchitecture),
        Some(_) => Ok(ptx),
        None => Err(Unusable::Damaged),
    }
}

pub fn is_cubin(image: &[u8]) -> bool {
    image.starts_with(&ELF_MAGIC)
}

/// Triton loads a cubin, and keeps the PTX with its source lines beside that cubin in its cache.
pub fn ptx_from_triton(cubin: &[u8], embedded: &str) -> Option<String> {
    let (_, after) = embedded.split_once(".entry")?;
    let kernel = after.split('(').next()?.trim();
    let folders = std::fs::read_dir(std::env::var_os("TRITON_CACHE_DIR")?).ok()?;
    let mut paths = folders.flatten().map(|folder| folder.path().join(format!("{kernel}.cubin")));
    let path = paths.find(|path| std::fs::read(path).is_ok_and(|bytes| bytes.starts_with(cubin)))?;
    std::fs::read_to_string(path.with_extension("ptx")).ok()
}
