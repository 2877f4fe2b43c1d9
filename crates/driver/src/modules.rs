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
    export::current_call,
    functions::Function,
    heap::{Block, Kind, heap},
    image::{self, Code, Unusable},
    journal, lock,
    pointers::{In, Out},
    queue,
    status::{Result, Status},
    unread::because,
};

struct Loaded {
    module: Arc<Module>,
    code: Arc<Code>,
    device: Device,
    functions: BTreeMap<String, Handle>,
    /// Those whose addresses the program has asked for.
    variables: Vec<Block>,
}

static MODULES: Mutex<BTreeMap<Handle, Loaded>> = Mutex::new(BTreeMap::new());
static FUNCTIONS: Mutex<BTreeMap<Handle, Arc<Function>>> = Mutex::new(BTreeMap::new());

/// `parts` are those that the image was linked from, and `subject` is what a report calls it.
pub fn code_of(image: &[u8], parts: &[Vec<u8>], subject: &str) -> Result<Code> {
    let architecture = declared::card().architecture;
    image::linked_code_in(image, parts, architecture).map_err(|cause| match cause {
        Unusable::Damaged => Status::InvalidImage,
        Unusable::OtherArchitecture => {
            let cause = format!("{subject} has no code for sm_{architecture}; see --arch");
            if !declared::has_host_tensors() {
                journal::say_once(&format!("note: {cause}"));
            }
            because(Status::NoBinary, cause)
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
    })
}

pub fn load(code: Code, device: Device) -> Result<Handle> {
    let module = if code.is_linked { Module::link(&code.texts) } else { Module::parse(&code.texts[0]) };
    let module = Arc::new(module.map_err(journal::refuse)?);
    let loaded = Loaded { module, code: Arc::new(code), device, functions: BTreeMap::new(), variables: Vec::new() };
    let handle = Handle::new();
    lock(&MODULES).insert(handle, loaded);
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
    let function = Function::new(kernel, loaded.device, loaded.module.architecture(), loaded.code.clone());
    lock(&FUNCTIONS).insert(handle, Arc::new(function));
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

/// A library needs no context, but it is loaded here on one device only.
fn device_for_call() -> Result<Device> {
    if current_call().starts_with("cuLibrary") { Device::current_or_first() } else { Device::current() }
}

fn load_now(module: &Out<Handle>, image: &[u8], parts: &[Vec<u8>], subject: &str) -> Result {
    let device = device_for_call()?;
    // As on a card, where loading may wait for the work that is queued.
    queue::drain_device(device);
    module.set(load(code_of(image, parts, subject)?, device)?)
}

/// Gives the file's bytes and its name.
pub fn read_file(path: In<u8>) -> Result<(Vec<u8>, String)> {
    let path = OsStr::from_bytes(path.c_string()?.to_bytes());
    Ok((std::fs::read(path).map_err(|_| Status::FileNotFound)?, path.to_string_lossy().into()))
}

export! {
    fn cuModuleLoad | cuLibraryLoadFromFile | cudaLibraryLoadFromFile(module: Out<Handle>, path: In<u8>) {
        let (image, name) = read_file(path)?;
        load_now(&module, &image, &[], &name)
    }

    fn cuModuleLoadData | cuModuleLoadDataEx | cuModuleLoadFatBinary | cuLibraryLoadData | cudaLibraryLoadData(
        module: Out<Handle>, image: In<u8>,
    ) {
        load_now(&module, &image::bytes_at(image)?, &image::linked_parts(image)?, "a loaded module")
    }

    fn cuModuleUnload | cuLibraryUnload | cudaLibraryUnload(module: Handle) {
        unload(module)
    }

    fn cuLibraryGetModule(module: Out<Handle>, library: Handle) {
        module.set(Some(library).filter(|&library| is_loaded(library)).ok_or(Status::InvalidHandle)?)
    }

    fn cuKernelGetFunction(found: Out<Handle>, kernel: Handle) {
        if function(kernel).ok_or(Status::InvalidHandle)?.device != Device::current()? {
            return Err(journal::unsupported("a library's kernel on a second device"));
        }
        found.set(kernel)
    }

    fn cuModuleGetFunction | cuLibraryGetKernel | cudaLibraryGetKernel(
        function: Out<Handle>, module: Handle, name: In<u8>,
    ) {
        device_for_call()?;
        function.set(function_named(module, name.text()?)?)
    }

    fn cuModuleGetGlobal_v2 | cuLibraryGetGlobal | cudaLibraryGetGlobal | cuLibraryGetManaged | cudaLibraryGetManaged(
        address: Out<u64>, bytes: Out<u64>, module: Handle, name: In<u8>,
    ) {
        device_for_call()?;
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
