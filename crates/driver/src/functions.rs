//! A kernel's attributes and occupancy.

use std::sync::{Arc, Mutex, OnceLock};

use lltm_estimate::MachineCode;
use lltm_executor::Kernel;
use lltm_protocol::Card;

use super::{
    Handle,
    attributes::{DEFAULT_SHARED_BYTES, MOST_THREADS, has_clusters},
    context::Device,
    declared,
    export::is_runtime_call,
    image::Code,
    launches::{Configuration, DriverConfiguration, RuntimeConfiguration},
    lock, machine_code, modules,
    pointers::{In, Out},
    registration,
    status::{Result, Status},
};

/// For a kernel whose registers cannot be counted. So many limit no launch.
const ASSUMED_REGISTERS: u32 = 32;
const MOST_REGISTERS: u32 = 255;
const PORTABLE_CLUSTER_BLOCKS: u32 = 8;
const MOST_CLUSTER_BLOCKS: u32 = 16;

mod attribute {
    pub const MOST_THREADS: u32 = 0;
    pub const STATIC_SHARED_BYTES: u32 = 1;
    pub const CONSTANT_BYTES: u32 = 2;
    pub const LOCAL_BYTES: u32 = 3;
    pub const REGISTERS: u32 = 4;
    pub const PTX_VERSION: u32 = 5;
    pub const BINARY_VERSION: u32 = 6;
    pub const CACHE_MODE: u32 = 7;
    pub const MOST_DYNAMIC_SHARED_BYTES: u32 = 8;
    pub const CARVEOUT: u32 = 9;
    pub const NEEDS_CLUSTER: u32 = 10;
    pub const CLUSTER_WIDTH: u32 = 11;
    pub const CLUSTER_DEPTH: u32 = 13;
    pub const LARGE_CLUSTERS: u32 = 14;
    pub const CLUSTER_SCHEDULING: u32 = 15;
}

/// What the program may change.
#[derive(Clone, Copy)]
struct Consent {
    dynamic_shared_bytes: u32,
    large_clusters: bool,
    cluster: [u32; 3],
    carveout: i32,
}

pub struct Function {
    pub kernel: Arc<Kernel>,
    pub device: Device,
    ptx_architecture: u32,
    consent: Mutex<Consent>,
    code: Arc<Code>,
    /// Counting them may take a compilation, so it waits until they matter.
    registers: OnceLock<u32>,
    machine_code: OnceLock<Option<Arc<MachineCode>>>,
}

impl Function {
    pub fn new(kernel: Arc<Kernel>, device: Device, ptx_architecture: u32, code: Arc<Code>) -> Self {
        let consent = Consent {
            dynamic_shared_bytes: DEFAULT_SHARED_BYTES.saturating_sub(kernel.static_shared_bytes()),
            large_clusters: false,
            cluster: kernel.required_cluster().unwrap_or_default(),
            carveout: -1,
        };
        Self {
            kernel,
            device,
            ptx_architecture,
            consent: Mutex::new(consent),
            code,
            registers: OnceLock::new(),
            machine_code: OnceLock::new(),
        }
    }

    pub fn of(handle: Handle) -> Result<Arc<Self>> {
        Device::current_or_first()?;
        if is_runtime_call() {
            registration::function(handle)
        } else {
            modules::function(handle).ok_or(Status::InvalidHandle)
        }
    }

    fn registers(&self) -> u32 {
        let count = || machine_code::registers(&self.code, self.kernel.mangled_name());
        *self.registers.get_or_init(|| count().unwrap_or(ASSUMED_REGISTERS))
    }

    pub fn machine_code(&self) -> Option<Arc<MachineCode>> {
        let disassemble = || machine_code::disassemble(&self.code, self.kernel.mangled_name()).map(Arc::new);
        self.machine_code.get_or_init(disassemble).clone()
    }

    /// Its registers, if a block of this size has no room for them. Launch bounds make ptxas leave room.
    pub fn too_many_registers(&self, threads: u32) -> Option<u32> {
        let is_bounded = self.kernel.most_threads().is_some() || self.kernel.required_block().is_some();
        let may_not_fit = !is_bounded && threads > Card::resident_warps(MOST_REGISTERS) * 32;
        (may_not_fit && threads > self.most_threads()).then(|| self.registers())
    }

    pub fn most_threads(&self) -> u32 {
        self.declared_threads().min(Card::resident_warps(self.registers()) * 32)
    }

