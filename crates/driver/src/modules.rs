//! Loaded modules, and the handles of their functions.

use std::{
    collections::BTreeMap,
    ffi::OsStr,
    ops::Range,
    os::unix::ffi::OsStrExt,
    sync::{Arc, Mutex},
};

use lltm_executor::Module;
use lltm_protocol::{Fault, FaultKind};

use super::{
    Handle,
    context::Device,
    declared,
    functions::Function,
    heap::{Block, Kind, heap},
    image::{self, Unusable},
    journal, lock,
    pointers::{In, Out},
    queue,
    status::{Result, Status},
};

struct Loaded {
    module: Arc<Module>,
    device: Device,
    functions: BTreeMap<String, Handle>,
    /// Those whose addresses the program has asked for.
    variables: Vec<Block>,
}

static MODULES: Mutex<BTreeMap<Handle, Loaded>> = Mutex::new(BTreeMap::new());
static FUNCTIONS: Mutex<BTreeMap<Handle, Arc<Function>>> = Mutex::new(BTreeMap::new());

/// `subject` is what a report calls the image.
pub fn load(image: &[u8], device: Device, subject: &str) -> Result<Handle> {
    let architecture = declared::card().architecture;
    let mut ptx = image::ptx_in(image, architecture).map_err(|cause| match cause {
        Unusable::Damaged => Status::InvalidImage,
        Unusable::OtherArchitecture => {
            if !declared::has_host_tensors() {
                journal::say_once(&format!("warning: {subject} has no code for sm_{architecture}; see --arch"));
            }
            Status::NoBinary
        }
        Unusable::NoPtx => {
            let remedy = format!(
                "compile it with -lineinfo, or with -gencode arch=compute_{architecture},code=compute_{architecture}"
            );
            journal::refuse(Fault::new(
                FaultKind::Unsupported,
                format!("{subject} has machine code and no PTX; {remedy}"),
            ))
        }
    })?;
    if image::is_cubin(image) {
        ptx = image::ptx_from_triton(image, &ptx).unwrap_or(ptx);
    }
    let module = Arc::new(Module::parse(&ptx).map_err(journal::refuse)?);
    let handle = Handle::new();
    lock(&MODULES).insert(handle, Loaded { module, device, functions: BTreeMap::new(), variables: Vec::new() });
    Ok(handle)
}

pub fn is_loaded(module: Handle) -> bool {
    lock(&MODULES).contains_key(&module)
}

pub fn unload(module: Handle) -> Result {
    let loaded = lock(&MODULES).remove(&module).ok_or(Status::InvalidHandle)?;
    for handle in loaded.functions.values() {
        lock(&FUNCTIONS).remove(handle);
    }
    loaded.variables.iter().for_each(|&block| heap().remove(block));
    if !loaded.variables.is_empty() {
        // A queued copy or a graph may still hold a variable's address.
        std::mem::forget(loaded.module);
    }
    Ok(())
}

pub fn unload_all(device: Device) {
    let on_device = |(&handle, loaded): (&Handle, &Loaded)| (loaded.device == device).then_some(handle);
    let handles: Vec<Handle> = lock(&MODULES).iter().filter_map(on_device).collect();
    for handle in handles {
        let _ = unload(handle);
    }
}

pub fn function_named(module: Handle, name: &str) -> Result<Handle> {
    let mut modules = lock(&MODULES);
    let loaded = modules.get_mut(&module).ok_or(Status::InvalidHandle)?;
    if let Some(&handle) = loaded.functions.get(name) {
        return Ok(handle);
    }
    let kernel = loaded.module.kernel(name).ok_or(Status::NotFound)?.map_err(journal::refuse)?;
    let handle = Handle::new();
    lock(&FUNCTIONS).insert(handle, Arc::new(Function::new(kernel, loaded.device, loaded.module.architecture())));
    loaded.functions.insert(name.into(), handle);
    Ok(handle)
}

pub fn function(handle: Handle) -> Option<Arc<Function>> {
    lock(&FUNCTIONS).get(&handle).cloned()
}

pub fn variable(module: Handle, name: &str) -> Result<Range<u64>> {
    let mut modules = lock(&MODULES);
    let loaded = modules.get_mut(&module).ok_or(Status::InvalidHandle)?;
    let range = loaded.module.variable(name).ok_or(Status::NotFound)?;
    if !loaded.variables.iter().any(|block| block.start == range.start) {
        let block =
            Block { start: range.start, bytes: range.end - range.start, kind: Kind::Variable, device: loaded.device };
        heap().insert(block);
        loaded.variables.push(block);
    }
    Ok(range)
}

fn load_now(module: &Out<Handle>, image: &[u8], subject: &str) -> Result {
    let device = Device::current()?;
    // As on a card, where loading may wait for the work that is queued.
    queue::wait_for_device(device);
    module.set(load(image, device, subject)?)
}

export! {
    fn cuModuleLoad(module: Out<Handle>, path: In<u8>) {
        let path = OsStr::from_bytes(path.c_string()?.to_bytes());
        load_now(&module, &std::fs::read(path).map_err(|_| Status::FileNotFound)?, &path.to_string_lossy())
    }

    fn cuModuleLoadData | cuModuleLoadDataEx | cuModuleLoadFatBinary(module: Out<Handle>, image: In<u8>) {
        load_now(&module, &image::bytes_at(image)?, "a loaded module")
    }

    fn cuModuleUnload(module: Handle) {
        Device::bound()?;
        unload(module)
    }

    fn cuModuleGetFunction(function: Out<Handle>, module: Handle, name: In<u8>) {
        Device::current()?;
        function.set(function_named(module, name.text()?)?)
    }

    fn cuModuleGetGlobal_v2(address: Out<u64>, bytes: Out<u64>, module: Handle, name: In<u8>) {
        Device::current()?;
        let range = variable(module, name.text()?)?;
        address.set_if_wanted(range.start);
        bytes.set_if_wanted(range.end - range.start);
        Ok(())
    }

    fn cuModuleGetLoadingMode(mode: Out<u32>) {
        const LAZY: u32 = 2;
        mode.set(LAZY)
    }
}
