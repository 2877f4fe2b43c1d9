//! Builds the driver, which this crate carries. Stable cargo cannot depend on a shared library.

use std::{env, fs, path::PathBuf, process::Command};

/// The driver's crate, and those that it depends on.
const DRIVER_CRATES: [&str; 7] = ["driver", "estimate", "executor", "nvcc", "protocol", "ptx", "system"];

fn variable(name: &str) -> PathBuf {
    env::var_os(name).unwrap_or_else(|| panic!("cargo sets {name}")).into()
}

fn main() {
    let out = variable("OUT_DIR");
    let target = variable("TARGET");
    for name in DRIVER_CRATES {
        println!("cargo::rerun-if-changed=../{name}/src");
        println!("cargo::rerun-if-changed=../{name}/Cargo.toml");
    }
    println!("cargo::rerun-if-changed=../driver/build.rs");
    println!("cargo::rerun-if-changed=../driver/examples");
    println!("cargo::rerun-if-changed=../../Cargo.lock");

    // Building and linting have an `OUT_DIR` each, and share this folder of their profile.
    let builds = out.ancestors().nth(3).expect("OUT_DIR is in the profile's folder").join("lltm-driver");

    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--release", "--locked", "--package=lltm-driver", "--lib", "--example=in_process"]);
    cargo.arg("--target").arg(&target).arg("--target-dir").arg(&builds);
    // The workspace does not optimise its own copies of these.
    cargo.args(
        ["driver", "executor", "ptx"].map(|name| format!("--config=profile.release.package.lltm-{name}.opt-level=3")),
    );
    cargo.env("CARGO_BUILD_BUILD_DIR", &builds);
    // The wrapper would be clippy.
    cargo.env_remove("RUSTC_WORKSPACE_WRAPPER");
    assert!(cargo.status().expect("cargo runs").success(), "the driver did not build");

    let built = builds.join(target).join("release");
    for (library, name) in [("liblltm_driver.so", "preloaded"), ("examples/libin_process.so", "in-process")] {
        fs::copy(built.join(library), out.join(name)).expect("OUT_DIR is writable");
    }
}
