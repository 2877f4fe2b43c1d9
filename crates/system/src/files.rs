//! Reading with a size limit, and writing so that a file is whole or untouched.

use std::{
    fs::{self, File},
    io::{self, BufWriter, Read, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use rustix::fs::{Access, access};
use tempfile::NamedTempFile;

pub use crate::outputs::check_outputs;
use crate::{Error, Result};

pub fn read_bytes(path: &Path, limit_bytes: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(limit_bytes + 1).read_to_end(&mut bytes))
        .map_err(|cause| Error::file(path, cause))?;
    if bytes.len() as u64 > limit_bytes {
        return Err(Error::file(path, format!("larger than the limit of {} MiB", limit_bytes >> 20)));
    }
    Ok(bytes)
}

/// Reads UTF-8 text, without its byte-order mark.
pub fn read_text(path: &Path, limit_bytes: u64) -> Result<String> {
    let text = String::from_utf8(read_bytes(path, limit_bytes)?)
        .map_err(|_| Error::file(path, "not UTF-8 text; save it as UTF-8"))?;
    Ok(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))
}

/// Fails as [`write_atomically`] would, so that a bad path is found before the work is done.
pub fn check_writable(path: &Path) -> Result<()> {
    stage(path).map(drop).map_err(|cause| cannot_write(path, cause))
}

pub fn write_atomically(path: &Path, write: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        let (staged, target) = stage(path)?;
        let mut writer = BufWriter::new(staged.as_file());
        write(&mut writer)?;
        writer.flush()?;
        drop(writer);
        staged.as_file().sync_all()?;
        staged.persist(target).map(drop).map_err(|failure| failure.error)
    };
    attempt().map_err(|cause| cannot_write(path, cause))
}

/// A folder in the user's cache, made if it is missing.
pub fn cache_directory(name: &str) -> Result<PathBuf> {
    let chosen = std::env::var_os("LLTM_CACHE_DIR").filter(|value| !value.is_empty()).map(PathBuf::from);
    let root = chosen.or_else(|| Some(dirs::cache_dir()?.join("lltm-bench")));
    let folder = root.ok_or_else(|| Error::Unavailable("no cache directory; set LLTM_CACHE_DIR".into()))?.join(name);
    fs::create_dir_all(&folder)
        .map_err(|cause| Error::file(&folder, format!("{cause}; set LLTM_CACHE_DIR to a folder you can write")))?;
    Ok(folder)
}

/// A temporary file beside the real target, which a symbolic link may put elsewhere.
fn stage(path: &Path) -> io::Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).or_else(|_| std::path::absolute(path))?;
    let existing = fs::metadata(&target).ok();
    if existing.as_ref().is_some_and(|found| !found.is_file()) || target.to_string_lossy().ends_with('/') {
        return Err(io::Error::other("it is not a regular file"));
    }
    // Renaming over it would succeed, since that needs only the folder's permission.
    if existing
        .as_ref()
        .is_some_and(|found| found.permissions().readonly() || access(&target, Access::WRITE_OK).is_err())
    {
        return Err(io::Error::other("it is read-only"));
    }
    let folder = target.parent().filter(|folder| folder.is_dir());
    let folder = folder.ok_or_else(|| io::Error::other("its folder does not exist"))?;
    let permissions = existing.map_or(fs::Permissions::from_mode(0o666), |found| found.permissions());
    Ok((tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?, target))
}

fn cannot_write(path: &Path, cause: io::Error) -> Error {
    Error::Invalid(format!("cannot write {}: {cause}", path.display()))
}
