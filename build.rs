//! Builds what Rust cannot: the bridge to libtorch, the CUDA kernels, and their emulator.

#[path = "src/gpu/flags.rs"]
mod flags;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

const KERNEL_FILES: [&str; 2] = ["fused", "pointwise"];
const ARCHITECTURES: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
const BRIDGE: &str = "src/torch";
const BRIDGE_FOLDERS: [&str; 2] = [BRIDGE, "src/cell/autograd"];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed=kernels");
    thread::scope(|scope| {
        scope.spawn(|| build_bridge(&out));
        build_driver_alias(&out);
        generate_bindings(&out);
        build_emulator(&out);
        build_fatbins(&out);
    });
}

fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {:?}: {cause}", command.get_program()));
    assert!(output.status.success(), "{command:?} failed:\n{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8_lossy(&output.stdout).trim().to_owned()
}

fn files_in(folder: &str, extension: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).expect("a source folder").map(|entry| entry.expect("a source file").path());
    let mut files: Vec<_> = entries.filter(|path| path.extension().is_some_and(|found| found == extension)).collect();
    files.sort();
    files
}

fn variable(name: &str) -> Option<PathBuf> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).map(PathBuf::from)
}

fn build_bridge(out: &Path) {
    let libraries = PathBuf::from(env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder"));
    let include = variable("LIBTORCH_INCLUDE").unwrap_or_else(|| libraries.join("..")).join("include");
    let abi = variable("LIBTORCH_CXX11_ABI").unwrap_or("1".into());
    let [sources, headers] = ["cpp", "h"].map(|kind| BRIDGE_FOLDERS.map(|folder| files_in(folder, kind)).concat());
    for file in sources.iter().chain(&headers) {
        println!("cargo::rerun-if-changed={}", file.display());
    }
    let mut build = cc::Build::new();
    build.cpp(true).std("c++20").opt_level(2).debug(false).flag("-fopenmp").include(BRIDGE).files(sources);
    build.flag("-isystem").flag(&include).flag("-isystem").flag(include.join("torch/csrc/api/include"));
    build.define("_GLIBCXX_USE_CXX11_ABI", abi.to_str());
    if libraries.join("libtorch_cuda.so").exists() {
        build.define("LLTM_LIBTORCH_HAS_CUDA", None);
    }
    // cargo puts this folder on the library path of all that it runs, so nothing else may be in it.
    build.out_dir(out.join("bridge")).compile("lltm_bridge");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{}", libraries.display());
    // Link arguments do not reach a dependent crate, which sets its own rpath from DEP_LLTM_LIBTORCH_LIB.
    println!("cargo::metadata=libtorch_lib={}", libraries.display());
    println!("cargo::rustc-env=LLTM_LIBTORCH_LIB={}", libraries.display());
}

/// An empty library named `libcuda.so` that depends on `libcuda.so.1`. `bind_cudarc_to_driver` says why.
fn build_driver_alias(out: &Path) {
    let link = |soname: &str, needed: Option<&Path>, output: &Path| {
        run(Command::new(cc::Build::new().get_compiler().path())
            .args(["-shared", "-nostdlib", "-s", &format!("-Wl,-soname,{soname},--no-as-needed,-z,noexecstack")])
            .args(needed)
            .args(["-xc", "/dev/null", "-o"])
            .arg(output))
    };
    let placeholder = out.join("driver-placeholder");
    link("libcuda.so.1", None, &placeholder);
    link("libcuda.so", Some(&placeholder), &out.join("driver-alias"));
}

fn generate_bindings(out: &Path) {
    let headers = [
        ("kernels/lltm.h", "contract.rs"),
        ("kernels/emulator/control.h", "control.rs"),
        (&format!("{BRIDGE}/bridge.h"), "bridge.rs"),
    ];
    for (header, output) in headers {
        // The headers include nothing, so a libclang with no headers of its own will do.
        let mut builder = bindgen::builder().header(header).clang_args(["-xc++", "-std=c++17"]);
        builder = builder.allowlist_item("[Ll]ltm.*").derive_default(true).generate_comments(false);
        if output == "control.rs" {
            builder = builder.dynamic_library_name("Control").dynamic_link_require_all(true).wrap_unsafe_ops(true);
        }
        let bindings = builder.generate().expect("bindgen reads the header");
        bindings.write_to_file(out.join(output)).expect("OUT_DIR is writable");
    }
}

fn build_emulator(out: &Path) {
    // The checked mode needs GCC's instrumentation, whatever compiles the bridge.
    let compiler = || Command::new(env::var_os("LLTM_CXX").unwrap_or("g++".into()));
    let driver = out.join("libcuda.so");
    run(compiler()
        .args(["-std=c++17", "-O2", "-shared", "-fPIC", "-s", "-Wall", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"])
        .args(files_in("kernels/emulator/driver", "cpp"))
        .args(["-Wl,-soname,libcuda.so", "-Wl,-Bsymbolic", "-ldl", "-lrt", "-o"])
        .arg(&driver));
    for name in KERNEL_FILES {
        for (mode, mode_flags) in [("unchecked", flags::UNCHECKED), ("checked", flags::CHECKED)] {
            let object = out.join(format!("{name}-{mode}.o"));
            run(compiler()
                .args(flags::EMULATED)
                .args(mode_flags)
                .arg(format!("-fdebug-prefix-map={}=.", env!("CARGO_MANIFEST_DIR")))
                .args(["-Ikernels/emulator/shim", "-c", "-xc++", &format!("kernels/{name}.cu"), "-o"])
                .arg(&object));
            run(compiler().arg("-shared").args([&object, &driver]).arg("-o").arg(object.with_extension("so")));
        }
    }
}

fn build_fatbins(out: &Path) {
    let home = variable("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let candidates = variable("NVCC").map_or_else(|| vec!["nvcc".into(), home.join("bin/nvcc")], |chosen| vec![chosen]);
    let nvcc = candidates.into_iter().find(|nvcc| Command::new(nvcc).arg("--version").output().is_ok());
    println!("cargo::rustc-env=LLTM_NVCC={}", nvcc.clone().unwrap_or_default().display());
    let Some(nvcc) = nvcc else {
        println!("cargo::warning=no nvcc, so the GPU binary is left out; set NVCC, or build with scripts/cargo");
        for name in KERNEL_FILES {
            fs::write(out.join(format!("{name}.fatbin")), []).expect("OUT_DIR is writable");
        }
        println!("cargo::rustc-env=LLTM_ARCHITECTURES=");
        return;
    };
    let known = run(Command::new(&nvcc).arg("--list-gpu-code"));
    let is_known = |number: &u32| known.lines().any(|line| line == format!("sm_{number}"));
    let architectures: Vec<u32> = ARCHITECTURES.into_iter().filter(is_known).collect();
    let oldest = architectures.first().expect("nvcc knows sm_75 or something newer");
    for name in KERNEL_FILES {
        run(Command::new(&nvcc)
            .args(flags::NVCC)
            .args(architectures.iter().map(|number| format!("-gencode=arch=compute_{number},code=sm_{number}")))
            .arg(format!("-gencode=arch=compute_{oldest},code=compute_{oldest}"))
            .args(["--threads=0", "-fatbin", &format!("kernels/{name}.cu"), "-o"])
            .arg(out.join(format!("{name}.fatbin"))));
    }
    let names: Vec<_> = architectures.iter().map(|number| format!("sm_{number}")).collect();
    println!("cargo::rustc-env=LLTM_ARCHITECTURES={}", names.join(" "));
}
