//! Loads the parts of NVRTC that libtorch needs to fuse TorchScript, and cannot find by itself.
#![allow(unsafe_code)]

use std::{fs, path::PathBuf};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use crate::torch;

/// Relative to libtorch's `lib`: its own archive, then PyPI's wheels for CUDA 13 and for CUDA 12.
const FOLDERS: [&str; 3] = [".", "../../nvidia/cu13/lib", "../../nvidia/cuda_nvrtc/lib"];
const NAMES: [&str; 2] = ["libnvrtc.so.", "libnvrtc-builtins.so."];

/// NVRTC opens its built-ins by name, and cuDNN opens NVRTC by name, but a wheel's folder is on no search path.
/// `import torch` therefore loads both beforehand, and so does this. A toolkit's copies need no help.
pub fn preload_nvrtc() {
    let Some(libtorch) = torch::library_folder() else { return };
    let files = FOLDERS.iter().flat_map(|folder| fs::read_dir(libtorch.join(folder))).flatten().flatten();
    let is_wanted = |path: &PathBuf| {
        path.file_name().is_some_and(|file| NAMES.iter().any(|name| file.to_string_lossy().starts_with(name)))
    };
    for path in files.map(|file| file.path()).filter(is_wanted) {
        // SAFETY: these are the libraries that libtorch came with, and they are never unloaded. If one does not
        // load, libtorch says so when it needs it.
        std::mem::forget(unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) });
    }
}
