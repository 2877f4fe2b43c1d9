//! What a device says about itself.

use std::ffi::c_char;

use lltm_protocol::Card;

use super::{
    context::Device,
    declared, heap,
    pointers::Out,
    status::{Result, Status},
};

pub const MOST_THREADS: u32 = 1024;
pub const MOST_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MOST_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// A kernel must ask for more.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;
pub const CLOCK_MEGAHERTZ: u32 = 1500;
const CONSTANT_BYTES: u32 = 64 << 10;
const WARP_SIZE: u32 = 32;
const TEXTURE_ALIGNMENT: u32 = 512;
const MEMORY_BUS_BITS: u32 = 256;
/// Far smaller than a card's, since benchmarks fill a buffer of this size before every run.
const L2_BYTES: u32 = 1 << 20;
/// The number of `CUdevice_attribute`s.
const ATTRIBUTES: u32 = 148;

pub fn name() -> String {
    let card = declared::card();
    format!("emulated {} (sm_{})", card.model, card.architecture)
}

pub fn bus_id(index: usize) -> String {
    format!("0000:{:02X}:00.0", index + 1)
}

pub fn uuid(index: usize) -> [u8; 16] {
    let mut uuid = *b"lltm-emulated-\0\0";
    uuid[15] = index as u8;
    uuid
}

pub fn has_clusters(card: Card) -> bool {
    card.architecture >= 90
}

fn attribute(device: Device, number: u32) -> Result<u32> {
    let card = declared::card();
    Ok(match number {
        1 => MOST_THREADS,
        2..=4 => MOST_BLOCK[number as usize - 2],
        5..=7 => MOST_GRID[number as usize - 5],
        8 => DEFAULT_SHARED_BYTES,
        9 => CONSTANT_BYTES,
        10 => WARP_SIZE,
        // The largest pitch.
        11 => i32::MAX as u32,
        // For a block, and for a multiprocessor.
        12 | 82 => Card::REGISTERS,
        // Of the multiprocessors and of memory, in kHz.
        13 | 36 => 1000 * CLOCK_MEGAHERTZ,
        14 => TEXTURE_ALIGNMENT,
        16 => card.multiprocessors,
        // The PCI bus.
        33 => device.index() as u32 + 1,
        37 => MEMORY_BUS_BITS,
        38 => L2_BYTES,
        39 => card.threads_per_multiprocessor,
        75 => card.architecture / 10,
        76 => card.architecture % 10,
        81 => card.shared_bytes_per_multiprocessor,
        97 => card.most_shared_bytes_per_block(),
        106 => card.blocks_per_multiprocessor,
        // The L2 cache that may persist, and the largest window of it.
        108 | 109 if card.architecture >= 80 => L2_BYTES / 2,
        111 => card.reserved_shared_bytes(),
        120 => has_clusters(card).into(),
        // Overlapped copies, mapped host memory, concurrent kernels, a copy engine, unified addresses, priorities,
        // the two L1 caches, managed memory and its concurrent use, host pointers in kernels, cooperative launches,
        // host registration, virtual memory, and stream-ordered allocation.
        15 | 19 | 31 | 40 | 41 | 78 | 79 | 80 | 83 | 89 | 91 | 95 | 99 | 102 | 115 => 1,
        0 | ATTRIBUTES.. => return Err(Status::InvalidValue),
        _ => 0,
    })
}

/// The runs of `cudaDeviceProp`'s `int` fields from which CUDA 13 removed some, as numbers of attributes. The
/// limits of textures are all zero, so only their count is given.
struct Runs<const SIZES: usize, const ENGINES: usize, const LIMITS: usize, const CACHES: usize, const LAUNCHES: usize> {
    most_sizes: [u32; SIZES],
    multiprocessors_to_mapped_memory: [u32; ENGINES],
    concurrent_kernels_to_local_cache: [u32; CACHES],
    multiprocessor_registers_to_cooperative_launch: [u32; LAUNCHES],
}

const CUDA_12: Runs<8, 6, 40, 16, 12> = Runs {
    most_sizes: [1, 2, 3, 4, 5, 6, 7, 13],
    multiprocessors_to_mapped_memory: [15, 16, 17, 18, 19, 20],
    concurrent_kernels_to_local_cache: [31, 32, 33, 34, 50, 35, 40, 41, 36, 37, 38, 108, 39, 78, 79, 80],
    multiprocessor_registers_to_cooperative_launch: [82, 83, 84, 85, 86, 87, 88, 89, 90, 91, 95, 96],
};

const CUDA_13: Runs<7, 3, 39, 15, 10> = Runs {
    most_sizes: [1, 2, 3, 4, 5, 6, 7],
    multiprocessors_to_mapped_memory: [16, 18, 19],
    concurrent_kernels_to_local_cache: [31, 32, 33, 34, 50, 35, 40, 41, 37, 38, 108, 39, 78, 79, 80],
    multiprocessor_registers_to_cooperative_launch: [82, 83, 84, 85, 86, 88, 89, 90, 91, 95],
};

