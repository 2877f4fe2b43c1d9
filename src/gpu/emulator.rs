//! Loads the stand-in driver that runs kernels on the CPU, and reads its fault reports.
#![allow(unsafe_code)]

use std::{
    ffi::CStr,
    fs::File,
    io::{self, Write},
    os::fd::{AsRawFd, FromRawFd},
    path::{Path, PathBuf},
    process::Command,
    sync::Mutex,
};

pub use control::LltmExtent;

use crate::{Error, Result};

#[allow(clippy::undocumented_unsafe_blocks, clippy::missing_safety_doc)]
mod control {
    include!(concat!(env!("OUT_DIR"), "/control.rs"));
}

pub const DRIVER: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcuda.so"));

pub struct Emulator(control::Control);

impl Emulator {
    /// Its soname is `libcuda.so`, so cudarc finds it from now on, ahead of any real driver.
    pub(super) fn load() -> Result<Self> {
        // SAFETY: the library is ours, and has the functions of the header that the bindings came from.
        let control = unsafe { control::Control::new(embedded_file(DRIVER)?) };
        control.map(Self).map_err(|cause| Error::Unavailable(format!("cannot load the emulator: {cause:?}")))
    }

    /// Says what this thread's next launches may touch. The names must be static.
    pub(crate) fn declare(&self, extents: &[LltmExtent], seconds: f64) {
        // SAFETY: the driver copies that many extents.
        unsafe { self.0.lltm_emulator_declare(extents.as_ptr(), extents.len() as _, seconds) }
    }

    /// How many launches this thread has made.
    pub fn launches(&self) -> u64 {
        // SAFETY: it reads a thread-local counter.
        unsafe { self.0.lltm_emulator_launches() }
    }

    /// How many bytes this thread has had the driver fill.
    pub fn filled_bytes(&self) -> u64 {
        // SAFETY: it reads a thread-local counter.
        unsafe { self.0.lltm_emulator_filled_bytes() }
    }

    /// Why this thread's last launch failed, with the source lines of `module`.
    pub(crate) fn fault(&self, module: &Path) -> Option<String> {
        // SAFETY: the string is this thread's own, and lives until its next launch.
        let raw = unsafe { CStr::from_ptr(self.0.lltm_emulator_fault()) }.to_string_lossy();
        let mut pieces = raw.split("@{");
        let head = pieces.next().filter(|head| !head.is_empty())?.to_owned();
        Some(pieces.filter_map(|piece| piece.split_once('}')).fold(head, |text, (address, rest)| {
            text + &source_line(module, address).unwrap_or_else(|| format!("offset 0x{address}")) + rest
        }))
    }
}

/// The innermost line that is not in one of our headers, and the lines that it was inlined into.
fn source_line(module: &Path, address: &str) -> Option<String> {
    let printed = Command::new("addr2line").args(["-i", "-s", "-e"]).arg(module).arg(address).output().ok()?.stdout;
    let ours = ["lltm.h:", "cuda_runtime.h:", "atomics.h:", "maths.h:", "vectors.h:", "warp.h:", "cmath:", "??"];
    let printed = String::from_utf8_lossy(&printed);
    let lines = printed.lines().filter(|line| !ours.iter().any(|name| line.starts_with(name)));
    let lines: Vec<&str> = lines.filter_map(|line| line.split(" (discriminator").next()).take(2).collect();
    (!lines.is_empty()).then(|| lines.join(", called from "))
}

/// A path to bytes of this program. They stay in memory, so that no folder needs to be writable.
pub fn embedded_file(bytes: &'static [u8]) -> Result<PathBuf> {
    static FILES: Mutex<Vec<(usize, File)>> = Mutex::new(Vec::new());
    let mut files = FILES.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    let key = bytes.as_ptr() as usize;
    let index = files.iter().position(|file| file.0 == key).unwrap_or(files.len());
    if index == files.len() {
        let file =
            memory_file(bytes).map_err(|cause| Error::Unavailable(format!("cannot unpack the emulator: {cause}")))?;
        files.push((key, file));
    }
    // Not /proc/self, which would mean addr2line's own process to it.
    let process = std::fs::canonicalize("/proc/self").map_err(|cause| Error::file(Path::new("/proc/self"), cause))?;
    Ok(process.join(format!("fd/{}", files[index].1.as_raw_fd())))
}

fn memory_file(bytes: &[u8]) -> io::Result<File> {
    // SAFETY: the name is a C string.
    let descriptor = unsafe { libc::memfd_create(c"lltm-emulator".as_ptr(), libc::MFD_CLOEXEC) };
    if descriptor < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut file = unsafe { File::from_raw_fd(descriptor) };
    file.write_all(bytes).map(|()| file)
}
