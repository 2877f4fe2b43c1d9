//! Making streams, asking about them, and host functions.

use std::sync::Arc;

use super::{
    Handle,
    context::Device,
    graphs::Action,
    pointers::Out,
    queue::{self, Role, scheduler},
    status::{Result, Status},
};

const NON_BLOCKING: u32 = 1;
const LEAST_PRIORITY: i32 = 0;
const GREATEST_PRIORITY: i32 = -5;

fn create(stream: &Out<Handle>, flags: u32, priority: i32) -> Result {
    let device = Device::current()?;
    let role = match flags {
        0 => Role::Blocking,
        NON_BLOCKING => Role::NonBlocking,
        _ => return Err(Status::InvalidValue),
    };
    stream.set(scheduler().create(device, role, priority.clamp(GREATEST_PRIORITY, LEAST_PRIORITY)))
}

export! {
    fn cudaStreamCreate(stream: Out<Handle>) {
        create(&stream, 0, LEAST_PRIORITY)
    }

    fn cudaStreamCreateWithFlags | cuStreamCreate(stream: Out<Handle>, flags: u32) {
        create(&stream, flags, LEAST_PRIORITY)
    }

    fn cudaStreamCreateWithPriority | cuStreamCreateWithPriority(stream: Out<Handle>, flags: u32, priority: i32) {
        create(&stream, flags, priority)
    }

    fn cudaStreamDestroy | cuStreamDestroy_v2(stream: Handle) {
        scheduler().destroy(stream)
    }

    fn cudaDeviceGetStreamPriorityRange | cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        least.set_if_wanted(LEAST_PRIORITY);
        greatest.set_if_wanted(GREATEST_PRIORITY);
        Ok(())
    }
}

export! {
    also "_ptsz";

    fn cudaStreamSynchronize | cuStreamSynchronize(stream: Handle) {
        queue::synchronise(queue::resolve(stream)?)
    }

    fn cudaStreamQuery | cuStreamQuery(stream: Handle) {
        queue::query(queue::resolve(stream)?)
    }

    fn cudaStreamGetPriority | cuStreamGetPriority(stream: Handle, priority: Out<i32>) {
        let stream = queue::find(stream)?;
        priority.set(scheduler().stream(stream.handle)?.priority)
    }

    fn cudaStreamGetFlags | cuStreamGetFlags(stream: Handle, flags: Out<u32>) {
        let stream = queue::find(stream)?;
        flags.set(if scheduler().stream(stream.handle)?.role == Role::NonBlocking { NON_BLOCKING } else { 0 })
    }

    fn cudaStreamGetId | cuStreamGetId(stream: Handle, id: Out<Handle>) {
        id.set(queue::find(stream)?.handle)
    }

    fn cudaStreamGetDevice | cuStreamGetDevice(stream: Handle, ordinal: Out<i32>) {
        ordinal.set(queue::find(stream)?.device.index() as i32)
    }

    // Windows of the L2 cache and policies for waiting change no result.
    fn cudaStreamSetAttribute | cuStreamSetAttribute | cudaStreamCopyAttributes | cuStreamCopyAttributes(
        stream: Handle,
    ) {
        queue::resolve(stream).map(drop)
    }

    // Managed memory is open to all streams and to the host at once.
    fn cudaStreamAttachMemAsync | cuStreamAttachMemAsync(stream: Handle) {
        queue::resolve(stream).map(drop)
    }

    fn cuStreamGetCtx(stream: Handle, context: Out<usize>) {
        context.set(queue::find(stream)?.device.context())
    }

    fn cudaLaunchHostFunc | cuLaunchHostFunc(stream: Handle, function: Option<extern "C" fn(usize)>, data: usize) {
        let function = function.ok_or(Status::InvalidValue)?;
        queue::submit(queue::resolve(stream)?, Action::HostFunction(Arc::new(move || function(data))))
    }

    fn cudaStreamAddCallback | cuStreamAddCallback(
        handle: Handle, callback: Option<extern "C" fn(Handle, u32, usize)>, data: usize,
    ) {
        let stream = queue::resolve(handle)?;
        let callback = callback.ok_or(Status::InvalidValue)?;
        scheduler().forbid_capture(stream)?;
        let call = move || callback(handle, stream.device.healthy().err().map_or(0, |status| status as u32), data);
        queue::submit(stream, Action::HostFunction(Arc::new(call)))
    }
}