    /// What its launch bounds allow.
    pub fn declared_threads(&self) -> u32 {
        let required = self.kernel.required_block().map(|block| block.into_iter().fold(1, u32::saturating_mul));
        required.or(self.kernel.most_threads()).unwrap_or(MOST_THREADS).min(MOST_THREADS)
    }

    pub fn most_dynamic_shared_bytes(&self) -> u32 {
        lock(&self.consent).dynamic_shared_bytes
    }

    pub fn required_cluster(&self) -> Option<[u32; 3]> {
        Some(lock(&self.consent).cluster).filter(|cluster| !cluster.contains(&0))
    }

    pub fn most_cluster_blocks(&self) -> u32 {
        match has_clusters(declared::card()) {
            false => 1,
            true if lock(&self.consent).large_clusters => MOST_CLUSTER_BLOCKS,
            true => PORTABLE_CLUSTER_BLOCKS,
        }
    }

    /// On one multiprocessor.
    pub fn resident_blocks(&self, threads: u32, dynamic_shared_bytes: u64) -> u32 {
        if threads > self.most_threads() || dynamic_shared_bytes > self.most_dynamic_shared_bytes().into() {
            return 0;
        }
        let by_registers = Card::resident_warps(self.registers()) / threads.div_ceil(32).max(1);
        let shared_bytes = self.kernel.static_shared_bytes() + dynamic_shared_bytes as u32;
        declared::card().resident_blocks(threads, shared_bytes).min(by_registers)
    }

    fn attribute(&self, number: u32) -> Result<u32> {
        let consent = *lock(&self.consent);
        Ok(match number {
            attribute::MOST_THREADS => self.most_threads(),
            attribute::STATIC_SHARED_BYTES => self.kernel.static_shared_bytes(),
            attribute::LOCAL_BYTES => self.kernel.local_bytes(),
            attribute::REGISTERS => self.registers(),
            attribute::PTX_VERSION => self.ptx_architecture,
            attribute::BINARY_VERSION => declared::card().architecture,
            attribute::MOST_DYNAMIC_SHARED_BYTES => consent.dynamic_shared_bytes,
            attribute::CARVEOUT => consent.carveout as u32,
            attribute::NEEDS_CLUSTER => self.kernel.required_cluster().is_some().into(),
            attribute::CLUSTER_WIDTH..=attribute::CLUSTER_DEPTH => {
                consent.cluster[(number - attribute::CLUSTER_WIDTH) as usize]
            }
            attribute::LARGE_CLUSTERS => consent.large_clusters.into(),
            attribute::CONSTANT_BYTES | attribute::CACHE_MODE | attribute::CLUSTER_SCHEDULING => 0,
            _ => return Err(Status::InvalidValue),
        })
    }

    fn set_attribute(&self, number: u32, value: i32) -> Result {
        let most_shared =
            declared::card().most_shared_bytes_per_block().saturating_sub(self.kernel.static_shared_bytes());
        let mut consent = lock(&self.consent);
        match (number, u32::try_from(value)) {
            (attribute::MOST_DYNAMIC_SHARED_BYTES, Ok(bytes)) if bytes <= most_shared => {
                consent.dynamic_shared_bytes = bytes
            }
            (attribute::CARVEOUT, _) if (-1..=100).contains(&value) => consent.carveout = value,
            (attribute::CLUSTER_WIDTH..=attribute::CLUSTER_DEPTH, Ok(blocks))
                if self.kernel.required_cluster().is_none() =>
            {
                consent.cluster[(number - attribute::CLUSTER_WIDTH) as usize] = blocks;
            }
            (attribute::LARGE_CLUSTERS, _) => consent.large_clusters = value != 0,
            (attribute::CLUSTER_SCHEDULING, Ok(0..=2)) => {}
            _ => return Err(Status::InvalidValue),
        }
        Ok(())
    }

    fn active_clusters(&self, configuration: &Configuration) -> Result<u32> {
        let blocks: u32 = configuration.checked_cluster(self)?.iter().product();
        Ok(configuration.resident_blocks(self) / blocks)
    }
}

/// The start of `cudaFuncAttributes`.
#[repr(C)]
struct Attributes {
    sizes: [usize; 3],
    rest: [u32; 13],
}

