//! Error codes, with their names and descriptions.

use std::ffi::{CStr, c_char};

use lltm_protocol::FaultKind;

use super::{export::is_runtime_call, pointers::Out};

pub type Result<T = ()> = std::result::Result<T, Status>;

struct Words {
    runtime_name: &'static CStr,
    driver_name: &'static CStr,
    description: &'static CStr,
}

macro_rules! statuses {
    ($($name:ident = $code:literal, $runtime:literal, $driver:literal, $description:literal;)*) => {
        #[derive(Debug, Clone, Copy, PartialEq, Eq)]
        pub enum Status { $($name = $code),* }

        fn words(code: u32) -> Option<Words> {
            let (runtime_name, driver_name, description) = match code {
                0 => (c"cudaSuccess", c"CUDA_SUCCESS", c"no error"),
                $($code => ($runtime, $driver, $description),)*
                _ => return None,
            };
            Some(Words { runtime_name, driver_name, description })
        }
    };
}

statuses! {
    InvalidValue = 1, c"cudaErrorInvalidValue", c"CUDA_ERROR_INVALID_VALUE", c"invalid argument";
    OutOfMemory = 2, c"cudaErrorMemoryAllocation", c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory";
    NotInitialised = 3, c"cudaErrorInitializationError", c"CUDA_ERROR_NOT_INITIALIZED",
        c"initialization error: cuInit has not been called, or was called before a fork";
    InvalidConfiguration = 9, c"cudaErrorInvalidConfiguration", c"CUDA_ERROR_INVALID_VALUE",
        c"invalid configuration argument";
    InvalidPitch = 12, c"cudaErrorInvalidPitchValue", c"CUDA_ERROR_INVALID_VALUE", c"invalid pitch";
    InvalidSymbol = 13, c"cudaErrorInvalidSymbol", c"CUDA_ERROR_INVALID_VALUE", c"invalid device symbol";
    InvalidDirection = 21, c"cudaErrorInvalidMemcpyDirection", c"CUDA_ERROR_INVALID_VALUE", c"invalid copy direction";
    MissingConfiguration = 52, c"cudaErrorMissingConfiguration", c"CUDA_ERROR_INVALID_VALUE",
        c"the launch has no configuration";
    InvalidFunction = 98, c"cudaErrorInvalidDeviceFunction", c"CUDA_ERROR_INVALID_VALUE", c"invalid device function";
    NoDevice = 100, c"cudaErrorNoDevice", c"CUDA_ERROR_NO_DEVICE", c"no device is visible";
    InvalidDevice = 101, c"cudaErrorInvalidDevice", c"CUDA_ERROR_INVALID_DEVICE", c"invalid device ordinal";
    InvalidImage = 200, c"cudaErrorInvalidKernelImage", c"CUDA_ERROR_INVALID_IMAGE", c"invalid kernel image";
    InvalidContext = 201, c"cudaErrorDeviceUninitialized", c"CUDA_ERROR_INVALID_CONTEXT", c"invalid device context";
    NoBinary = 209, c"cudaErrorNoKernelImageForDevice", c"CUDA_ERROR_NO_BINARY_FOR_GPU",
        c"no kernel image suits this device";
    InvalidPtx = 218, c"cudaErrorInvalidPtx", c"CUDA_ERROR_INVALID_PTX", c"the PTX cannot be read";
    FileNotFound = 301, c"cudaErrorFileNotFound", c"CUDA_ERROR_FILE_NOT_FOUND", c"file not found";
    InvalidHandle = 400, c"cudaErrorInvalidResourceHandle", c"CUDA_ERROR_INVALID_HANDLE", c"invalid resource handle";
    IllegalState = 401, c"cudaErrorIllegalState", c"CUDA_ERROR_ILLEGAL_STATE", c"the call is illegal in this state";
    NotFound = 500, c"cudaErrorSymbolNotFound", c"CUDA_ERROR_NOT_FOUND", c"named symbol not found";
    NotReady = 600, c"cudaErrorNotReady", c"CUDA_ERROR_NOT_READY", c"device not ready";
    IllegalAddress = 700, c"cudaErrorIllegalAddress", c"CUDA_ERROR_ILLEGAL_ADDRESS",
        c"a kernel made an illegal memory access";
    OutOfResources = 701, c"cudaErrorLaunchOutOfResources", c"CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES",
        c"too many resources requested for launch";
    LaunchTimeout = 702, c"cudaErrorLaunchTimeout", c"CUDA_ERROR_LAUNCH_TIMEOUT", c"a kernel did not end";
    PeerAccessEnabled = 704, c"cudaErrorPeerAccessAlreadyEnabled", c"CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED",
        c"peer access is already enabled";
    PeerAccessNotEnabled = 705, c"cudaErrorPeerAccessNotEnabled", c"CUDA_ERROR_PEER_ACCESS_NOT_ENABLED",
        c"peer access has not been enabled";
    Assertion = 710, c"cudaErrorAssert", c"CUDA_ERROR_ASSERT", c"device-side assert triggered";
    AlreadyRegistered = 712, c"cudaErrorHostMemoryAlreadyRegistered", c"CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED",
        c"the memory is already registered";
    NotRegistered = 713, c"cudaErrorHostMemoryNotRegistered", c"CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED",
        c"the memory is not registered";
    Misaligned = 716, c"cudaErrorMisalignedAddress", c"CUDA_ERROR_MISALIGNED_ADDRESS", c"misaligned address";
    LaunchFailed = 719, c"cudaErrorLaunchFailure", c"CUDA_ERROR_LAUNCH_FAILED", c"a kernel had a fault";
    CooperativeLaunchTooLarge = 720, c"cudaErrorCooperativeLaunchTooLarge", c"CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE",
        c"the cooperative grid does not fit on the device";
    NotPermitted = 800, c"cudaErrorNotPermitted", c"CUDA_ERROR_NOT_PERMITTED", c"operation not permitted";
    NotSupported = 801, c"cudaErrorNotSupported", c"CUDA_ERROR_NOT_SUPPORTED", c"not supported by the emulator";
    CaptureUnsupported = 900, c"cudaErrorStreamCaptureUnsupported", c"CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED",
        c"the call is not allowed while a stream is capturing";
    CaptureInvalidated = 901, c"cudaErrorStreamCaptureInvalidated", c"CUDA_ERROR_STREAM_CAPTURE_INVALIDATED",
        c"an earlier error spoiled the capture";
    CaptureMerge = 902, c"cudaErrorStreamCaptureMerge", c"CUDA_ERROR_STREAM_CAPTURE_MERGE",
        c"the call would merge two captures";
    CaptureUnmatched = 903, c"cudaErrorStreamCaptureUnmatched", c"CUDA_ERROR_STREAM_CAPTURE_UNMATCHED",
        c"the capture began in another stream";
    CaptureUnjoined = 904, c"cudaErrorStreamCaptureUnjoined", c"CUDA_ERROR_STREAM_CAPTURE_UNJOINED",
        c"the capture has a stream that was not joined";
    CaptureIsolation = 905, c"cudaErrorStreamCaptureIsolation", c"CUDA_ERROR_STREAM_CAPTURE_ISOLATION",
        c"the capture would depend on work outside it";
    CaptureImplicit = 906, c"cudaErrorStreamCaptureImplicit", c"CUDA_ERROR_STREAM_CAPTURE_IMPLICIT",
        c"the default stream would depend on a capturing stream";
    CapturedEvent = 907, c"cudaErrorCapturedEvent", c"CUDA_ERROR_CAPTURED_EVENT",
        c"the event was last recorded in a capture";
    CaptureWrongThread = 908, c"cudaErrorStreamCaptureWrongThread", c"CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD",
        c"the capture began in another thread";
    GraphUpdateFailed = 910, c"cudaErrorGraphExecUpdateFailure", c"CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE",
        c"the instantiated graph cannot be updated in that way";
    InvalidClusterSize = 912, c"cudaErrorInvalidClusterSize", c"CUDA_ERROR_INVALID_CLUSTER_SIZE",
        c"invalid cluster size";
    Unknown = 999, c"cudaErrorUnknown", c"CUDA_ERROR_UNKNOWN", c"unknown error";
}

