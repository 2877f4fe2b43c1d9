//! Sets up nvcc so that what a command builds can run on the virtual GPU.

use std::{
    env, fs,
    os::unix::ffi::OsStrExt,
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
/// The host's source lines, to say where memory was allocated. It goes first, so that the user's `-g` wins.
const HOST_LINES_FLAG: &str = "-Xcompiler=-g1";
/// CMake links the static runtime unless it is told not to. This linker script takes its name.
const STATIC_RUNTIME: (&str, &str) = ("libcudart_static.a", "INPUT(-lcudart)\n");
/// Its two calls are the runtime's, but the header has a wheel of its own.
const PROFILER_HEADER: &str = "#pragma once\n#include <driver_types.h>\n#ifdef __cplusplus\nextern \"C\" {\n#endif\n\
    cudaError_t cudaProfilerStart(void);\ncudaError_t cudaProfilerStop(void);\n#ifdef __cplusplus\n}\n#endif\n";

/// What the calling program was built with, if anything.
#[derive(Debug, Clone, Default)]
pub struct KnownTools {
    /// Preferred to the machine's, unless `NVCC` is set.
    pub nvcc: Option<PathBuf>,
    /// The folder of libtorch's libraries, or else `$LIBTORCH/lib`. Its wheels have cuBLAS, cuRAND and the like.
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

/// Gives `libcublas.so.13` the name that `-lcublas` looks for.
fn link_plain_names(libraries: &Path) -> Result<()> {
    for entry in fs::read_dir(libraries).map_err(|cause| Error::file(libraries, cause))?.flatten() {
        if let Some((stem, _)) = entry.file_name().to_string_lossy().split_once(".so.") {
            link(Path::new(&entry.file_name()), &libraries.join(format!("{stem}.so")))?;
        }
    }
    Ok(())
}

fn replace_static_runtime(folder: &Path) -> Result<()> {
    fs::create_dir_all(folder).map_err(|cause| Error::file(folder, cause))?;
    unpack(&folder.join(STATIC_RUNTIME.0), STATIC_RUNTIME.1.as_bytes())
}

/// nvcc's wheel is not laid out as build systems expect, and lacks cuBLAS and the like. This lays out a toolkit from
/// that wheel and PyTorch's. Its path is stable, so that builds are not repeated.
fn assemble_home(nvcc: &Path, wheel: &Path, libtorch: Option<&Path>, driver: &Path) -> Result<PathBuf> {
    let beside = |libtorch: &Path| libtorch.join("../../nvidia").join(wheel.file_name().unwrap_or_default());
    let libtorch_wheel = libtorch.map_or_else(|| wheel.into(), beside);
    let home = folder_for("toolkit", &[nvcc.as_os_str().as_bytes(), libtorch_wheel.as_os_str().as_bytes()])?;
    let libraries = home.join("lib64");
    // nvcc finds its parts from the path by which it was started, so it takes this folder for its toolkit.
    link_entries(&wheel.join("bin"), &home.join("bin"))?;
    link(&wheel.join("nvvm"), &home.join("nvvm"))?;
    replace_static_runtime(&libraries)?;
    for source in [wheel, &libtorch_wheel] {
        link_entries(&source.join("include"), &home.join("include"))?;
        link_entries(&source.join("lib"), &libraries)?;
    }
    link_plain_names(&libraries)?;
    let profiler_header = home.join("include/cuda_profiler_api.h");
    if !profiler_header.exists() {
        unpack(&profiler_header, PROFILER_HEADER.as_bytes())?;
    }
    let stubs = libraries.join("stubs");
    fs::create_dir_all(&stubs).map_err(|cause| Error::file(&stubs, cause))?;
    for stub in ["libcuda.so", "libnvidia-ml.so"].map(|name| stubs.join(name)) {
        // An older release's driver may have gone. The library path still serves a build that meets the gap.
        if !stub.exists() {
            let _ = fs::remove_file(&stub);
        }
        link(driver, &stub)?;
    }
    Ok(home)
}

/// Adds to a variable of flags, unless an outer `emulate` has.
fn add_flags(command: &mut Command, variable: &str, added: &[&str]) {
    let flags = env::var(variable).unwrap_or_default();
    let missing = added.iter().copied().filter(|flag| !flags.contains(flag));
    command.env(variable, [flags.as_str()].into_iter().chain(missing).collect::<Vec<_>>().join(" ").trim_start());
}

/// Without nvcc there is no toolkit, and built programs still run.
pub fn prepare(command: &mut Command, card: Card, tools: &KnownTools, driver: &Path) -> Result<Option<Toolkit>> {
    let major = card.architecture / 10;
    let minor = card.architecture % 10;
    command.env("TORCH_CUDA_ARCH_LIST", format!("{major}.{minor}+PTX"));
    add_flags(command, "NVCC_APPEND_FLAGS", &[NVCC_FLAGS]);
    add_flags(command, "NVCC_PREPEND_FLAGS", &[HOST_LINES_FLAG]);
    let Ok(Nvcc { program: nvcc, .. }) = Nvcc::find(tools.nvcc.as_deref()) else { return Ok(None) };
    // Otherwise a cargo build would find it anew by another path, and compile everything again.
    command.env("NVCC", &nvcc);
    let nvcc = nvcc.canonicalize().map_err(|cause| Error::file(&nvcc, cause))?;
    let Some(root) = nvcc.ancestors().nth(2) else { return Ok(None) };
    let is_wheel = root.parent().is_some_and(|parent| parent.ends_with("nvidia"));
    let home = if is_wheel {
        let libtorch = tools.libtorch.clone().or_else(|| Some(Path::new(&env::var_os("LIBTORCH")?).join("lib")));
        let home = assemble_home(&nvcc, root, libtorch.as_deref(), driver)?;
        // For a build that calls `$NVCC`, which knows only its own wheel.
        add_flags(command, "NVCC_APPEND_FLAGS", &[NVCC_FLAGS, &format!("-I{}", home.join("include").display())]);
        home
    } else {
        let scripts = folder_for("linker", &[STATIC_RUNTIME.1.as_bytes()])?;
        replace_static_runtime(&scripts)?;
        add_flags(command, "LDFLAGS", &[&format!("-L{}", scripts.display())]);
        root.into()
    };
    command.env("CUDA_HOME", &home).env("CUDA_PATH", &home);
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
