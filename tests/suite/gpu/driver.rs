//! Which library is taken for the driver.

use std::{
    env,
    ffi::OsString,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use cudarc::driver::{result, sys::CUresult};
use lltm::unstable::gpu::{DRIVER_FUNCTIONS, bind_cudarc_to_driver};

use crate::support::{bench, expect, program, skip, succeed, this_test};

/// Builds `folder/file` with the driver's soname. Each of its functions returns `answer`.
fn fake_driver<'a>(folder: &Path, file: &str, functions: impl Iterator<Item = &'a &'a str>, answer: CUresult) {
    fs::create_dir_all(folder).unwrap();
    let source: String = functions.map(|name| format!("int {name}() {{ return {}; }}\n", answer as u32)).collect();
    fs::write(folder.join("fake.c"), source).unwrap();
    let flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "fake.c", "-o", file];
    succeed(Command::new("cc").current_dir(folder).args(flags));
}

/// The folders in the build directory that cargo has put on the library path.
fn cargos_folders() -> Vec<PathBuf> {
    let built = Path::new(env!("CARGO_BIN_EXE_lltm-bench")).parent().unwrap();
    let path = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    env::split_paths(&path).filter(|folder| folder.starts_with(built)).collect()
}

fn library_path(last: &[PathBuf]) -> OsString {
    let inherited = env::var_os("LD_LIBRARY_PATH").unwrap_or_default();
    let has_no_driver = |folder: &PathBuf| !folder.join("libcuda.so.1").exists();
    env::join_paths(env::split_paths(&inherited).filter(has_no_driver).chain(last.iter().cloned())).unwrap()
}

#[test]
fn cudarc_gets_the_driver_behind_cargos_folders_and_a_toolkits_stubs() {
    const DRIVERS_ANSWER: CUresult = CUresult::CUDA_ERROR_SYSTEM_NOT_READY;
    if env::var_os("LLTM_TEST_FAKE_DRIVER").is_some() {
        bind_cudarc_to_driver().unwrap();
        return assert_eq!(result::init().unwrap_err().0, DRIVERS_ANSWER);
    }
    let folder = tempfile::tempdir().unwrap();
    let [stubs, system] = ["stubs", "system"].map(|name| folder.path().join(name));
    fake_driver(&stubs, "libcuda.so", DRIVER_FUNCTIONS.iter(), CUresult::CUDA_ERROR_STUB_LIBRARY);
    fake_driver(&system, "libcuda.so.1", DRIVER_FUNCTIONS.iter(), DRIVERS_ANSWER);
    let words = this_test();
    let mut again = assert_cmd::Command::new(&words[0]);
    again.args(&words[1..]).env("LLTM_TEST_FAKE_DRIVER", "1").env_remove("LD_PRELOAD");
    expect(again.env("LD_LIBRARY_PATH", library_path(&[stubs, system])), 0, &["1 passed"]);
}

#[test]
fn a_driver_that_lacks_a_function_is_exit_3() {
    let folder = tempfile::tempdir().unwrap();
    let functions = DRIVER_FUNCTIONS.iter().filter(|&&name| name != "cuModuleLoadData");
    fake_driver(folder.path(), "libcuda.so.1", functions, CUresult::CUDA_SUCCESS);
    let mut command = bench("cuda -b 2 -f 3 -s 4 -r 1");
    command.env("LD_LIBRARY_PATH", library_path(&[folder.path().into()])).env_remove("LD_PRELOAD");
    expect(&mut command, 3, &["libcuda.so.1 lacks cuModuleLoadData"]);
}

#[test]
fn nothing_on_cargos_library_path_is_named_like_a_cuda_library() {
    let folders = cargos_folders();
    if folders.is_empty() {
        return skip("cargo did not start it");
    }
    for entry in folders.iter().flat_map(fs::read_dir).flatten() {
        let path = entry.unwrap().path();
        let name = path.file_name().unwrap().to_string_lossy();
        let is_cudas = ["libcuda.so", "libcudart.so", "libnvidia-ml.so"].iter().any(|start| name.starts_with(start));
        assert!(!is_cudas, "{}", path.display());
    }
}

#[test]
fn every_driver_function_that_the_program_can_call_is_looked_for_first() {
    let Ok(listed) = Command::new("nm").arg("--demangle").arg(program()).output() else { return skip("needs nm") };
    let symbols = String::from_utf8_lossy(&listed.stdout);
    // cudarc keeps each function's address in a static of this name.
    let function = |line| str::split_once(line, "cudarc::driver::sys::")?.1.split_once("::_S").map(|found| found.0);
    let linked: Vec<&str> = symbols.lines().filter_map(function).collect();
    if linked.is_empty() {
        return skip("the program is stripped");
    }
    let unlisted: Vec<_> = linked.iter().filter(|name| !DRIVER_FUNCTIONS.contains(name)).collect();
    assert!(unlisted.is_empty(), "add these to DRIVER_FUNCTIONS: {unlisted:?}");
}