impl Status {
    pub fn name(self) -> &'static str {
        let name = |words: Words| if is_runtime_call() { words.runtime_name } else { words.driver_name };
        words(self as u32).and_then(|words| name(words).to_str().ok()).unwrap_or_default()
    }

    pub fn description(self) -> &'static str {
        words(self as u32).and_then(|words| words.description.to_str().ok()).unwrap_or_default()
    }

    /// Whether a card refuses the call too, whatever the state of its device.
    pub fn is_programming_error(self) -> bool {
        use Status::*;
        matches!(self, InvalidValue | NotInitialised | InvalidConfiguration | InvalidPitch | InvalidSymbol)
            || matches!(self, InvalidDirection | InvalidFunction | NoBinary | InvalidHandle | InvalidContext)
            || matches!(self, OutOfResources | CooperativeLaunchTooLarge | InvalidClusterSize | CaptureImplicit)
    }
}

impl From<FaultKind> for Status {
    fn from(kind: FaultKind) -> Self {
        match kind {
            FaultKind::IllegalAddress | FaultKind::UseAfterFree => Self::IllegalAddress,
            FaultKind::Misaligned => Self::Misaligned,
            FaultKind::Assertion => Self::Assertion,
            FaultKind::Deadlock | FaultKind::TimeLimit => Self::LaunchTimeout,
            FaultKind::Unsupported => Self::NotSupported,
            FaultKind::Malformed => Self::InvalidPtx,
            _ => Self::LaunchFailed,
        }
    }
}

const UNRECOGNISED: &CStr = c"unrecognized error code";

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorName(code: u32) -> *const c_char {
    words(code).map_or(UNRECOGNISED, |words| words.runtime_name).as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetErrorString(code: u32) -> *const c_char {
    words(code).map_or(UNRECOGNISED, |words| words.description).as_ptr()
}

export! {
    fn cuGetErrorName(code: u32, name: Out<*const c_char>) {
        name.set(std::ptr::null())?;
        name.set(words(code).ok_or(Status::InvalidValue)?.driver_name.as_ptr())
    }

    fn cuGetErrorString(code: u32, description: Out<*const c_char>) {
        description.set(std::ptr::null())?;
        description.set(words(code).ok_or(Status::InvalidValue)?.description.as_ptr())
    }
}
