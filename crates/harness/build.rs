//! Builds the bridge to libtorch, and the alias of the driver.

use std::{
    env,
    path::{Path, PathBuf},
    process::Command,
};

const BRIDGE: &str = "src/torch";
const SOURCES: [&str; 4] = ["engine.cpp", "pool.cpp", "runtime.cpp", "script.cpp"];
const HEADERS: [&str; 3] = ["boundary.h", "bridge.h", "pool.h"];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    build_bridge(&out);
    build_driver_alias(&out);
    // The header includes nothing, so a libclang with no headers of its own will do.
    let builder = bindgen::builder().header(format!("{BRIDGE}/bridge.h")).clang_args(["-xc++", "-std=c++17"]);
    let bindings = builder.allowlist_item("[Ll]ltm.*").derive_default(true).generate_comments(false).generate();
    bindings.expect("bindgen reads the header").write_to_file(out.join("bridge.rs")).expect("OUT_DIR is writable");
}

fn variable(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok()
}

fn build_bridge(out: &Path) {
    let libraries = env::var("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder");
    let libtorch = variable("LIBTORCH_INCLUDE").unwrap_or_else(|| format!("{libraries}/.."));
    let package = env::var("CARGO_MANIFEST_DIR").expect("cargo sets CARGO_MANIFEST_DIR");
    let flags = [
        "-std=c++20".into(),
        "-fopenmp".into(),
        format!("-D_GLIBCXX_USE_CXX11_ABI={}", variable("LIBTORCH_CXX11_ABI").unwrap_or("1".into())),
        format!("-isystem{libtorch}/include"),
        format!("-isystem{libtorch}/include/torch/csrc/api/include"),
        format!("-I{package}/{BRIDGE}"),
    ];
    // setup.py sets it. A wheel holds no path of this machine, and runs with a CPU-only PyTorch of the same version.
    let is_for_wheel = variable("LLTM_FOR_WHEEL").is_some();
    let link_argument = match is_for_wheel {
        // libtorch.so has no code, but it brings in the CUDA half wherever there is one.
        true => "-Wl,-rpath,$ORIGIN/../torch/lib,--push-state,--no-as-needed,-ltorch,--pop-state".into(),
        false => format!("-Wl,-rpath,{libraries}"),
    };
    println!("cargo::rustc-link-arg={link_argument}");
    // Neither flags nor link arguments reach a dependent crate by themselves.
    println!("cargo::metadata=link_argument={link_argument}");
    println!("cargo::metadata=cxx_flags={}", flags.join("\x1f"));
    println!("cargo::metadata=libtorch_lib={libraries}");
    for name in SOURCES.iter().chain(&HEADERS) {
        println!("cargo::rerun-if-changed={BRIDGE}/{name}");
    }
    // An upgrade in place changes no path.
    println!("cargo::rerun-if-changed={libraries}/libc10.so");
    // Clippy links nothing, and has an OUT_DIR of its own.
    if env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.ends_with("clippy-driver")) {
        return;
    }

    let mut build = cc::Build::new();
    build.cpp(true).opt_level(2).debug(false).flags(&flags).files(SOURCES.map(|name| format!("{BRIDGE}/{name}")));
    if !is_for_wheel && Path::new(&libraries).join("libtorch_cuda.so").exists() {
        build.define("LLTM_LIBTORCH_HAS_CUDA", None);
    }
    // cargo puts this folder on the library path of all that it runs, so the alias must not be in it.
    build.out_dir(out.join("bridge")).compile("lltm_bridge");
}

/// An empty library named `libcuda.so` that depends on `libcuda.so.1`. `bind_cudarc_to_driver` says why.
fn build_driver_alias(out: &Path) {
    let link = |soname: &str, needed: Option<&Path>, output: &Path| {
        let status = Command::new(cc::Build::new().get_compiler().path())
            .args(["-shared", "-nostdlib", "-s", &format!("-Wl,-soname,{soname},--no-as-needed,-z,noexecstack")])
            .args(needed)
            .args(["-xc", "/dev/null", "-o"])
            .arg(output)
            .status();
        assert!(status.expect("a C compiler").success(), "cannot link {soname}");
    };
    let placeholder = out.join("driver-placeholder");
    link("libcuda.so.1", None, &placeholder);
    link("libcuda.so", Some(&placeholder), &out.join("driver-alias"));
}
