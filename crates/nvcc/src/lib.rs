//! The search for nvcc, and the flags that kernels are compiled with.

use std::{
    env, fmt, fs,
    path::{Path, PathBuf},
    process::Command,
};

/// For built-in and users' kernels alike.
pub const FLAGS: [&str; 3] = ["-std=c++17", "-O3", "-lineinfo"];

/// The variables that steer the search, beside `PATH`. A build script must watch them.
pub const VARIABLES: [&str; 2] = ["NVCC", "CUDA_HOME"];

/// An nvcc that runs.
#[derive(Debug, Clone, PartialEq)]
pub struct Nvcc {
    /// An absolute path.
    pub program: PathBuf,
    /// The line of `--version` that holds the release.
    pub version: String,
}

/// There is no nvcc. Its message gives the remedy.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Missing;

impl fmt::Display for Missing {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let remedy = "install the CUDA toolkit, or `pip install 'cuda-toolkit[nvcc,cccl,crt,nvvm,cudart]==13.0.2'`";
        write!(out, "no nvcc was found; {remedy}, and set NVCC to its path")
    }
}

impl Nvcc {
    /// `NVCC` if that is set. Otherwise the first of `remembered`, `PATH`, `CUDA_HOME` or `/usr/local/cuda`, and
    /// the wheel in the Python environment that holds this program.
    pub fn find(remembered: Option<&Path>) -> Result<Self, Missing> {
        candidates(remembered).iter().find_map(|program| Self::at(program)).ok_or(Missing)
    }

    fn at(program: &Path) -> Option<Self> {
        let program = std::path::absolute(program).ok()?;
        let banner = Command::new(&program).arg("--version").output().ok()?.stdout;
        let version = String::from_utf8_lossy(&banner).lines().find(|line| line.contains("release"))?.to_owned();
        Some(Self { program, version })
    }
}

fn candidates(remembered: Option<&Path>) -> Vec<PathBuf> {
    if let Some(chosen) = env::var_os("NVCC").map(PathBuf::from) {
        return if chosen.components().count() > 1 { vec![chosen] } else { on_path(&chosen) };
    }
    let home = PathBuf::from(env::var_os("CUDA_HOME").unwrap_or("/usr/local/cuda".into()));
    let mut candidates = Vec::from_iter(remembered.map(PathBuf::from));
    candidates.extend(on_path(Path::new("nvcc")));
    candidates.push(home.join("bin/nvcc"));
    candidates.extend(in_wheels().unwrap_or_default());
    candidates
}

fn on_path(name: &Path) -> Vec<PathBuf> {
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|folder| folder.join(name)).collect()
}

/// pip puts a program in `bin`, and packages in `lib/python3.N`.
fn in_wheels() -> Option<Vec<PathBuf>> {
    let libraries = env::current_exe().ok()?.ancestors().nth(2)?.join("lib");
    let pythons = fs::read_dir(libraries).ok()?.flatten().map(|entry| entry.path());
    let packages = pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    Some(packages.map(|folder| folder.join("nvidia/cu13/bin/nvcc")).filter(|nvcc| nvcc.is_file()).collect())
}
