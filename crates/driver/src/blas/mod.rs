//! cuBLAS and cuBLASLt. Their arithmetic is the host's, in the stream's order, with each operand checked.

mod lacking;
mod light;
mod matrix;
mod products;
mod vectors;

use std::{
    collections::BTreeMap,
    ffi::{CStr, c_char},
    sync::Mutex,
};

use self::matrix::{Element, Matrix, Operands, Scalar};
use super::{
    Handle,
    context::Device,
    export::{current_call, plain_call_name},
    journal, lock,
    pointers::{In, Out},
    queue,
    status::{Result, Status},
    unread::because,
    work::{Label, Turn, Work, WorkKind},
};

const VERSION: [i32; 3] = [13, 1, 0];
const VERSION_NUMBER: i32 = VERSION[0] * 10000 + VERSION[1] * 100 + VERSION[2];

/// What a handle holds.
#[derive(Clone, Copy)]
struct Context {
    stream: Handle,
    math_mode: u32,
    has_device_scalars: bool,
}

static CONTEXTS: Mutex<BTreeMap<Handle, Context>> = Mutex::new(BTreeMap::new());

/// The `cublasStatus_t` for an error.
pub fn status_code(status: Status) -> u32 {
    match status {
        Status::NotInitialised | Status::NoDevice => 1,
        Status::OutOfMemory => 3,
        Status::InvalidValue | Status::InvalidPitch => 7,
        Status::NotSupported => 15,
        _ => 13,
    }
}

fn invalid(cause: &str) -> Status {
    because(Status::InvalidValue, cause)
}

fn unsupported(what: &str) -> Status {
    journal::unsupported(format!("{} with {what}", plain_call_name()))
}

/// The type that the call's name gives, as in `cublasSgemm` and `cublasIdamax`.
fn named_element() -> Element {
    match current_call().trim_start_matches("cublas").trim_start_matches('I').as_bytes()[0].to_ascii_uppercase() {
        b'D' => Element::F64,
        b'H' => Element::F16,
        _ => Element::F32,
    }
}

fn with_context<T>(handle: Handle, action: impl FnOnce(&mut Context) -> T) -> Result<T> {
    let found = lock(&CONTEXTS).get_mut(&handle).map(action);
    found.ok_or_else(|| because(Status::NotInitialised, "the handle has not been created, or has been destroyed"))
}

impl Context {
    fn of(handle: Handle) -> Result<Self> {
        with_context(handle, |context| *context)
    }

    /// One on the host is read now.
    fn scalar(self, name: &'static str, address: u64, element: Element) -> Result<Scalar> {
        match address {
            0 => Err(invalid(&format!("{name} is null"))),
            _ if self.has_device_scalars => Ok(Scalar::OnDevice(Matrix::vector(name, address, element, 1, 1))),
            // SAFETY: the caller vouches for it.
            _ => Ok(Scalar::Value(unsafe { element.read(address) })),
        }
    }

    /// `pointers` are the call's addresses on the device.
    fn submit(self, pointers: &[u64], body: impl Fn(&mut Operands) -> Result + Send + Sync + 'static) -> Result {
        let stream = queue::resolve(self.stream)?;
        let run = move |turn: &Turn| {
            let mut operands = Operands::new(turn, stream.device);
            // A failure is the device's, and has been reported.
            let _ = body(&mut operands);
            operands.finish();
            Ok(())
        };
        let label = Label::of_call(plain_call_name());
        queue::submit_work(
            stream,
            Work {
                label,
                kind: WorkKind::Kernel,
                pointers: pointers.into(),
                may_wait_for_host: false,
                run: Box::new(run),
            },
        )
    }
}

