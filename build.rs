//! Builds what one crate cannot: the bridge to libtorch, the CUDA kernels, and the virtual GPU.

#[path = "src/gpu/flags.rs"]
mod flags;

use std::{
    env,
    fmt::Debug,
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    thread,
};

const KERNEL_FILES: [&str; 4] = ["tiled", "tensor-cores", "gates", "persistent"];
const ARCHITECTURES: [u32; 7] = [75, 80, 86, 89, 90, 100, 120];
const BRIDGE: &str = "src/torch";
const HOST_OPERATIONS: &str = "src/torch/virtual_gpu";
const BRIDGE_FOLDERS: [&str; 2] = [BRIDGE, "src/cell/autograd"];

fn main() {
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    println!("cargo::rerun-if-changed=kernels");
    let (libtorch, nvcc) = (Libtorch::find(), find_nvcc());
    for (name, tool) in [("LLTM_NVCC", nvcc.clone()), ("LLTM_NINJA", variable("NINJA"))] {
        println!("cargo::rustc-env={name}={}", tool.filter(|_| !is_for_wheel()).unwrap_or_default().display());
    }
    thread::scope(|scope| {
        scope.spawn(|| build_bridge(&out, &libtorch));
        scope.spawn(|| build_virtual_gpu(&out));
        build_driver_alias(&out);
        generate_bindings(&out);
        build_fatbins(&out, nvcc.as_deref());
        build_host_operations(&out, &libtorch, nvcc.as_deref());
    });
}

/// setup.py says so. A wheel holds no path of this machine, and runs with a CPU-only PyTorch of the same version.
fn is_for_wheel() -> bool {
    variable("LLTM_FOR_WHEEL").is_some()
}

/// For slow intermediate results. Building and linting have an `OUT_DIR` each, and share this; cargo's lock on the
/// profile's folder keeps them apart.
fn kept_folder(out: &Path) -> PathBuf {
    let profile = out.ancestors().nth(3).filter(|folder| folder.join(".cargo-lock").exists());
    let folder = profile.unwrap_or(out).join("lltm-intermediates");
    fs::create_dir_all(&folder).expect("the target folder is writable");
    folder
}

