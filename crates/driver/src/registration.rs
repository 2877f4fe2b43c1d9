//! The calls that nvcc writes into a program, to register its kernels and variables. libtorch registers thousands,
//! so an image is only read when something in it is first used.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{Arc, Mutex},
};

use super::{
    Handle,
    context::Device,
    entry_points::library_at,
    export::call,
    functions::Function,
    hooks, image, lock, modules,
    pointers::{In, Out},
    status::{Result, Status},
};

struct Binary {
    image: In<u8>,
    /// Each device has its own copy of the variables.
    modules: BTreeMap<Device, Handle>,
}

#[derive(Clone, Copy)]
struct Symbol {
    binary: Handle,
    name: In<u8>,
}

struct Registry {
    binaries: BTreeMap<Handle, Binary>,
    /// By the address of the host's stub or shadow.
    symbols: BTreeMap<usize, Symbol>,
}

static REGISTRY: Mutex<Registry> = Mutex::new(Registry { binaries: BTreeMap::new(), symbols: BTreeMap::new() });

fn symbol_at(address: usize) -> Option<Symbol> {
    let registry = lock(&REGISTRY);
    registry.symbols.get(&address).copied().filter(|symbol| registry.binaries.contains_key(&symbol.binary))
}

fn module_of(symbol: Symbol, device: Device) -> Result<Handle> {
    let known =
        lock(&REGISTRY).binaries.get(&symbol.binary).map(|binary| (binary.image, binary.modules.get(&device).copied()));
    let (image, module) = known.ok_or(Status::InvalidHandle)?;
    if let Some(module) = module.filter(|&module| modules::is_loaded(module)) {
        return Ok(module);
    }
    // Asking the loader takes its lock, which a library that is registering its kernels holds.
    let mangled = symbol.name.text()?;
    let name = cpp_demangle::Symbol::new(mangled).map_or_else(|_| mangled.into(), |name| name.to_string());
    let subject = format!("{name} in {}", library_at(image.address()));
    let mut registry = lock(&REGISTRY);
    let binary = registry.binaries.get_mut(&symbol.binary).ok_or(Status::InvalidHandle)?;
    if binary.modules.get(&device).is_none_or(|&module| !modules::is_loaded(module)) {
        let code = modules::code_of(&image::bytes_at(image)?, &image::linked_parts(image)?, &subject)?;
        binary.modules.insert(device, modules::load(code, device)?);
    }
    Ok(binary.modules[&device])
}

fn function_handle(stub: Handle) -> Result<Handle> {
    let device = Device::current()?;
    let Some(symbol) = symbol_at(stub.0) else { return Ok(stub) };
    modules::function_named(module_of(symbol, device)?, symbol.name.text()?)
}

/// The runtime names a kernel by its host stub, and also takes the driver's handles.
pub fn function(stub: Handle) -> Result<Arc<Function>> {
    modules::function(function_handle(stub)?).ok_or(Status::InvalidFunction)
}

pub fn variable(shadow: usize, device: Device) -> Result<Range<u64>> {
    let symbol = symbol_at(shadow).ok_or(Status::InvalidSymbol)?;
    modules::variable(module_of(symbol, device)?, symbol.name.text()?)
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinary(image: In<u8>) -> Handle {
    hooks::notice_new_library();
    let handle = Handle::new();
    lock(&REGISTRY).binaries.insert(handle, Binary { image, modules: BTreeMap::new() });
    handle
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFatBinaryEnd(_binary: Handle) {}

#[unsafe(no_mangle)]
extern "C" fn __cudaUnregisterFatBinary(binary: Handle) {
    let removed = lock(&REGISTRY).binaries.remove(&binary);
    for module in removed.into_iter().flat_map(|binary| binary.modules.into_values()) {
        let _ = modules::unload(module);
    }
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterFunction(binary: Handle, stub: usize, _device_function: usize, name: In<u8>) {
    lock(&REGISTRY).symbols.insert(stub, Symbol { binary, name });
}

#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterVar(binary: Handle, shadow: usize, _device_address: usize, name: In<u8>) {
    lock(&REGISTRY).symbols.insert(shadow, Symbol { binary, name });
}

/// The host reaches a `__managed__` variable through a pointer, which this sets.
#[unsafe(no_mangle)]
extern "C" fn __cudaRegisterManagedVar(binary: Handle, pointer: Out<u64>, _device_address: usize, name: In<u8>) {
    call("__cudaRegisterManagedVar", || {
        let symbol = Symbol { binary, name };
        let device = Device::all().next().ok_or(Status::NoDevice)?;
        let start = modules::variable(module_of(symbol, device)?, name.text()?)?.start;
        lock(&REGISTRY).symbols.insert(start as usize, symbol);
        pointer.set(start)
    });
}

#[unsafe(no_mangle)]
extern "C" fn __cudaInitModule(_binary: Handle) -> bool {
    true
}

export! {
    fn __cudaGetKernel | cudaGetKernel(kernel: Out<usize>, stub: usize) {
        symbol_at(stub).ok_or(Status::InvalidFunction)?;
        kernel.set(stub)
    }

    fn cudaGetFuncBySymbol(function: Out<Handle>, stub: Handle) {
        self::function(stub)?;
        function.set(function_handle(stub)?)
    }
}
