//! The cache of compiled CUDA that the virtual GPU's tests share. It lasts from one run to the next.

use std::{
    env,
    fs::{self, File},
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    process::Command,
    sync::LazyLock,
};

use lltm_nvcc::Nvcc;

static NVCC: LazyLock<Nvcc> = LazyLock::new(|| Nvcc::find(None).expect("these tests need nvcc; use scripts/cargo"));

/// The folder beside the programs that every test uses in place of the user's cache.
pub fn cache_folder() -> PathBuf {
    let test = env::current_exe().unwrap();
    let folder = test.ancestors().nth(2).expect("a test is in its profile's deps/").join("test-cache");
    fs::create_dir_all(&folder).unwrap();
    folder
}

/// What `command`, which runs nvcc, makes of the source. That may include only the `.h` files beside it.
///
/// `settings` stands for anything else that changes the result.
pub fn compiled(mut command: Command, source: &Path, settings: &str) -> PathBuf {
    let beside = fs::read_dir(source.parent().unwrap()).unwrap().map(|entry| entry.unwrap().path());
    let mut inputs: Vec<PathBuf> =
        beside.filter(|path| path == source || path.extension() == Some("h".as_ref())).collect();
    inputs.sort();
    let mut hasher = DefaultHasher::new();
    (format!("{command:?}"), &NVCC.program, &NVCC.version, settings).hash(&mut hasher);
    for input in inputs {
        (fs::read(&input).unwrap(), input).hash(&mut hasher);
    }
    let folder = cache_folder().join(format!("compiled/{:016x}", hasher.finish()));
    fs::create_dir_all(&folder).unwrap();
    let lock = File::create(folder.join("lock")).unwrap();
    lock.lock().unwrap();
    let result = folder.join(source.file_stem().unwrap());
    if !result.exists() {
        let partial = folder.join("partial");
        let output = command.arg(source).arg("-o").arg(&partial).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        fs::rename(partial, &result).unwrap();
    }
    result
}

/// The source's PTX for sm_90a, with its lines.
pub fn ptx_of(source: &Path) -> String {
    let mut nvcc = Command::new(&NVCC.program);
    nvcc.args(["-arch=sm_90a", "-std=c++17", "-lineinfo", "-w", "-ptx"]);
    fs::read_to_string(compiled(nvcc, source, "")).unwrap()
}
