//! Compiled code in the user's cache. A file is a hash of the rest, the length of the code, the code, and a report.

use std::{fs, io::Write};

use sha2::{Digest, Sha256};

use crate::{Result, files};

pub fn hash(parts: &[&str]) -> String {
    Sha256::digest(parts.join("\0")).iter().take(12).map(|byte| format!("{byte:02x}")).collect()
}

/// Compiles unless the cache has a sound copy. A driver may crash on a damaged one.
pub fn remembered(key: &[&str], compile: impl FnOnce() -> Result<(Vec<u8>, String)>) -> Result<(Vec<u8>, String)> {
    let path = files::cache_directory("kernels")?.join(format!("{}.compiled", hash(key)));
    if let Some(found) = fs::read(&path).ok().and_then(|bytes| unpack(&bytes)) {
        return Ok(found);
    }
    let (code, report) = compile()?;
    let body = [&(code.len() as u64).to_le_bytes()[..], &code, report.as_bytes()].concat();
    files::write_atomically(&path, |file| file.write_all(&Sha256::digest(&body)).and_then(|()| file.write_all(&body)))?;
    Ok((code, report))
}

fn unpack(bytes: &[u8]) -> Option<(Vec<u8>, String)> {
    let (_, body) = bytes.split_first_chunk::<32>().filter(|(digest, body)| Sha256::digest(body)[..] == digest[..])?;
    let (length, rest) = body.split_first_chunk()?;
    let (code, report) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
    Some((code.into(), String::from_utf8_lossy(report).into_owned()))
}