/// Skips a slow step whose settings and input files are as they were when it last succeeded.
fn unless_fresh(out: &Path, step: &str, settings: impl Debug, inputs: &[PathBuf], build: impl FnOnce()) {
    let mut hasher = DefaultHasher::new();
    format!("{settings:?}").hash(&mut hasher);
    for input in inputs {
        (input, fs::read(input).expect("an input is readable")).hash(&mut hasher);
    }
    let (stamp, digest) = (out.join(format!("{step}.stamp")), hasher.finish().to_string());
    if !fs::read_to_string(&stamp).is_ok_and(|known| known == digest) {
        fs::write(&stamp, "").expect("OUT_DIR is writable");
        build();
        fs::write(&stamp, digest).expect("OUT_DIR is writable");
    }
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

struct Libtorch {
    libraries: PathBuf,
    include: PathBuf,
    abi: PathBuf,
}

impl Libtorch {
    fn find() -> Self {
        let libraries = PathBuf::from(env::var_os("DEP_TCH_LIBTORCH_LIB").expect("torch-sys names libtorch's folder"));
        let include = variable("LIBTORCH_INCLUDE").unwrap_or_else(|| libraries.join("..")).join("include");
        Self { libraries, include, abi: variable("LIBTORCH_CXX11_ABI").unwrap_or("1".into()) }
    }

    fn has_cuda(&self) -> bool {
        self.libraries.join("libtorch_cuda.so").exists()
    }

    fn compiler(&self) -> cc::Build {
        let mut build = cc::Build::new();
        build.cpp(true).std("c++20").opt_level(2).debug(false).define("_GLIBCXX_USE_CXX11_ABI", self.abi.to_str());
        build.flag("-isystem").flag(&self.include).flag("-isystem").flag(self.include.join("torch/csrc/api/include"));
        build
    }

    /// Compiles each source that has changed, and returns all the objects.
    fn compile(&self, out: &Path, build: &cc::Build, sources: &[PathBuf], headers: &[PathBuf]) -> Vec<PathBuf> {
        for file in sources.iter().chain(headers) {
            println!("cargo::rerun-if-changed={}", file.display());
        }
        // An upgrade in place changes no path.
        let installed = fs::metadata(self.libraries.join("libc10.so")).and_then(|file| file.modified()).ok();
        let out = &kept_folder(out);
        let compile = |source: &PathBuf| {
            let name = source.to_string_lossy().replace('/', "-");
            let (object, mut command) = (out.join(format!("{name}.o")), build.get_compiler().to_command());
            let settings = (format!("{command:?}"), installed);
            unless_fresh(out, &name, settings, &[headers, std::slice::from_ref(source)].concat(), || {
                let warnings = command.arg("-c").arg(source).arg("-o").arg(&object).output().expect("a C++ compiler");
                let printed = String::from_utf8_lossy(&warnings.stderr);
                assert!(warnings.status.success(), "{command:?} failed:\n{printed}");
                printed.lines().for_each(|line| println!("cargo::warning={line}"));
            });
            object
        };
        thread::scope(|scope| {
            let jobs: Vec<_> = sources.iter().map(|source| scope.spawn(|| compile(source))).collect();
            jobs.into_iter().map(|job| job.join().expect("the source compiles")).collect()
        })
    }
}

fn build_bridge(out: &Path, libtorch: &Libtorch) {
    let [sources, headers] = ["cpp", "h"].map(|kind| BRIDGE_FOLDERS.map(|folder| files_in(folder, kind)).concat());
    let mut build = libtorch.compiler();
    build.flag("-fopenmp").include(BRIDGE);
    if libtorch.has_cuda() && !is_for_wheel() {
        build.define("LLTM_LIBTORCH_HAS_CUDA", None);
    }
    let objects = libtorch.compile(out, &build, &sources, &headers);
    // cargo puts this folder on the library path of all that it runs, so nothing else may be in it.
    fs::create_dir_all(out.join("bridge")).expect("OUT_DIR is writable");
    build.objects(objects).out_dir(out.join("bridge")).compile("lltm_bridge");
    let libraries = libtorch.libraries.display();
    if is_for_wheel() {
        // libtorch.so has no code, but it brings in the CUDA half wherever there is one.
        println!(
            "cargo::rustc-link-arg=-Wl,-rpath,$ORIGIN/../torch/lib,--push-state,--no-as-needed,-ltorch,--pop-state"
        );
    } else {
        println!("cargo::rustc-link-arg=-Wl,-rpath,{libraries}");
    }
    // Link arguments do not reach a dependent crate, which sets its own rpath from DEP_LLTM_LIBTORCH_LIB.
    println!("cargo::metadata=libtorch_lib={libraries}");
}

/// libtorch's CUDA operations for the virtual GPU. The file is empty if libtorch or the headers lack CUDA.
fn build_host_operations(out: &Path, libtorch: &Libtorch, nvcc: Option<&Path>) {
    let library = out.join("host-operations");
    let toolkit = nvcc.and_then(|nvcc| Some(nvcc.canonicalize().ok()?.parent()?.join("../include")));
    // PyTorch's wheel brings Triton, which has a copy of CUDA's headers.
    let wheel = libtorch.libraries.join("../../triton/backends/nvidia/include");
    let mut candidates = toolkit.into_iter().chain([wheel, "/usr/include".into()]);
    let Some(cuda) = candidates.find(|folder| libtorch.has_cuda() && folder.join("crt/host_config.h").exists()) else {
        return fs::write(library, []).expect("OUT_DIR is writable");
    };
    let mut build = libtorch.compiler();
    build.flag("-fvisibility=hidden").flag("-isystem").flag(cuda).include("emulator/api");
    let headers = [files_in(HOST_OPERATIONS, "h"), files_in("emulator/api", "h")].concat();
    let objects = libtorch.compile(out, &build, &files_in(HOST_OPERATIONS, "cpp"), &headers);
    unless_fresh(out, "host-operations", &libtorch.libraries, &objects, || {
        // It has no rpath: it must use the libtorch that its process already has. Lazy binding lets it start with
        // another release, and refuse that.
        run(Command::new(build.get_compiler().path())
            .args(["-shared", "-s", "-Wl,-z,lazy"])
            .args(&objects)
            .arg("-L")
            .arg(&libtorch.libraries)
            .args(["-ltorch_cuda", "-ltorch_cpu", "-lc10_cuda", "-lc10", "-ldl", "-o"])
            .arg(&library));
    });
}

/// The stand-in runtime and driver: the crate in `emulator/`, as a shared library.
///
/// A package cannot hold a second `Cargo.toml`, so that crate is laid out again in `OUT_DIR`, with this lock file.
fn build_virtual_gpu(out: &Path) {
    println!("cargo::rerun-if-changed=emulator");
    println!("cargo::rerun-if-changed=Cargo.lock");
    let (root, folder) = (env::current_dir().expect("cargo starts in the package"), kept_folder(out).join("crate"));
    let manifest = fs::read_to_string("emulator/manifest.toml").expect("the emulator's manifest");
    let manifest = manifest.replace("\"../lib.rs\"", &format!("{:?}", root.join("emulator/lib.rs")))
        + "\n[workspace]\n\n[profile.release]\nstrip = \"debuginfo\"\n";
    unless_fresh(&kept_folder(out), "crate", &manifest, &["Cargo.lock".into()], || {
        fs::create_dir_all(&folder).expect("OUT_DIR is writable");
        fs::write(folder.join("Cargo.toml"), &manifest).expect("OUT_DIR is writable");
        fs::write(folder.join("Cargo.lock"), fs::read("Cargo.lock").expect("the lock file"))
            .expect("OUT_DIR is writable");
    });
    let builds = kept_folder(out).join("target");
    let target = env::var("TARGET").expect("cargo sets TARGET");
    let build = |options: &[&str]| {
        let mut cargo = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"));
        // The first would be clippy.
        cargo.env_remove("RUSTC_WORKSPACE_WRAPPER").env_remove("CARGO_BUILD_BUILD_DIR");
        cargo.args(["rustc", "--release", "--lib", "--crate-type=cdylib", "--target", &target]).args(options);
        cargo.arg("--manifest-path").arg(folder.join("Cargo.toml")).arg("--target-dir").arg(&builds);
        cargo.args(["--", "-Clink-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete"]);
        cargo.arg(format!("--remap-path-prefix={}=", root.display()));
        cargo
    };
    // The dependencies have usually been fetched already, and there may be no network.
    if !build(&["--offline"]).output().is_ok_and(|output| output.status.success()) {
        run(&mut build(&[]));
    }
    fs::copy(builds.join(&target).join("release/liblltm_emulator.so"), out.join("virtual-gpu")).expect("the library");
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
    let headers = [("kernels/lltm.h", "contract.rs"), (&format!("{BRIDGE}/bridge.h"), "bridge.rs")];
    for (header, output) in headers {
        // The headers include nothing, so a libclang with no headers of its own will do.
        let builder = bindgen::builder().header(header).clang_args(["-xc++", "-std=c++17"]);
        let builder = builder.allowlist_item("[Ll]ltm.*").derive_default(true).generate_comments(false);
        let bindings = builder.generate().expect("bindgen reads the header");
        bindings.write_to_file(out.join(output)).expect("OUT_DIR is writable");
    }
}

fn find_nvcc() -> Option<PathBuf> {
    let home = variable("CUDA_HOME").unwrap_or("/usr/local/cuda".into());
    let on_path =
        env::split_paths(&env::var_os("PATH").unwrap_or_default()).map(|folder| folder.join("nvcc")).collect();
    let usual = [on_path, vec![home.join("bin/nvcc")]].concat();
    let candidates = variable("NVCC").map_or(usual, |chosen| vec![chosen]);
    candidates.into_iter().find(|nvcc| Command::new(nvcc).arg("--version").output().is_ok())
}

/// Line information names each source and header by its absolute path, and nvcc has no flag to change that. For a
/// wheel it therefore reaches them through links in its working directory.
fn nvcc_on(nvcc: &Path, source: &str, folder: &Path) -> Command {
    let (mut command, mut source) = (Command::new(nvcc), PathBuf::from(source));
    if is_for_wheel() {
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

fn build_fatbins(out: &Path, nvcc: Option<&Path>) {
    let Some(nvcc) = nvcc else {
        println!("cargo::warning=no nvcc, so the GPU binary is left out; set NVCC, or build with scripts/cargo");
        for name in KERNEL_FILES {
            fs::write(out.join(format!("{name}.fatbin")), []).expect("OUT_DIR is writable");
        }
        println!("cargo::rustc-env=LLTM_ARCHITECTURES=");
        return;
    };
    let known = run(Command::new(nvcc).arg("--list-gpu-code"));
    let is_known = |number: &u32| known.lines().any(|line| line == format!("sm_{number}"));
    let architectures: Vec<u32> = ARCHITECTURES.into_iter().filter(is_known).collect();
    assert!(!architectures.is_empty(), "nvcc knows neither sm_75 nor anything newer");
    let version = run(Command::new(nvcc).arg("--version"));
    let headers = ["h", "cuh"].map(|kind| files_in("kernels", kind)).concat();
    let (kept, has_modes) = (kept_folder(out), run(Command::new(nvcc).arg("--help")).contains("--compress-mode"));
    for name in KERNEL_FILES {
        let (mut command, fatbin) = (nvcc_on(nvcc, &format!("kernels/{name}.cu"), &kept), format!("{name}.fatbin"));
        // The PTX is for newer cards, and for the virtual GPU.
        let code = |number| format!("-gencode=arch=compute_{number},code=[sm_{number},compute_{number}]");
        command.args(flags::NVCC).args(architectures.iter().map(code));
        // Uncompressed, these would be 30 MB.
        command.arg("-Xfatbin=-compress-all").args(has_modes.then_some("--compress-mode=size"));
        command.args(["--threads=0", "-fatbin"]);
        let settings = (&version, format!("{command:?}"));
        command.arg("-o").arg(kept.join(&fatbin));
        let inputs = [&headers[..], &[format!("kernels/{name}.cu").into()]].concat();
        unless_fresh(&kept, name, settings, &inputs, || drop(run(&mut command)));
        fs::copy(kept.join(&fatbin), out.join(&fatbin)).expect("OUT_DIR is writable");
    }
    let names: Vec<_> = architectures.iter().map(|number| format!("sm_{number}")).collect();
    println!("cargo::rustc-env=LLTM_ARCHITECTURES={}", names.join(" "));
}
