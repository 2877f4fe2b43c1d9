//! Finds the PTX in what a program loads: a fatbin, a cubin, or PTX itself.

use std::{borrow::Cow, io::Read};

use object::{Object, ObjectSection};

use super::{pointers::In, python, status::Status};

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

/// What a card would run of an image.
#[derive(Debug, Default, PartialEq)]
pub struct Code {
    /// The PTX of each module.
    pub texts: Vec<String>,
    /// Whether they were compiled apart, and may use each other's functions and variables.
    pub is_linked: bool,
    /// The machine code, unless the card's driver would have to compile the PTX.
    pub cubin: Option<Vec<u8>>,
}

/// Comes before each module in the image that the linking calls make.
pub const LINKED_MODULE: &str = "\n// linked module\n";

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

/// The fatbins that were linked to make a program's, if it was built with `-rdc=true`.
pub fn linked_parts(image: In<u8>) -> std::result::Result<Vec<Vec<u8>>, Status> {
    const WITH_PARTS: u8 = 2;
    let is_wrapper = (0..4).all(|index| image.at(index) == Ok(WRAPPER_MAGIC[index]));
    if !is_wrapper || image.at(4)? != WITH_PARTS {
        return Ok(Vec::new());
    }
    let list = image.cast::<In<In<u8>>>().at(2)?;
    (0..).map_while(|index| list.at(index).ok().filter(|part| part.address() != 0)).map(bytes_at).collect()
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
pub fn texts_in_cubin(cubin: &[u8]) -> Result<Vec<String>> {
    let file = object::File::parse(cubin).map_err(|_| Unusable::Damaged)?;
    let sections =
        file.sections().filter(|section| section.name().is_ok_and(|name| name.starts_with(".nv_debug_ptx_txt")));
    let texts: Vec<String> = sections
        .map(|section| section.data().map(text))
        .collect::<object::Result<_>>()
        .map_err(|_| Unusable::Damaged)?;
    if texts.is_empty() { Err(Unusable::NoPtx) } else { Ok(texts) }
}

fn cubin_architecture(cubin: &[u8]) -> Result<u32> {
    const FLAGS: usize = 48;
    let abi_version = field(cubin, 8, 1)?;
    Ok(field(cubin, if abi_version >= 8 { FLAGS + 1 } else { FLAGS }, 1)? as u32)
}

/// `90a` for `.target sm_90a`.
pub fn target_name(ptx: &str) -> Option<&str> {
    let target = ptx.lines().find_map(|line| line.trim().strip_prefix(".target"))?.trim().strip_prefix("sm_")?;
    target.split(|letter: char| !letter.is_ascii_alphanumeric()).next()
}

fn target_of(ptx: &str) -> Option<u32> {
    target_name(ptx)?.trim_end_matches(char::is_alphabetic).parse().ok()
}

/// A card runs the newest machine code of its own generation, and else compiles the newest PTX that is not too new.
fn code_in_fatbin(fatbin: &[u8], card: u32) -> Result<Code> {
    let entries = entries(fatbin)?;
    let newest = |fits: &dyn Fn(&Entry) -> bool| {
        entries.iter().filter(|entry| fits(entry)).max_by_key(|entry| entry.architecture)
    };
    let machine_code = newest(&|entry| !entry.is_ptx && runs_on(entry.architecture, card));
    let most = machine_code.map_or(card, |cubin| cubin.architecture);
    let ptx = newest(&|entry| entry.is_ptx && entry.architecture <= most);
    let cubin = machine_code.map(|entry| entry.unpack().map(Cow::into_owned)).transpose()?;
    let embedded = match &cubin {
        Some(cubin) if ptx.is_none_or(|ptx| ptx.architecture < most) => texts_in_cubin(cubin),
        _ => Err(Unusable::OtherArchitecture),
    };
    let texts = match (embedded, ptx) {
        (Ok(embedded), Some(ptx)) if target_of(&embedded[0]) != Some(ptx.architecture) => embedded,
        (_, Some(ptx)) => vec![text(&ptx.unpack()?)],
        (embedded, None) => embedded?,
    };
    Ok(Code { is_linked: texts.len() > 1, texts, cubin })
}

/// The code that a card of this architecture would run.
pub fn code_in(image: &[u8], card: u32) -> Result<Code> {
    if image.starts_with(&FATBIN_MAGIC) {
        return code_in_fatbin(image, card);
    } else if image.starts_with(&ELF_MAGIC) {
        runs_on(cubin_architecture(image)?, card).then_some(()).ok_or(Unusable::OtherArchitecture)?;
        let texts = texts_in_cubin(image)?;
        let texts = ptx_from_triton(image, &texts[0]).map_or(texts, |ptx| vec![ptx]);
        return Ok(Code { is_linked: texts.len() > 1, texts, cubin: Some(image.into()) });
    }
    let whole = text(image);
    let texts: Vec<String> = whole.split(LINKED_MODULE).filter(|text| !text.is_empty()).map(Into::into).collect();
    match texts.iter().map(|text| target_of(text)).collect::<Option<Vec<_>>>().and_then(|all| all.into_iter().max()) {
        Some(target) if target > card => Err(Unusable::OtherArchitecture),
        Some(_) => Ok(Code { texts, is_linked: whole.starts_with(LINKED_MODULE), cubin: None }),
        None => Err(Unusable::Damaged),
    }
}

/// As [`code_in`], for an image that was linked from these parts. Only they have the source lines.
pub fn linked_code_in(image: &[u8], parts: &[Vec<u8>], card: u32) -> Result<Code> {
    if parts.is_empty() {
        return code_in(image, card);
    }
    let entries = entries(image)?;
    let fitting = entries.iter().filter(|entry| !entry.is_ptx && runs_on(entry.architecture, card));
    let cubin = fitting.max_by_key(|entry| entry.architecture).map(|entry| entry.unpack().map(Cow::into_owned));
    let codes: Vec<Result<Code>> = parts.iter().map(|part| code_in(part, card)).collect();
    let texts: Vec<String> = codes.iter().flatten().flat_map(|code| code.texts.iter().cloned()).collect();
    // The device's runtime library is among the parts, and has no PTX.
    match codes.into_iter().find_map(Result::err) {
        Some(cause) if texts.is_empty() => Err(cause),
        _ => Ok(Code { texts, is_linked: true, cubin: cubin.transpose()? }),
    }
}

/// Triton loads a cubin, and keeps the PTX with its source lines beside that cubin in its cache.
fn ptx_from_triton(cubin: &[u8], embedded: &str) -> Option<String> {
    let (_, after) = embedded.split_once(".entry")?;
    let kernel = after.split('(').next()?.trim();
    let folders = std::fs::read_dir(std::env::var_os("TRITON_CACHE_DIR")?).ok()?;
    let mut paths = folders.flatten().map(|folder| folder.path().join(format!("{kernel}.cubin")));
    let path = paths.find(|path| std::fs::read(path).is_ok_and(|bytes| bytes.starts_with(cubin)))?;
    let ptx = std::fs::read_to_string(path.with_extension("ptx")).ok()?;
    // The cache's key lacks the file's path, so that may be another's with the same kernel.
    let first_file = ptx.lines().find(|line| line.split_whitespace().take(2).eq([".file", "1"]));
    Some(match (first_file, python::triton_file().filter(|path| !path.contains(['"', '\\']))) {
        (Some(line), Some(path)) => ptx.replacen(line, &format!(".file 1 \"{path}\""), 1),
        _ => ptx,
    })
}