export! {
    fn cuFuncGetAttribute | cuKernelGetAttribute(value: Out<u32>, number: u32, function: Handle) {
        value.set(Function::of(function)?.attribute(number)?)
    }

    fn cudaFuncGetAttributes(attributes: Out<Attributes>, function: Handle) {
        let function = Function::of(function)?;
        let value = |number| function.attribute(number).unwrap_or_default();
        let sizes = [attribute::STATIC_SHARED_BYTES, attribute::CONSTANT_BYTES, attribute::LOCAL_BYTES];
        attributes.set(Attributes {
            sizes: sizes.map(|number| value(number) as usize),
            // The driver's attributes in their order, but for the last two.
            rest: [0, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 15, 14].map(value),
        })
    }

    fn cuFuncSetAttribute | cudaFuncSetAttribute(function: Handle, number: u32, value: i32) {
        Function::of(function)?.set_attribute(number, value)
    }

    fn cuKernelSetAttribute(number: u32, value: i32, function: Handle) {
        Function::of(function)?.set_attribute(number, value)
    }

    fn cuOccupancyAvailableDynamicSMemPerBlock | cudaOccupancyAvailableDynamicSMemPerBlock(
        bytes: Out<u64>, function: Handle, blocks: u32, threads: u32,
    ) {
        const UNIT: usize = 128;
        let function = Function::of(function)?;
        let sizes = (0..=u64::from(function.most_dynamic_shared_bytes())).rev().step_by(UNIT);
        bytes.set(sizes.into_iter().find(|&size| function.resident_blocks(threads, size) >= blocks).unwrap_or(0))
    }

    // These tune a card, and change no result.
    fn cuFuncSetCacheConfig | cudaFuncSetCacheConfig | cuFuncSetSharedMemConfig | cudaFuncSetSharedMemConfig
        | cuFuncLoad | cuKernelSetCacheConfig(function: Handle) {
        Function::of(function).map(drop)
    }

    fn cuFuncGetParamInfo | cuKernelGetParamInfo | cudaFuncGetParamInfo(
        function: Handle, index: usize, offset: Out<usize>, bytes: Out<usize>,
    ) {
        let range = Function::of(function)?.kernel.parameters().get(index).cloned().ok_or(Status::InvalidValue)?;
        bytes.set_if_wanted(range.len());
        offset.set(range.start)
    }

    fn cuOccupancyMaxActiveBlocksPerMultiprocessor | cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags
        | cudaOccupancyMaxActiveBlocksPerMultiprocessor | cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
        blocks: Out<u32>, function: Handle, threads: i32, dynamic_shared_bytes: u64,
    ) {
        let threads = u32::try_from(threads).ok().filter(|&threads| threads > 0).ok_or(Status::InvalidValue)?;
        blocks.set(Function::of(function)?.resident_blocks(threads, dynamic_shared_bytes))
    }

    fn cuOccupancyMaxPotentialBlockSize | cuOccupancyMaxPotentialBlockSizeWithFlags(
        grid: Out<u32>, block: Out<u32>, function: Handle, shared_bytes_for: Option<extern "C" fn(u32) -> u64>,
        dynamic_shared_bytes: u64, limit: u32,
    ) {
        let function = Function::of(function)?;
        let most = if limit == 0 { function.most_threads() } else { limit.min(function.most_threads()) };
        let shared_bytes = |threads| shared_bytes_for.map_or(dynamic_shared_bytes, |bytes| bytes(threads));
        let resident = |threads| function.resident_blocks(threads, shared_bytes(threads));
        let candidates = (32..most).step_by(32).chain([most]);
        let threads = candidates.max_by_key(|&threads| threads * resident(threads)).unwrap_or(most);
        grid.set(resident(threads) * declared::card().multiprocessors).and(block.set(threads))
    }

    fn cuOccupancyMaxActiveClusters(clusters: Out<u32>, function: Handle, configuration: In<DriverConfiguration>) {
        clusters.set(Function::of(function)?.active_clusters(&configuration.get()?.try_into()?)?)
    }

    fn cudaOccupancyMaxActiveClusters(clusters: Out<u32>, function: Handle, configuration: In<RuntimeConfiguration>) {
        clusters.set(Function::of(function)?.active_clusters(&configuration.get()?.try_into()?)?)
    }

    fn cuOccupancyMaxPotentialClusterSize | cudaOccupancyMaxPotentialClusterSize(blocks: Out<u32>, function: Handle) {
        blocks.set(Function::of(function)?.most_cluster_blocks())
    }
}
