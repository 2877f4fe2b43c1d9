//! The library without a session, as lltm-bench uses it on host tensors. Programs under `emulate` test the rest.

use std::ffi::{CStr, CString, c_char};

use lltm_protocol::{
    FaultKind, Options,
    control::{Declaration, Extent, ExtentContents, Findings, Reply, Request, Totals},
};

use super::{
    image::{Unusable, code_in},
    status::Status,
};

const INCREMENT: &str = ".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry increment(.param .u64 at) {
.reg .b64 %rd<2>;\n.reg .b32 %r<3>;\nld.param.u64 %rd1, [at];\nld.global.u32 %r1, [%rd1];\nadd.s32 %r2, %r1, 1;
st.global.u32 [%rd1], %r2;\nret;\n}\n";

unsafe extern "C" {
    fn lltm_emulator_control(request: *const c_char) -> *const c_char;
    safe fn cudaSetDevice(ordinal: i32) -> u32;
    safe fn cuStreamCreate(stream: &mut usize, flags: u32) -> u32;
    safe fn cuStreamBeginCapture_v2(stream: usize, mode: u32) -> u32;
    fn cuModuleLoadData(module: &mut usize, image: *const c_char) -> u32;
    fn cuModuleGetFunction(function: &mut usize, module: usize, name: *const c_char) -> u32;
    fn cuLaunchCooperativeKernel(
        function: usize,
        grid_x: u32,
        grid_y: u32,
        grid_z: u32,
        block_x: u32,
        block_y: u32,
        block_z: u32,
        shared_bytes: u32,
        stream: usize,
        arguments: &[&*mut u32; 1],
    ) -> u32;
}

fn ask_in_words(request: &str) -> Reply {
    let request = CString::new(request).unwrap();
    // SAFETY: both are C strings, and the reply is read before the next request.
    serde_json::from_slice(unsafe { CStr::from_ptr(lltm_emulator_control(request.as_ptr())) }.to_bytes()).unwrap()
}

fn ask(request: Request) -> Reply {
    ask_in_words(&serde_json::to_string(&request).unwrap())
}

fn findings() -> Findings {
    let Reply::Findings(findings) = ask(Request::TakeFindings) else { panic!("another reply") };
    *findings
}

/// Launches the kernel on the value, of which so many bytes are declared.
fn increment(value: &mut u32, bytes: u64, contents: ExtentContents, stream: usize) -> u32 {
    let address = &raw mut *value;
    let extent = Extent { name: "counter".into(), start: address as u64, bytes, contents };
    let options = Some(Options { profiling: lltm_protocol::Profiling::Ptx, ..Options::default() });
    let declaration = Declaration {
        options,
        card: Some(lltm_protocol::Card::A100),
        assembler: None,
        extents: Some(vec![extent]),
        host_tensors: true,
    };
    assert_eq!((ask(Request::Declare(declaration)), cudaSetDevice(0)), (Reply::Done, 0));
    let mut module = 0;
    let mut function = 0;
    let ptx = CString::new(INCREMENT).unwrap();
    // SAFETY: the strings are C strings, and the kernel's one argument is a pointer.
    unsafe {
        assert_eq!(cuModuleLoadData(&mut module, ptx.as_ptr()), 0);
        assert_eq!(cuModuleGetFunction(&mut function, module, c"increment".as_ptr()), 0);
        cuLaunchCooperativeKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, &[&address])
    }
}

#[test]
fn a_fault_on_host_tensors_is_kept_for_the_thread_and_does_not_last() {
    let mut value = 1;
    assert_eq!(increment(&mut value, 2, ExtentContents::Initialised, 0), Status::IllegalAddress as u32);
    let fault = findings().fault.unwrap();
    assert!(fault.kind == FaultKind::IllegalAddress && fault.message.contains("counter"), "{fault}");
    assert_ne!(increment(&mut value, 4, ExtentContents::Uninitialised, 0), 0);
    assert_eq!(findings().fault.unwrap().kind, FaultKind::Uninitialised);

    value = 1;
    assert_eq!([(); 2].map(|()| increment(&mut value, 4, ExtentContents::Initialised, 0)), [0, 0]);
    let found = findings();
    assert_eq!((value, found.fault, found.profile.kernels[0].launches), (3, None, 2));
    assert_eq!(ask(Request::Totals), Reply::Totals(Totals { launches: 4, filled_bytes: 0 }));
}

#[test]
fn a_launch_on_host_tensors_runs_at_once_under_capture() {
    const THREAD_LOCAL: u32 = 1;
    let mut stream = 0;
    let mut value = 1;
    assert_eq!(
        [cudaSetDevice(0), cuStreamCreate(&mut stream, 1), cuStreamBeginCapture_v2(stream, THREAD_LOCAL)],
        [0; 3]
    );
    assert_eq!((increment(&mut value, 4, ExtentContents::Initialised, stream), value), (0, 2));
}

#[test]
fn a_bad_request_is_refused() {
    assert!(matches!(ask_in_words("{"), Reply::Refused(_)));
    let old_card = ask_in_words(r#"{"Declare": {"card": "v100", "host_tensors": false}}"#);
    assert!(matches!(old_card, Reply::Refused(cause) if cause.contains("no card is called \"v100\"")));
}

#[test]
fn a_damaged_fatbin_is_an_error() {
    let mut fatbin = vec![0; 16 + 64];
    let fields =
        [(0, 0xba55_ed50), (6, 16), (8, 64 + INCREMENT.len()), (16, 1), (20, 64), (24, INCREMENT.len()), (44, 80)];
    for (offset, value) in fields {
        fatbin[offset..offset + 4].copy_from_slice(&(value as u32).to_le_bytes());
    }
    fatbin.extend(INCREMENT.bytes());
    assert_eq!(code_in(&fatbin, 90).unwrap().texts, [INCREMENT]);
    assert_eq!(code_in(&fatbin, 75), Err(Unusable::OtherArchitecture));
    for length in 0..fatbin.len() {
        assert_eq!(code_in(&fatbin[..length], 90), Err(Unusable::Damaged), "cut to {length} bytes");
    }
    // The entry's two sizes, and its flags of compression.
    for (offset, byte) in [(20, 0), (23, 0xff), (31, 0xff), (57, 0x80)] {
        let mut damaged = fatbin.clone();
        damaged[offset] = byte;
        assert_eq!(code_in(&damaged, 90), Err(Unusable::Damaged), "byte {offset}");
    }
}
