//! Sets up nvcc so that what a command builds can run on the virtual GPU.

use std::{
    env, fs,
    os::unix::{ffi::OsStrExt, fs::PermissionsExt},
    path::{Path, PathBuf},
    process::Command,
};

use lltm_protocol::Card;
use lltm_system::nvcc::Nvcc;

use crate::{
    Error, Result,
    environment::{folder_for, link, prepend, unpack},
};

/// Source lines for reports, which also keep the PTX in machine code; and a runtime that can be replaced.
const NVCC_FLAGS: &str = "-lineinfo -cudart=shared";

/// What the calling program was built with, if anything.
#[derive(Debug, Clone, Default)]
pub struct KnownTools {
    /// Preferred to the machine's, unless `NVCC` is set.
    pub nvcc: Option<PathBuf>,
    /// The folder of libtorch's libraries. Its wheels have headers that PyTorch's extensions need.
    pub libtorch: Option<PathBuf>,
}

/// The folders of nvcc's toolkit.
pub struct Toolkit {
    pub headers: PathBuf,
    /// None if the runtime is among the system's libraries.
    pub libraries: Option<PathBuf>,
}

/// Links each entry of `from` into `to`, unless its name is taken.
fn link_entries(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to).map_err(|cause| Error::file(to, cause))?;
    fs::read_dir(from)
        .into_iter()
        .flatten()
        .flatten()
        .try_for_each(|entry| link(&entry.path(), &to.join(entry.file_name())))
}

/// nvcc's wheel lacks `lib64/libcudart.so`, and the headers of cuBLAS and the like that libtorch's own include. This
/// lays out a toolkit from that wheel and PyTorch's. Its path is stable, so that builds are not repeated.
fn assemble_home(nvcc: &Path, wheel: &Path, libtorch: Option<&Path>) -> Result<PathBuf> {
    let beside = |libtorch: &Path| libtorch.join("../../nvidia").join(wheel.file_name().unwrap_or_default());
    let libtorch_wheel = libtorch.map_or_else(|| wheel.into(), beside);
    let home = folder_for("cuda", &[nvcc.as_os_str().as_bytes(), libtorch_wheel.as_os_str().as_bytes()])?;
    let launcher = home.join("bin/nvcc");
    let libraries = home.join("lib64");
    fs::create_dir_all(home.join("bin")).map_err(|cause| Error::file(&home, cause))?;
    // nvcc finds its parts from the path by which it was started, so a link would not do.
    let quoted = nvcc.to_string_lossy().replace('\'', r"'\''");
    unpack(&launcher, format!("#!/bin/sh\nexec '{quoted}' \"$@\"\n").as_bytes())?;
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o755)).map_err(|cause| Error::file(&launcher, cause))?;
    link_entries(&wheel.join("bin"), &home.join("bin"))?;
    link(&wheel.join("nvvm"), &home.join("nvvm"))?;
    link_entries(&wheel.join("include"), &home.join("include"))?;
    link_entries(&libtorch_wheel.join("include"), &home.join("include"))?;
    link_entries(&wheel.join("lib"), &libraries)?;
    for entry in fs::read_dir(&libraries).map_err(|cause| Error::file(&libraries, cause))?.flatten() {
        if entry.file_name().as_bytes().starts_with(b"libcudart.so.") {
            link(Path::new(&entry.file_name()), &libraries.join("libcudart.so"))?;
        }
    }
    Ok(home)
}

/// Without nvcc there is no toolkit, and built programs still run.
pub fn prepare(command: &mut Command, card: Card, tools: &KnownTools) -> Result<Option<Toolkit>> {
    let major = card.architecture / 10;
    let minor = card.architecture % 10;
    command.env("TORCH_CUDA_ARCH_LIST", format!("{major}.{minor}+PTX"));
    let flags = env::var("NVCC_APPEND_FLAGS").unwrap_or_default();
    if !flags.contains(NVCC_FLAGS) {
        command.env("NVCC_APPEND_FLAGS", format!("{flags} {NVCC_FLAGS}").trim_start());
    }
    let Ok(Nvcc { program: nvcc, .. }) = Nvcc::find(tools.nvcc.as_deref()) else { return Ok(None) };
    // Otherwise a cargo build would find it anew by another path, and compile everything again.
    command.env("NVCC", &nvcc);
    let nvcc = nvcc.canonicalize().map_err(|cause| Error::file(&nvcc, cause))?;
    let Some(root) = nvcc.ancestors().nth(2) else { return Ok(None) };
    let is_wheel = root.parent().is_some_and(|parent| parent.ends_with("nvidia"));
    let home = if is_wheel { assemble_home(&nvcc, root, tools.libtorch.as_deref())? } else { root.into() };
    command.env("CUDA_HOME", &home);
    if !env::var_os("PATH").is_some_and(|path| env::split_paths(&path).any(|folder| folder == home.join("bin"))) {
        prepend(command, "PATH", &[&home.join("bin")]);
    }
    // conda keeps the toolkit's headers and libraries apart from its other packages'.
    let target = home.join(format!("targets/{}-linux", env::consts::ARCH));
    let headers = if target.is_dir() { &target } else { &home }.join("include");
    let libraries =
        [home.join("lib64"), target.join("lib")].into_iter().find(|folder| folder.join("libcudart.so").exists());
    Ok(Some(Toolkit { headers, libraries }))
}
