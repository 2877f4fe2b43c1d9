//! Compiled code in the user's cache. A file is a hash of the rest, the length of the code, the code, and a report.

use std::{fs, io::Write, path::PathBuf};

use sha2::{Digest, Sha256};

use crate::{Error, Result, files};

pub fn hash(parts: &[&str]) -> String {
    hash_bytes(parts.join("\0").as_bytes())
}

pub fn hash_bytes(bytes: &[u8]) -> String {
    Sha256::digest(bytes).iter().take(12).map(|byte| format!("{byte:02x}")).collect()
}

pub struct Entry(PathBuf);

impl Entry {
    pub fn new(key: &[&str]) -> Result<Self> {
        let folder = files::cache_directory("kernels").map_err(|cause| Error::NotJudged(cause.to_string()))?;
        Ok(Self(folder.join(format!("{}.compiled", hash(key)))))
    }

    /// The code and the report, if there is a sound copy. A driver may crash on a damaged one.
    pub fn read(&self) -> Option<(Vec<u8>, String)> {
        let bytes = fs::read(&self.0).ok()?;
        let (_, body) =
            bytes.split_first_chunk::<32>().filter(|(digest, body)| Sha256::digest(body)[..] == digest[..])?;
        let (length, rest) = body.split_first_chunk()?;
        let (code, report) = rest.split_at_checked(u64::from_le_bytes(*length) as usize)?;
        Some((code.into(), String::from_utf8_lossy(report).into_owned()))
    }

    pub fn write(&self, code: &[u8], report: &str) -> Result<()> {
        let body = [&(code.len() as u64).to_le_bytes()[..], code, report.as_bytes()].concat();
        files::write_atomically(&self.0, |file| {
            file.write_all(&Sha256::digest(&body)).and_then(|()| file.write_all(&body))
        })
        .map_err(|cause| Error::NotJudged(format!("{cause}; make room on that disk, or set LLTM_CACHE_DIR")))
    }
}