/// `cudaDeviceProp`. Each array of `u32` stands for a run of its `int` fields.
#[repr(C)]
struct Properties<
    const SIZES: usize,
    const ENGINES: usize,
    const LIMITS: usize,
    const CACHES: usize,
    const LAUNCHES: usize,
> {
    name: [u8; 256],
    uuid: [u8; 16],
    luid: [u32; 3],
    global_bytes: usize,
    shared_bytes_per_block: usize,
    registers_and_warp_size: [u32; 2],
    most_pitch: usize,
    most_sizes: [u32; SIZES],
    constant_bytes: usize,
    capability: [u32; 2],
    texture_alignments: [usize; 2],
    multiprocessors_to_mapped_memory: [u32; ENGINES],
    texture_and_surface_limits: [u32; LIMITS],
    surface_alignment: usize,
    concurrent_kernels_to_local_cache: [u32; CACHES],
    shared_bytes_per_multiprocessor: usize,
    multiprocessor_registers_to_cooperative_launch: [u32; LAUNCHES],
    most_shared_bytes_per_block: usize,
    host_page_tables_to_access_window: [u32; 4],
    reserved_shared_bytes: usize,
    host_registration_to_cluster_launch: [u32; 12],
    rest: [u32; 64],
}

fn properties<
    const SIZES: usize,
    const ENGINES: usize,
    const LIMITS: usize,
    const CACHES: usize,
    const LAUNCHES: usize,
>(
    device: Device,
    runs: Runs<SIZES, ENGINES, LIMITS, CACHES, LAUNCHES>,
) -> Properties<SIZES, ENGINES, LIMITS, CACHES, LAUNCHES> {
    let value = |number| attribute(device, number).unwrap_or_default();
    let size = |number| value(number) as usize;
    let mut padded_name = [0; 256];
    padded_name.iter_mut().zip(name().bytes()).for_each(|(slot, byte)| *slot = byte);
    Properties {
        name: padded_name,
        uuid: uuid(device.index()),
        luid: [0; 3],
        global_bytes: heap::capacity() as usize,
        shared_bytes_per_block: size(8),
        registers_and_warp_size: [12, 10].map(value),
        most_pitch: size(11),
        most_sizes: runs.most_sizes.map(value),
        constant_bytes: size(9),
        capability: [75, 76].map(value),
        texture_alignments: [14, 51].map(size),
        multiprocessors_to_mapped_memory: runs.multiprocessors_to_mapped_memory.map(value),
        texture_and_surface_limits: [0; LIMITS],
        surface_alignment: size(30),
        concurrent_kernels_to_local_cache: runs.concurrent_kernels_to_local_cache.map(value),
        shared_bytes_per_multiprocessor: size(81),
        multiprocessor_registers_to_cooperative_launch: runs.multiprocessor_registers_to_cooperative_launch.map(value),
        most_shared_bytes_per_block: size(97),
        host_page_tables_to_access_window: [100, 101, 106, 109].map(value),
        reserved_shared_bytes: size(111),
        host_registration_to_cluster_launch: [99, 112, 113, 114, 115, 116, 117, 118, 119, 121, 125, 120].map(value),
        rest: [0; 64],
    }
}

export! {
    fn cuDeviceGetAttribute | cudaDeviceGetAttribute(value: Out<u32>, number: u32, ordinal: i32) {
        value.set(attribute(Device::numbered(ordinal)?, number)?)
    }

    fn cudaGetDeviceProperties(found: Out<Properties<7, 3, 39, 15, 10>>, ordinal: i32) {
        found.set(properties(Device::numbered(ordinal)?, CUDA_13))
    }

    // CUDA 12's headers give the call this name.
    fn cudaGetDeviceProperties_v2(found: Out<Properties<8, 6, 40, 16, 12>>, ordinal: i32) {
        found.set(properties(Device::numbered(ordinal)?, CUDA_12))
    }

    fn cuDeviceGetName(text: Out<c_char>, capacity: i32, ordinal: i32) {
        Device::numbered(ordinal)?;
        text.set_text(&name(), capacity)
    }

    fn cuDeviceGetPCIBusId | cudaDeviceGetPCIBusId(text: Out<c_char>, capacity: i32, ordinal: i32) {
        text.set_text(&bus_id(Device::numbered(ordinal)?.index()), capacity)
    }

    fn cuDeviceGetUuid | cuDeviceGetUuid_v2(found: Out<[u8; 16]>, ordinal: i32) {
        found.set(uuid(Device::numbered(ordinal)?.index()))
    }

    fn cuDeviceTotalMem_v2(bytes: Out<u64>, ordinal: i32) {
        Device::numbered(ordinal)?;
        bytes.set(heap::capacity())
    }

    fn cuDeviceComputeCapability(major: Out<u32>, minor: Out<u32>, ordinal: i32) {
        Device::numbered(ordinal)?;
        let architecture = declared::card().architecture;
        major.set(architecture / 10).and(minor.set(architecture % 10))
    }
}
