//! Looking up driver functions by name, and the private door that NVIDIA's own libraries use.

use std::{
    ffi::{CStr, CString, c_void},
    mem::MaybeUninit,
    ptr::{self, NonNull},
};

use super::{
    CUDA_VERSION,
    export::wants_per_thread_stream,
    journal,
    pointers::{In, Out},
    status::{Result, Status},
};

const PER_THREAD_STREAM: u64 = 2;
/// Newer forms with other arguments, and the release from which a plain name means them.
const LATER_FORMS: [(&str, i32); 7] = [
    ("cuCtxCreate_v4", 13000),
    ("cuCtxGetDevice_v2", i32::MAX),
    ("cuCtxSynchronize_v2", i32::MAX),
    ("cuCtxCreate_v3", 11040),
    ("cuGetProcAddress_v2", 12000),
    ("cuStreamGetCaptureInfo_v3", 12030),
    ("cuStreamGetCtx_v2", 12050),
];

fn path_at(address: usize) -> Option<CString> {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: dladdr takes any address, and on success fills the struct with strings that the loader owns.
    unsafe {
        (libc::dladdr(address as *const c_void, found.as_mut_ptr()) != 0)
            .then(|| CStr::from_ptr(found.assume_init().dli_fname).to_owned())
    }
}

/// The file name of the program or library that holds this address.
pub fn library_at(address: usize) -> String {
    let path = path_at(address).unwrap_or_else(|| c"the program".into());
    path.to_string_lossy().rsplit('/').next().unwrap_or_default().into()
}

pub fn own_path() -> Option<CString> {
    path_at(own_path as fn() -> _ as usize)
}

/// The release of the runtime that the program was linked with. That library is loaded, though ours answers for it.
pub fn runtime_version() -> i32 {
    let ask = |soname: &CStr| {
        let mut version = 0;
        // SAFETY: with RTLD_NOLOAD, nothing is loaded. The function has this signature, and needs no driver.
        unsafe {
            let library = NonNull::new(libc::dlopen(soname.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD))?;
            let function = NonNull::new(libc::dlsym(library.as_ptr(), c"cudaRuntimeGetVersion".as_ptr()))?;
            let function: extern "C" fn(&mut i32) -> u32 = std::mem::transmute(function);
            (function(&mut version) == 0).then_some(version)
        }
    };
    [c"libcudart.so.13", c"libcudart.so.12"].into_iter().find_map(ask).unwrap_or(CUDA_VERSION)
}

/// Some of the runtime's calls gained an argument in CUDA 13, and kept their names.
pub fn is_cuda_12() -> bool {
    runtime_version() < 13000
}

fn look_up(name: &str, version: i32, flags: u64) -> Option<*mut c_void> {
    // SAFETY: the library is this one, so nothing is loaded.
    let library = unsafe { libc::dlopen(own_path()?.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    if library.is_null() || !name.starts_with("cu") {
        return None;
    }
    let is_per_thread = flags & PER_THREAD_STREAM != 0 || flags == 0 && wants_per_thread_stream();
    let suffixes: &[&str] = if is_per_thread { &["_ptsz", "_ptds", ""] } else { &[""] };
    let forms = ["_v4", "_v3", "_v2", ""].into_iter().map(|form| format!("{name}{form}"));
    let forms = forms.filter(|form| LATER_FORMS.iter().all(|&(later, since)| later != form || version >= since));
    forms.flat_map(|form| suffixes.iter().map(move |suffix| format!("{form}{suffix}"))).find_map(|symbol| {
        // SAFETY: the handle is open, and the name is a C string.
        let address = unsafe { libc::dlsym(library, CString::new(symbol).ok()?.as_ptr()) };
        (!address.is_null()).then_some(address)
    })
}

fn answer(name: In<u8>, function: &Out<*mut c_void>, version: i32, flags: u64, outcome: &Out<u32>) -> Result {
    const NOT_FOUND: u32 = 1;
    let found = look_up(name.text()?, version, flags);
    outcome.set_if_wanted(if found.is_some() { 0 } else { NOT_FOUND });
    function.set(found.unwrap_or(ptr::null_mut()))
}

/// Those of the present call and of its callers, innermost first, outside this library.
pub fn return_addresses() -> Vec<usize> {
    let mut frames = [ptr::null_mut(); 32];
    // SAFETY: the buffer has room for that many frames.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), frames.len() as i32) };
    let own = own_path();
    frames[..depth as usize].iter().map(|&frame| frame as usize).skip_while(|&frame| path_at(frame) == own).collect()
}

export! {
    fn cuGetProcAddress(name: In<u8>, function: Out<*mut c_void>, version: i32, flags: u64) {
        function.set(look_up(name.text()?, version, flags).ok_or(Status::NotFound)?)
    }

    fn cuGetProcAddress_v2(name: In<u8>, function: Out<*mut c_void>, version: i32, flags: u64, outcome: Out<u32>) {
        answer(name, &function, version, flags, &outcome)
    }

    fn cuGetExportTable() {
        /// These try for a cache or for tracing, and work without.
        const OPTIONAL_USERS: [&str; 5] = ["libnvrtc", "libnvJitLink", "libcupti", "libnvvm", "ptxas"];
        let caller = library_at(return_addresses().first().copied().unwrap_or(0));
        if OPTIONAL_USERS.iter().any(|name| caller.starts_with(name)) {
            return Err(Status::NotSupported);
        }
        if caller.starts_with("libcudart.so") {
            return Err(journal::unsupported(format!(
                "a call was looked up in {caller} itself, which cannot be replaced. Look among the global symbols, \
                 as `ctypes.CDLL(None)` does"
            )));
        }
        Err(journal::unsupported(format!(
            "{caller} has a statically linked CUDA runtime, which cannot be replaced. If it is yours, link it with \
             `-cudart shared`, as nvcc does under `emulate`"
        )))
    }
}

export! {
    also "_ptsz";

    fn cudaGetDriverEntryPoint(name: In<u8>, function: Out<*mut c_void>, flags: u64, outcome: Out<u32>) {
        answer(name, &function, runtime_version(), flags, &outcome)
    }

    fn cudaGetDriverEntryPointByVersion(
        name: In<u8>, function: Out<*mut c_void>, version: i32, flags: u64, outcome: Out<u32>,
    ) {
        answer(name, &function, version, flags, &outcome)
    }
}
