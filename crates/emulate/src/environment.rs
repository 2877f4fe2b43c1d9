//! The environment in which a command meets the virtual GPU.

use std::{
    env,
    ffi::{OsStr, OsString},
    fs,
    io::{ErrorKind, Write},
    os::unix::{ffi::OsStrExt, fs::symlink},
    path::{Path, PathBuf},
    process::Command,
};

use lltm_protocol::{
    Card, Options,
    control::{Assembler, Hooks, IgnoreRule, SESSION_VARIABLE, Session},
};
use lltm_system::{files, nvcc::Nvcc};
use rustix::fs::{StatVfsMountFlags, statvfs};
use sha2::{Digest, Sha256};

use crate::{Error, KnownTools, Result, journal, toolkit};

/// The stand-ins for the runtime, the driver and NVML.
static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/preloaded"));
/// Its soname, which is the driver's.
const DRIVER_NAME: &str = "libcuda.so.1";
/// libtorch's CUDA operations, run on the CPU. The driver compiles them for the PyTorch that it meets.
const HOOK_SOURCES: [(&str, &str); 7] = [
    ("attach.cpp", include_str!("../hooks/attach.cpp")),
    ("hooks.cpp", include_str!("../hooks/hooks.cpp")),
    ("host.cpp", include_str!("../hooks/host.cpp")),
    ("services.h", include_str!("../hooks/services.h")),
    ("special.cpp", include_str!("../hooks/special.cpp")),
    ("virtual_gpu.h", include_str!("../hooks/virtual_gpu.h")),
    ("work.h", include_str!("../hooks/work.h")),
];
/// The other names by which programs look for the library.
const ALIASES: [&str; 3] = ["libcuda.so", "libnvidia-ml.so", "libnvidia-ml.so.1"];
const CACHE: &str = "virtual-gpu";

/// The virtual GPU that a command gets.
#[derive(Debug, Clone)]
pub struct Settings {
    /// The card whose limits apply.
    pub card: Card,
    /// How many of them there are.
    pub devices: usize,
    /// How launches are run.
    pub options: Options,
    /// Where to look first for tools.
    pub tools: KnownTools,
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
    Ok(files::write_atomically(path, |file| file.write_all(bytes))?)
}

/// Puts the folders before those that the variable already lists.
pub(super) fn prepend(command: &mut Command, variable: &str, folders: &[&Path]) {
    let mut list: Vec<OsString> = folders.iter().map(Into::into).collect();
    list.extend(env::var_os(variable).filter(|list| !list.is_empty()));
    command.env(variable, list.join(OsStr::new(":")));
}

/// The loader would only warn, and run the command with no virtual GPU.
fn check_loadable(library: &Path) -> Result<()> {
    let remedy = "set LLTM_CACHE_DIR to another folder";
    if library.as_os_str().as_bytes().iter().any(|byte| b": ;".contains(byte)) {
        return Err(Error::file(
            library,
            format!("LD_PRELOAD takes no path with a space, colon or semicolon; {remedy}"),
        ));
    }
    let mount = statvfs(library).map_err(|cause| Error::file(library, cause))?;
    if mount.f_flag.contains(StatVfsMountFlags::NOEXEC) {
        return Err(Error::Unavailable(format!(
            "cannot load {}: its disk is mounted noexec; {remedy}",
            library.display()
        )));
    }
    Ok(())
}

fn unpack_hook_sources() -> Result<PathBuf> {
    let folder = folder_for("hooks", &HOOK_SOURCES.map(|(_, text)| text.as_bytes()))?;
    HOOK_SOURCES.iter().try_for_each(|(name, text)| unpack(&folder.join(name), text.as_bytes()))?;
    Ok(folder)
}

fn preload(command: &mut Command, library: &Path) {
    let others = env::var_os("LD_PRELOAD").unwrap_or_default();
    let others = others.as_bytes().split(|byte| b": ".contains(byte)).map(OsStr::from_bytes);
    // An outer `emulate` may have put its own driver there.
    let others = others.filter(|other| !other.is_empty() && !Path::new(other).ends_with(DRIVER_NAME));
    // Ours goes last, since a sanitiser's runtime must be first.
    command.env("LD_PRELOAD", others.chain([library.as_os_str()]).collect::<Vec<_>>().join(OsStr::new(":")));
}

/// The tools beside nvcc, if there is one.
pub fn assembler(tools: &KnownTools) -> Result<Option<Assembler>> {
    let nvcc = Nvcc::find(tools.nvcc.as_deref()).ok().and_then(|nvcc| nvcc.program.canonicalize().ok());
    let Some(tools) = nvcc.as_deref().and_then(Path::parent) else { return Ok(None) };
    Ok(Some(Assembler { tools: tools.into(), cache: folder_for("machine-code", &[])? }))
}

/// Makes the command, and its children, run on a virtual GPU that reports to the folder `journal`.
pub fn prepare(command: &mut Command, settings: &Settings, journal: &Path) -> Result<()> {
    prepare_ignoring(command, settings, journal, &[])
}

/// As [`prepare`], but the findings that a rule matches are counted without being printed.
pub(crate) fn prepare_ignoring(
    command: &mut Command,
    settings: &Settings,
    journal: &Path,
    ignored: &[IgnoreRule],
) -> Result<()> {
    let folder = folder_for("driver", &[LIBRARY])?;
    let library = folder.join(DRIVER_NAME);
    unpack(&library, LIBRARY)?;
    ALIASES.iter().try_for_each(|alias| link(Path::new(DRIVER_NAME), &folder.join(alias)))?;
    check_loadable(&library)?;

    journal::create(journal)?;
    let toolkit = toolkit::prepare(command, settings.card, &settings.tools, &library)?;
    let cuda_headers = toolkit.as_ref().map(|toolkit| toolkit.headers.clone());
    let session = Session {
        card: settings.card,
        devices: settings.devices,
        options: settings.options,
        journal: std::path::absolute(journal).map_err(|cause| Error::file(journal, cause))?,
        assembler: assembler(&settings.tools)?,
        ignored: ignored.into(),
        hooks: Hooks { sources: unpack_hook_sources()?, cuda_headers },
    };
    command.env(SESSION_VARIABLE, serde_json::to_string(&session).map_err(|cause| Error::file(&folder, cause))?);
    command.env_remove("CUDA_VISIBLE_DEVICES");
    preload(command, &library);

    // Only the name `libcuda.so.1` is settled by preloading. `libcuda.so` is looked up as a system's driver would
    // be, after any folders that cargo adds.
    let toolkit_libraries = toolkit.and_then(|toolkit| toolkit.libraries);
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
