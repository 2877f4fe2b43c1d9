//! NVRTC, the compiler that comes with libtorch's CUDA half.
#![allow(unsafe_code)]

use std::{
    env,
    ffi::{CString, c_char, c_int, c_void},
    fs,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    ptr,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
        mpsc::{self, RecvTimeoutError},
    },
    thread,
};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::{Compiled, Inputs, Job, Product, inputs};
use crate::{Error, Result, torch};

/// Relative to libtorch's `lib`: its own archive, then PyPI's wheels for CUDA 13 and for CUDA 12.
const FOLDERS: [&str; 3] = [".", "../../nvidia/cu13/lib", "../../nvidia/cuda_nvrtc/lib"];
const COMPILER: &str = "libnvrtc.so.";
const BUILT_INS: &str = "libnvrtc-builtins.so.";

/// NVRTC has no standard library. This has the parts that kernels commonly use, and answers to these names.
const STANDARD_LIBRARY: (&str, &str) = ("lltm_standard_library.h", include_str!("standard_library.h"));
const STANDARD_HEADERS: &str = "cuda.h cuda_runtime.h cuda_runtime_api.h device_launch_parameters.h assert.h cassert \
    float.h cfloat limits.h climits math.h cmath stddef.h cstddef stdint.h cstdint stdio.h cstdio type_traits";
/// The compiler recurses deeply.
const STACK_BYTES: usize = 256 << 20;

static HAS_ABANDONED_COMPILATION: AtomicBool = AtomicBool::new(false);

/// Whether NVRTC is still at work on a file that took too long. Exit handlers would take its data from under it.
pub fn has_abandoned_compilation() -> bool {
    HAS_ABANDONED_COMPILATION.load(Ordering::Relaxed)
}

fn beside_libtorch(name: &str) -> Vec<PathBuf> {
    let Some(libtorch) = torch::library_folder() else { return Vec::new() };
    let files = FOLDERS.iter().flat_map(|folder| fs::read_dir(libtorch.join(folder))).flatten().flatten();
    files.filter(|file| file.file_name().to_string_lossy().starts_with(name)).map(|file| file.path()).collect()
}

/// NVRTC opens its built-ins by name, and cuDNN opens NVRTC by name, but a wheel's folder is on no search path.
/// `import torch` therefore loads both beforehand, and so does this. A toolkit's copies need no help.
pub fn preload_nvrtc() {
    for path in [COMPILER, BUILT_INS].into_iter().flat_map(beside_libtorch) {
        // SAFETY: these are the libraries that libtorch came with, and they are never unloaded. If one does not
        // load, libtorch says so when it needs it.
        std::mem::forget(unsafe { Library::open(Some(&path), RTLD_LAZY | RTLD_GLOBAL) });
    }
}

type Program = *mut c_void;
type Texts = *const *const c_char;

/// A pair of functions that give the size of one of a program's results, and then its bytes.
#[derive(Clone, Copy)]
struct Getter {
    size: unsafe extern "C" fn(Program, *mut usize) -> c_int,
    bytes: unsafe extern "C" fn(Program, *mut u8) -> c_int,
}

pub struct Nvrtc {
    pub version: String,
    /// Of the wheel's CUDA headers, such as `cuda_fp16.h`.
    include_folder: PathBuf,
    create: unsafe extern "C" fn(*mut Program, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    compile: unsafe extern "C" fn(Program, c_int, Texts) -> c_int,
    destroy: unsafe extern "C" fn(*mut Program) -> c_int,
    log: Getter,
    ptx: Getter,
    cubin: Getter,
    _library: Library,
}

impl Nvrtc {
    /// `LLTM_NVRTC`, or else libtorch's.
    pub(super) fn load() -> Option<&'static Self> {
        static NVRTC: LazyLock<Option<Nvrtc>> = LazyLock::new(|| {
            preload_nvrtc();
            let path = env::var_os("LLTM_NVRTC").map(PathBuf::from).or_else(|| beside_libtorch(COMPILER).pop())?;
            // SAFETY: the library is NVRTC, whose functions have the types of nvrtc.h. It is never unloaded.
            unsafe {
                let library = Library::new(&path).ok()?;
                let getter = |name: &str| {
                    let size = library.get(format!("nvrtcGet{name}Size"));
                    let bytes = library.get(format!("nvrtcGet{name}"));
                    Some(Getter { size: *size.ok()?, bytes: *bytes.ok()? })
                };
                let mut major = 0;
                let mut minor = 0;
                library.get::<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int>("nvrtcVersion").ok()?(
                    &mut major, &mut minor,
                );
                Some(Nvrtc {
                    version: format!("NVRTC {major}.{minor}"),
                    include_folder: path.parent()?.join("../include"),
                    create: *library.get("nvrtcCreateProgram").ok()?,
                    compile: *library.get("nvrtcCompileProgram").ok()?,
                    destroy: *library.get("nvrtcDestroyProgram").ok()?,
                    log: getter("ProgramLog")?,
                    ptx: getter("PTX")?,
                    cubin: getter("CUBIN")?,
                    _library: library,
                })
            }
        });
        NVRTC.as_ref()
    }

