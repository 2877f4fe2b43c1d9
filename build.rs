//! Builds the LLTM's parts that are not Rust: its CUDA kernels, and its autograd node and PyTorch operator.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

use lltm_nvcc::Nvcc;

const KERNEL_FILES: [&str; 4] = ["tiled", "tensor-cores", "gates", "persistent"];
const ARCHITECTURES: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
const AUTOGRAD: &str = "src/cell/autograd";
const AUTOGRAD_SOURCES: [&str; 5] = ["node.cpp", "op.cpp", "op_autograd.cpp", "op_plain.cpp", "op_shapes.cpp"];
const AUTOGRAD_HEADERS: [&str; 3] = ["autograd.h", "graph.h", "op.h"];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed=kernels");
    for name in AUTOGRAD_SOURCES.iter().chain(&AUTOGRAD_HEADERS) {
        println!("cargo::rerun-if-changed={AUTOGRAD}/{name}");
    }
    for name in lltm_nvcc::VARIABLES {
        println!("cargo::rerun-if-env-changed={name}");
    }
    println!("cargo::rustc-link-arg={}", from_bridge("LINK_ARGUMENT"));
    // A dependent crate sets its own rpath from DEP_LLTM_LIBTORCH_LIB.
    println!("cargo::metadata=libtorch_lib={}", from_bridge("LIBTORCH_LIB"));
    generate_bindings("kernels/lltm.h", &out.join("contract.rs"));
    generate_bindings(&format!("{AUTOGRAD}/autograd.h"), &out.join("autograd.rs"));

    // Clippy links nothing, and has an OUT_DIR of its own.
    if env::var("RUSTC_WORKSPACE_WRAPPER").is_ok_and(|wrapper| wrapper.ends_with("clippy-driver")) {
        return leave_out_fatbins(&out);
    }
    build_autograd();
    match Nvcc::find(None) {
        Ok(nvcc) => build_fatbins(&out, &nvcc.program),
        Err(_) => {
            println!("cargo::warning=no nvcc, so the GPU binary is left out; set NVCC, or build with scripts/cargo");
            leave_out_fatbins(&out);
        }
    }
}

/// What the harness's build script has found.
fn from_bridge(name: &str) -> String {
    env::var(format!("DEP_LLTM_BRIDGE_{name}")).expect("lltm-harness is a direct dependency")
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {:?}: {cause}", command.get_program()));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn build_autograd() {
    let mut build = cc::Build::new();
    build.cpp(true).opt_level(2).debug(false).flags(from_bridge("CXX_FLAGS").split('\x1f'));
    build.files(AUTOGRAD_SOURCES.map(|name| format!("{AUTOGRAD}/{name}"))).compile("lltm_autograd");
}

fn generate_bindings(header: &str, output: &Path) {
    // The headers include nothing, so a libclang with no headers of its own will do.
    let builder = bindgen::builder().header(header).clang_args(["-xc++", "-std=c++17"]);
    let builder = builder.allowlist_item("[Ll]ltm.*").blocklist_type("LltmTensor");
    let bindings = builder.derive_default(true).generate_comments(false).generate();
    bindings.expect("bindgen reads the header").write_to_file(output).expect("OUT_DIR is writable");
}

/// Line information names each source and header by its absolute path, and nvcc has no flag to change that. For a
/// wheel it therefore reaches them through links in its working directory.
fn nvcc_on(nvcc: &Path, source: &str, folder: &Path) -> Command {
    let (mut command, mut source) = (Command::new(nvcc), PathBuf::from(source));
    if env::var_os("LLTM_FOR_WHEEL").is_some() {
        let (here, nvcc) = (Path::new("/proc/self/cwd"), nvcc.canonicalize().expect("setup.py gives nvcc's path"));
        let toolkit = nvcc.ancestors().nth(2).expect("nvcc is in a toolkit's bin");
        for (name, target) in [("toolkit", toolkit), ("kernels", Path::new("kernels"))] {
            let _ = fs::remove_file(folder.join(name));
            symlink(target.canonicalize().expect("a folder"), folder.join(name))
                .expect("the target folder is writable");
        }
        command = Command::new(here.join("toolkit").join(nvcc.strip_prefix(toolkit).expect("it is an ancestor")));
        command.current_dir(folder);
        source = here.join(source);
    }
    command.arg(source);
    command
}

fn leave_out_fatbins(out: &Path) {
    for name in KERNEL_FILES {
        fs::write(out.join(format!("{name}.fatbin")), []).expect("OUT_DIR is writable");
    }
    println!("cargo::rustc-env=LLTM_ARCHITECTURES=");
}

fn build_fatbins(out: &Path, nvcc: &Path) {
    let known = run(Command::new(nvcc).arg("--list-gpu-code"));
    let is_known = |number: &u32| known.lines().any(|line| line == format!("sm_{number}"));
    let architectures: Vec<u32> = ARCHITECTURES.into_iter().filter(is_known).collect();
    assert!(!architectures.is_empty(), "nvcc knows neither sm_75 nor anything newer");
    let has_modes = run(Command::new(nvcc).arg("--help")).contains("--compress-mode");
    for name in KERNEL_FILES {
        let mut command = nvcc_on(nvcc, &format!("kernels/{name}.cu"), out);
        // The PTX is for newer cards, and for the virtual GPU.
        let code = |number| format!("-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]");
        command.args(lltm_nvcc::FLAGS).args(architectures.iter().map(code));
        // Uncompressed, these would be 30 MB.
        command.arg("-Xfatbin=-compress-all").args(has_modes.then_some("--compress-mode=size"));
        run(command.args(["--threads=0", "-fatbin", "-o"]).arg(out.join(format!("{name}.fatbin"))));
    }
    let names: Vec<_> = architectures.iter().map(|number| format!("sm_{number}")).collect();
    println!("cargo::rustc-env=LLTM_ARCHITECTURES={}", names.join(" "));
}