fn status_words(code: u32) -> [&'static CStr; 2] {
    match code {
        0 => [c"CUBLAS_STATUS_SUCCESS", c"success"],
        1 => [c"CUBLAS_STATUS_NOT_INITIALIZED", c"the handle or the library is not initialised"],
        3 => [c"CUBLAS_STATUS_ALLOC_FAILED", c"out of memory"],
        7 => [c"CUBLAS_STATUS_INVALID_VALUE", c"invalid argument"],
        13 => [c"CUBLAS_STATUS_EXECUTION_FAILED", c"the work could not be run"],
        15 => [c"CUBLAS_STATUS_NOT_SUPPORTED", c"not supported by the emulator"],
        _ => [c"CUBLAS_STATUS_INTERNAL_ERROR", c"unknown error"],
    }
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusName(code: u32) -> *const c_char {
    status_words(code)[0].as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetStatusString(code: u32) -> *const c_char {
    status_words(code)[1].as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetStatusName(code: u32) -> *const c_char {
    cublasGetStatusName(code)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetStatusString(code: u32) -> *const c_char {
    cublasGetStatusString(code)
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetVersion() -> usize {
    VERSION_NUMBER as usize
}

#[unsafe(no_mangle)]
extern "C" fn cublasLtGetCudartVersion() -> usize {
    super::CUDA_VERSION as usize
}

#[unsafe(no_mangle)]
extern "C" fn cublasGetCudartVersion() -> usize {
    cublasLtGetCudartVersion()
}

/// The helpers' copies, whose sizes are in elements.
fn copy_columns(to: (u64, i32), from: (u64, i32), sizes: [i32; 3], kind: u32, stream: Option<Handle>) -> Result {
    let [rows, columns, element_bytes] =
        sizes.map(|size| u64::try_from(size).map_err(|_| invalid("a size is negative")));
    let element_bytes = element_bytes?;
    let side = |(start, leading): (u64, i32)| (start, u64::from(leading.max(0).unsigned_abs()) * element_bytes);
    Device::current()?;
    super::copies::checked_rows(side(to), side(from), rows? * element_bytes, columns?, kind)?.submit(stream)
}

const TO_DEVICE: u32 = 1;
const TO_HOST: u32 = 2;

fn helper_direction() -> u32 {
    if current_call().starts_with("cublasSet") { TO_DEVICE } else { TO_HOST }
}

export! {
    fn cublasCreate_v2 | cublasLtCreate(handle: Out<Handle>) {
        Device::current()?;
        let new = Handle::new();
        lock(&CONTEXTS).insert(new, Context { stream: Handle::NULL, math_mode: 0, has_device_scalars: false });
        handle.set(new)
    }

    fn cublasDestroy_v2 | cublasLtDestroy(handle: Handle) {
        lock(&CONTEXTS).remove(&handle).ok_or(Status::NotInitialised)?;
        // It frees device memory, which waits.
        Device::bound().into_iter().for_each(queue::wait_for_device);
        Ok(())
    }

    fn cublasGetVersion_v2(_handle: Handle, version: Out<i32>) { version.set(VERSION_NUMBER) }

    fn cublasGetProperty | cublasLtGetProperty(part: u32, value: Out<i32>) {
        value.set(*VERSION.get(part as usize).ok_or(Status::InvalidValue)?)
    }

    fn cublasSetStream_v2(handle: Handle, stream: Handle) { with_context(handle, |context| context.stream = stream) }
    fn cublasGetStream_v2(handle: Handle, stream: Out<Handle>) { stream.set(Context::of(handle)?.stream) }
    fn cublasSetMathMode(handle: Handle, mode: u32) { with_context(handle, |context| context.math_mode = mode) }
    fn cublasGetMathMode(handle: Handle, mode: Out<u32>) { mode.set(Context::of(handle)?.math_mode) }

    fn cublasSetPointerMode_v2(handle: Handle, mode: u32) {
        with_context(handle, |context| context.has_device_scalars = mode != 0)
    }

    fn cublasGetPointerMode_v2(handle: Handle, mode: Out<u32>) {
        mode.set(Context::of(handle)?.has_device_scalars.into())
    }

    // These tune a card, and change no result here.
    fn cublasSetWorkspace_v2 | cublasSetAtomicsMode | cublasSetSmCountTarget(handle: Handle) {
        Context::of(handle).map(drop)
    }

    fn cublasLoggerConfigure(_is_on: i32, _to_stdout: i32, _to_stderr: i32, _path: In<u8>) { Ok(()) }

    fn cublasSetVector | cublasGetVector(
        length: i32, bytes: i32, from: u64, from_stride: i32, to: u64, to_stride: i32,
    ) {
        copy_columns((to, to_stride), (from, from_stride), [1, length, bytes], helper_direction(), None)
    }

    fn cublasSetVectorAsync | cublasGetVectorAsync(
        length: i32, bytes: i32, from: u64, from_stride: i32, to: u64, to_stride: i32, stream: Handle,
    ) {
        copy_columns((to, to_stride), (from, from_stride), [1, length, bytes], helper_direction(), Some(stream))
    }

    fn cublasSetMatrix | cublasGetMatrix(rows: i32, columns: i32, bytes: i32, from: u64, lda: i32, to: u64, ldb: i32) {
        copy_columns((to, ldb), (from, lda), [rows, columns, bytes], helper_direction(), None)
    }

    fn cublasSetMatrixAsync | cublasGetMatrixAsync(
        rows: i32, columns: i32, bytes: i32, from: u64, lda: i32, to: u64, ldb: i32, stream: Handle,
    ) {
        copy_columns((to, ldb), (from, lda), [rows, columns, bytes], helper_direction(), Some(stream))
    }
}
