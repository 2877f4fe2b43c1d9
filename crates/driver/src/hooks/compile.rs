//! Compiles the hooks for one installation of PyTorch, once. Its C++ interface changes with every release.

use std::{
    env,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    io::{Read, Seek},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use lltm_protocol::control::{Hooks, SESSION_VARIABLE};
use lltm_system::process::{Group, ProcessTree};

use crate::journal;

const LIBRARY: &str = "hooks.so";
const LINKED_LIBRARIES: [&str; 4] = ["torch_cuda", "torch_cpu", "c10_cuda", "c10"];
const COMPILER_REMEDY: &str = "install g++ 10 or newer (Debian: apt install g++), or set CXX to such a compiler";
const MOST_ERROR_LINES: usize = 3;

type Result<T> = std::result::Result<T, String>;

fn trouble_with(path: &Path) -> impl Fn(std::io::Error) -> String {
    move |cause| format!("{}: {cause}", path.display())
}

/// The hooks for the libtorch whose libraries are in this folder.
pub fn library_for(libraries: &Path, hooks: &Hooks) -> Result<PathBuf> {
    let folder = hooks.sources.join(installation_key(libraries)?);
    let library = folder.join(LIBRARY);
    if library.exists() {
        return Ok(library);
    }
    fs::create_dir_all(&folder).map_err(trouble_with(&folder))?;
    let _pause = journal::pause_time_limits();
    // The kernel releases it however this process ends.
    let lock = File::create(folder.join("lock")).map_err(trouble_with(&folder))?;
    lock.lock().map_err(trouble_with(&folder))?;
    if !library.exists() {
        let torch = libraries.parent().unwrap_or(libraries);
        journal::say_once(&format!("compiling the hooks for the PyTorch in {}; this is done once", torch.display()));
        let scratch = folder.join("scratch");
        fs::create_dir_all(&scratch).map_err(trouble_with(&scratch))?;
        let built = build(torch, libraries, hooks, &scratch)
            .and_then(|built| install(&built, &library).map_err(trouble_with(&library)));
        let _ = fs::remove_dir_all(&scratch);
        built?;
    }
    Ok(library)
}

/// The library is whole once it has its name, even after a power cut.
fn install(built: &Path, library: &Path) -> std::io::Result<()> {
    File::open(built)?.sync_all()?;
    fs::rename(built, library)
}

/// An upgrade in place changes no path, so the files' sizes and times count too.
fn installation_key(libraries: &Path) -> Result<String> {
    let mut hasher = DefaultHasher::new();
    for name in LINKED_LIBRARIES {
        let path = libraries.join(format!("lib{name}.so"));
        let file = fs::metadata(&path).map_err(trouble_with(&path))?;
        (path, file.size(), file.mtime(), file.mtime_nsec()).hash(&mut hasher);
    }
    Ok(format!("{:016x}", hasher.finish()))
}

/// libtorch's headers include CUDA's.
fn cuda_headers(torch: &Path, hooks: &Hooks) -> Result<PathBuf> {
    // PyTorch's wheel brings Triton, whose copy is of the same CUDA as PyTorch.
    let from_triton = torch.join("../triton/backends/nvidia/include");
    let mut candidates = [from_triton].into_iter().chain(hooks.cuda_headers.clone()).chain(["/usr/include".into()]);
    candidates.find(|folder| folder.join("crt/host_config.h").exists()).ok_or_else(|| {
        "CUDA's headers were not found; `pip install 'lltm-emulate[nvcc]'`, or set NVCC to a toolkit's nvcc".into()
    })
}

fn build(torch: &Path, libraries: &Path, hooks: &Hooks, scratch: &Path) -> Result<PathBuf> {
    let headers = torch.join("include");
    if !headers.join("torch/library.h").exists() {
        return Err(format!("{} lacks PyTorch's C++ headers; install a PyTorch that has them", headers.display()));
    }
    let cuda_headers = cuda_headers(torch, hooks)?;
    let built = scratch.join(LIBRARY);
    let mut command = Command::new(env::var_os("CXX").filter(|name| !name.is_empty()).unwrap_or("c++".into()));
    command.args(["-std=c++20", "-O1", "-w", "-fPIC", "-fvisibility=hidden", "-shared", "-s"]);
    for folder in [&headers, &headers.join("torch/csrc/api/include"), &cuda_headers] {
        command.arg("-isystem").arg(folder);
    }
    command.arg(hooks.sources.join("hooks.cpp")).arg("-o").arg(&built);
    // It has no rpath, since it must use the libtorch that its process already has.
    command.arg("-L").arg(libraries).args(LINKED_LIBRARIES.map(|name| format!("-l{name}"))).arg("-ldl");
    command.env("TMPDIR", scratch).env_remove("LD_PRELOAD").env_remove(SESSION_VARIABLE);
    // A compiler finds its own stages through PATH.
    command.env("PATH", env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into()));
    run_compiler(command, &scratch.with_file_name("log")).map(|()| built)
}

fn run_compiler(mut command: Command, log_path: &Path) -> Result<()> {
    let compiler = command.get_program().display().to_string();
    let cannot_run = |cause| format!("cannot run the C++ compiler `{compiler}`: {cause}; {COMPILER_REMEDY}");
    let log = File::options().read(true).write(true).create(true).truncate(true).open(log_path);
    let mut log = log.map_err(trouble_with(log_path))?;
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(log.try_clone().map_err(trouble_with(log_path))?);
    let status = ProcessTree::spawn(command, Group::Shared).and_then(|mut tree| tree.wait()).map_err(cannot_run)?;
    if status.success() {
        return Ok(());
    }
    let mut printed = String::new();
    let _ = log.rewind().and_then(|()| log.read_to_string(&mut printed));
    let errors: Vec<&str> = printed.lines().filter(|line| line.contains("error")).take(MOST_ERROR_LINES).collect();
    Err(format!(
        "`{compiler}` failed ({status}; its output is in {}); use PyTorch 2.9 to 2.16, and {COMPILER_REMEDY}\n{}",
        log_path.display(),
        errors.join("\n")
    ))
}
