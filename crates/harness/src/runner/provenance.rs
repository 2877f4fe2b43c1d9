//! What a result file says about the run that made it.

use std::{
    env::{self, consts},
    fs::read_to_string,
};

use crate::{
    report::{Machine, Results},
    torch,
};

pub fn empty_results(seed: u64) -> Results {
    let arguments = env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let versions = [("lltm-bench", Some(env!("CARGO_PKG_VERSION").into())), ("libtorch", libtorch_version())];
    Results {
        command: std::iter::once("lltm-bench".into()).chain(arguments).collect(),
        seed,
        machine: Machine {
            cpu: crate::host::cpu_name(),
            cores: std::thread::available_parallelism().map_or(1, usize::from),
            system: format!("{} {}", consts::OS, consts::ARCH),
        },
        versions: versions.into_iter().filter_map(|(name, version)| Some((name.into(), version?))).collect(),
        ..Results::default()
    }
}

/// Of the libtorch that is loaded, which need not be the one that was built against.
fn libtorch_version() -> Option<String> {
    let libraries = torch::library_folder()?;
    let root = libraries.parent()?;
    // The C++ distribution has the first file, and the Python package the second.
    if let Ok(version) = read_to_string(root.join("build-version")) {
        return Some(version.trim().into());
    }
    let source = read_to_string(root.join("version.py")).ok()?;
    Some(source.lines().find(|line| line.starts_with("__version__"))?.split(['\'', '"']).nth(1)?.into())
}
