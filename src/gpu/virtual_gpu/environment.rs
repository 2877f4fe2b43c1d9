//! The environment in which a command meets the virtual GPU.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::{ErrorKind, Write},
    os::{
        fd::AsRawFd,
        unix::{ffi::OsStrExt, fs::symlink},
    },
    path::{Path, PathBuf},
    process::Command,
};

use sha2::{Digest, Sha256};

use super::{
    Card, DRIVER_NAME, LIBRARY, Options,
    control::{Companion, SESSION_VARIABLE, Session},
    toolkit,
};
use crate::{Error, Result, files};

/// libtorch's CUDA operations, run on the CPU. Empty if it could not be built.
const HOST_OPERATIONS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/host-operations"));
/// The other names by which programs look for the library.
const ALIASES: [&str; 2] = ["libcuda.so", "libnvidia-ml.so.1"];
const CACHE: &str = "virtual-gpu";

pub struct Settings {
    pub card: Card,
    pub devices: usize,
    pub options: Options,
}

/// A folder in the cache whose name depends on `contents` alone.
pub(super) fn folder_for(kind: &str, contents: &[&[u8]]) -> Result<PathBuf> {
    let digest = contents.iter().fold(Sha256::new(), |digest, bytes| digest.chain_update(bytes)).finalize();
    let digits: String = digest[..8].iter().map(|byte| format!("{byte:02x}")).collect();
    let folder = files::cache_directory(&format!("{CACHE}/{kind}-{digits}"))?;
    std::path::absolute(&folder).map_err(|cause| Error::file(&folder, cause))
}

/// Another run may be making the same link.
pub(super) fn link(target: &Path, link: &Path) -> Result<()> {
    match symlink(target, link) {
        Err(cause) if cause.kind() != ErrorKind::AlreadyExists => Err(Error::file(link, cause)),
        _ => Ok(()),
    }
}

/// A damaged copy is replaced.
pub(super) fn unpack(path: &Path, bytes: &[u8]) -> Result<()> {
    if fs::read(path).is_ok_and(|found| found == bytes) {
        return Ok(());
    }
    files::write_atomically(path, |file| file.write_all(bytes))
}

/// Puts the folders before those that the variable already lists.
pub(super) fn prepend(command: &mut Command, variable: &str, folders: &[&Path]) {
    let mut list: Vec<OsString> = folders.iter().map(Into::into).collect();
    list.extend(env::var_os(variable).filter(|list| !list.is_empty()));
    command.env(variable, list.join(OsStr::new(":")));
}

/// The loader would only warn, and run the command with no virtual GPU.
#[allow(unsafe_code)]
fn check_loadable(library: &Path) -> Result<()> {
    let remedy = "set LLTM_CACHE_DIR to another folder";
    if library.as_os_str().as_bytes().iter().any(|byte| b": ;".contains(byte)) {
        return Err(Error::file(
            library,
            format!("LD_PRELOAD takes no path with a space, colon or semicolon; {remedy}"),
        ));
    }
    // It is mapped as the loader would map it. Once loaded, it would stay and be taken for this process's driver.
    let file = fs::File::open(library).map_err(|cause| Error::file(library, cause))?;
    // SAFETY: the mapping is new, and is removed without being touched.
    let is_mapped = unsafe {
        let page = libc::mmap(std::ptr::null_mut(), 1, libc::PROT_EXEC, libc::MAP_PRIVATE, file.as_raw_fd(), 0);
        page != libc::MAP_FAILED && libc::munmap(page, 1) == 0
    };
    let cause = std::io::Error::last_os_error();
    if is_mapped {
        Ok(())
    } else {
        Err(Error::Unavailable(format!("cannot load {}: {cause}; {remedy}", library.display())))
    }
}

fn preload(command: &mut Command, library: &Path) {
    let others = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = others.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    // An outer `emulate` may have put its own driver there.
    let others = others.filter(|other| !other.is_empty() && !Path::new(other).ends_with(DRIVER_NAME));
    // Ours goes last, since a sanitiser's runtime must be first.
    command.env("LD_PRELOAD", others.chain([library.as_os_str()]).collect::<Vec<_>>().join(OsStr::new(":")));
}

/// Makes the command, and its children, run on a virtual GPU that reports to the folder `journal`.
pub fn prepare(command: &mut Command, settings: &Settings, journal: &Path) -> Result<()> {
    if !tch::utils::has_cudart() {
        return Err(Error::Unavailable(
            "`emulate` needs a libtorch with its CUDA half, though no GPU; install a CUDA build of PyTorch, and \
             rebuild lltm-bench against it, as scripts/cargo does. `--emulate` works without"
                .into(),
        ));
    } else if HOST_OPERATIONS.is_empty() {
        let remedy = "rebuild with NVCC set, as scripts/cargo does";
        return Err(Error::Unavailable(format!("`emulate` needs CUDA's headers when lltm-bench is built; {remedy}")));
    }
    let folder = folder_for("driver", &[LIBRARY, HOST_OPERATIONS])?;
    let (library, operations) = (folder.join(DRIVER_NAME), folder.join("host-operations.so"));
    unpack(&library, LIBRARY)?;
    unpack(&operations, HOST_OPERATIONS)?;
    ALIASES.iter().try_for_each(|alias| link(Path::new(DRIVER_NAME), &folder.join(alias)))?;
    check_loadable(&library)?;

    let session = Session {
        architecture: settings.card.architecture,
        devices: settings.devices,
        options: settings.options,
        journal: journal.into(),
        companion: Some(Companion { serves: "libtorch_cuda.so".into(), path: operations }),
    };
    command.env(SESSION_VARIABLE, serde_json::to_string(&session).map_err(|cause| Error::file(&folder, cause))?);
    command.env_remove("CUDA_VISIBLE_DEVICES");
    preload(command, &library);

    // Only the name `libcuda.so.1` is settled by preloading. `libcuda.so` is looked up as a system's driver would
    // be, after any folders that cargo adds.
    let toolkit_libraries = toolkit::prepare(command, settings.card)?;
    let libraries: Vec<&Path> = [&folder].into_iter().chain(&toolkit_libraries).map(PathBuf::as_path).collect();
    prepend(command, "LD_LIBRARY_PATH", &libraries);
    prepend(command, "LIBRARY_PATH", &libraries);

    command.env("TRITON_LIBCUDA_PATH", &folder).env_remove("TRITON_DISABLE_LINE_INFO");
    // These hold the winners of autotuning, which a real GPU must not inherit.
    for (variable, name) in [("TRITON_CACHE_DIR", "triton"), ("TORCHINDUCTOR_CACHE_DIR", "inductor")] {
        command.env(variable, folder.with_file_name(name));
    }
    Ok(())
}
