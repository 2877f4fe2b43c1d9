//! The stand-in driver refuses what a real one refuses.

use cudarc::driver::{
    DriverError,
    sys::{CUevent_flags, CUgraphInstantiate_flags, CUresult, CUresult::*, CUstreamCaptureMode::*},
};

use super::emulator;

const TIMED: Option<CUevent_flags> = Some(CUevent_flags::CU_EVENT_DEFAULT);
const NO_FLAGS: CUgraphInstantiate_flags = CUgraphInstantiate_flags(0);

fn code<T>(result: Result<T, DriverError>) -> CUresult {
    result.map_or_else(|error| error.0, |_| CUDA_SUCCESS)
}

#[test]
fn only_recorded_events_with_timing_give_a_time() {
    let Some(target) = emulator(5.0) else { return };
    let context = target.context().unwrap();
    let stream = context.default_stream();
    let start = stream.record_event(TIMED).unwrap();
    let end = stream.record_event(TIMED).unwrap();
    assert!(start.elapsed_ms(&end).unwrap() >= 0.0);
    assert_eq!(code(start.elapsed_ms(&stream.record_event(None).unwrap())), CUDA_ERROR_INVALID_HANDLE);
    assert_eq!(code(start.elapsed_ms(&context.new_event(TIMED).unwrap())), CUDA_ERROR_INVALID_HANDLE);
}

#[test]
fn capture_keeps_to_the_rules() {
    let Some(target) = emulator(5.0) else { return };
    let context = target.context().unwrap();
    let null = context.default_stream();
    let side = context.new_stream().unwrap();
    assert_eq!(code(null.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    assert_eq!(code(side.end_capture(NO_FLAGS)), CUDA_ERROR_ILLEGAL_STATE);

    side.begin_capture(CU_STREAM_CAPTURE_MODE_THREAD_LOCAL).unwrap();
    assert_eq!(code(side.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED)), CUDA_ERROR_ILLEGAL_STATE);
    let captured = side.record_event(TIMED).unwrap();
    let elsewhere = std::thread::scope(|scope| scope.spawn(|| code(side.end_capture(NO_FLAGS))).join().unwrap());
    assert_eq!(elsewhere, CUDA_ERROR_STREAM_CAPTURE_WRONG_THREAD);
    side.end_capture(NO_FLAGS).unwrap().unwrap().launch().unwrap();
    assert_eq!(code(captured.synchronize()), CUDA_ERROR_CAPTURED_EVENT);

    side.begin_capture(CU_STREAM_CAPTURE_MODE_RELAXED).unwrap();
    assert_eq!(code(side.synchronize()), CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
    assert_eq!(code(side.record_event(TIMED)), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_eq!(code(side.end_capture(NO_FLAGS)), CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
    assert_eq!(code(side.synchronize()), CUDA_SUCCESS);
}