    /// On a thread of its own, since nothing can stop it.
    pub(super) fn compile(&'static self, job: &Job) -> Result<(Compiled, Option<Inputs>)> {
        let &Job { ref stage, product, architecture, .. } = job;
        let empty_headers = STANDARD_HEADERS.split_whitespace().map(|name| (name, ""));
        stage.add_headers(&empty_headers.chain([STANDARD_LIBRARY]).collect::<Vec<_>>())?;
        let target = match product {
            Product::Ptx => format!("-arch=compute_{architecture}"),
            Product::MachineCode => format!("-arch=sm_{architecture} --ptxas-options=-v"),
        };
        let flags = format!("-std=c++17 -lineinfo -w -default-device {target} --pre-include={}", STANDARD_LIBRARY.0);
        let folders = stage.include_folders().into_iter().chain([self.include_folder.clone()]);
        let includes = folders.map(|folder| [b"-I", folder.as_os_str().as_bytes()].concat());
        let options: Vec<CString> = flags.split(' ').map(Vec::from).chain(includes).flat_map(CString::new).collect();
        let trouble = |cause: &dyn std::fmt::Display| Error::Unavailable(format!("cannot run NVRTC: {cause}"));
        let source = CString::new(fs::read(stage.source()).map_err(|cause| trouble(&cause))?)
            .map_err(|cause| trouble(&cause))?;
        let (sender, receiver) = mpsc::channel();
        let work = move || drop(sender.send(self.run(&source, &options, product)));
        thread::Builder::new().stack_size(STACK_BYTES).spawn(work).map_err(|cause| trouble(&cause))?;
        let compiled = job.wait_for(|limit| match receiver.recv_timeout(limit) {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            ended => ended.map(Some).map_err(|cause| trouble(&cause)),
        });
        let (compiled, ptx) = compiled.inspect_err(|_| HAS_ABANDONED_COMPILATION.store(true, Ordering::Relaxed))?;
        // The nearest that it has to a list: the files that gave code, and that code for those that gave only values.
        let inputs = compiled.output.is_some().then(|| {
            let code = ptx.lines().filter(|line| !line.trim_start().starts_with(".file"));
            job.inputs(code.collect(), inputs::source_files(&ptx))
        });
        Ok((compiled, inputs))
    }

    /// Also gives the PTX.
    fn run(&self, source: &CString, options: &[CString], product: Product) -> (Compiled, String) {
        let mut program = ptr::null_mut();
        let options = options.iter().map(|option| option.as_ptr()).collect::<Vec<_>>();
        // SAFETY: every string ends with a zero and outlives the calls, and each buffer has the size that NVRTC asked
        // for. Its calls refuse a null program.
        unsafe {
            (self.create)(&mut program, source.as_ptr(), c"kernel.cu".as_ptr(), 0, ptr::null(), ptr::null());
            let has_compiled = (self.compile)(program, options.len() as c_int, options.as_ptr()) == 0;
            let get = |getter: Getter| {
                let mut size = 0;
                (getter.size)(program, &mut size);
                let mut bytes = vec![0; size + 1];
                (getter.bytes)(program, bytes.as_mut_ptr());
                bytes.truncate(size);
                bytes
            };
            let output = has_compiled.then(|| get(if product == Product::Ptx { self.ptx } else { self.cubin }));
            let printed = String::from_utf8_lossy(&get(self.log)).trim_end_matches('\0').to_owned();
            let ptx = String::from_utf8_lossy(&get(self.ptx)).into_owned();
            (self.destroy)(&mut program);
            (Compiled { output, printed }, ptx)
        }
    }
}
