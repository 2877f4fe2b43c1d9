//! The command that starts the Python worker, whose source this program carries.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use crate::{Error, Result, torch};

macro_rules! sources {
    ($($name:literal),*) => {
        [$((concat!($name, ".py"), include_str!(concat!("../../../../../python/lltm/worker/", $name, ".py")))),*]
    };
}

const SOURCES: &[(&str, &str)] = &sources![
    "__init__",
    "builds",
    "call",
    "clocks",
    "devices",
    "errors",
    "exchange",
    "exported",
    "files",
    "line",
    "model",
    "reference",
    "sample",
    "serve",
    "session",
    "sizes",
    "streams",
    "subject",
    "timed",
    "weights"
];
/// It holds the package `worker`, and the op's adapter. No file of the user's is likely to have this name.
const PACKAGE: &str = "lltm_bench_worker";

pub struct Interpreter {
    pub command: Command,
    /// The folder of the PyTorch that this program has loaded, unless the user has chosen an interpreter.
    pub fallback_packages: Option<PathBuf>,
}

impl Interpreter {
    /// Unpacks the worker into `folder`.
    pub fn new(chosen: Option<&Path>, folder: &Path) -> Result<Self> {
        let package = folder.join(PACKAGE).join("worker");
        fs::create_dir_all(&package)
            .and_then(|()| SOURCES.iter().try_for_each(|(name, text)| fs::write(package.join(name), text)))
            .map_err(|cause| Error::file(&package, cause))?;
        let chosen =
            chosen.map(PathBuf::from).or(env::var_os("LLTM_PYTHON").filter(|name| !name.is_empty()).map(Into::into));
        let libraries = torch::library_folder();
        let packages = libraries.as_deref().and_then(|folder| folder.ancestors().nth(2));
        let fallback_packages = packages.filter(|folder| chosen.is_none() && folder.join("torch/__init__.py").exists());
        let mut command = Command::new(chosen.unwrap_or("python3".into()));
        let start = format!("import sys; sys.path[0] = sys.argv[1]; from {PACKAGE}.worker.serve import main; main()");
        command.args(["-u", "-c", &start]).arg(folder);
        // Extensions are built by ninja. The one that scripts/cargo found serves if the user has none.
        if let Some(tools) =
            const { crate::remembered(option_env!("NINJA")) }.and_then(|ninja| Path::new(ninja).parent())
        {
            let path = env::var_os("PATH").unwrap_or_default();
            command.env("PATH", env::join_paths(env::split_paths(&path).chain([tools.into()])).unwrap_or(path));
        }
        Ok(Self { command, fallback_packages: fallback_packages.map(Into::into) })
    }
}

/// Adds an op's adapter to the worker in `folder`.
pub fn unpack_adapter(source: &str, folder: &Path) -> Result<()> {
    let path = folder.join(PACKAGE).join("adapter.py");
    fs::write(&path, source).map_err(|cause| Error::file(&path, cause))
}
