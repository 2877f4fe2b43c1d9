//! Memory pools. They keep nothing that has been freed, so all that they have reserved is in use.

use std::{collections::BTreeMap, sync::Mutex};

use super::{
    Handle,
    context::Device,
    heap::{Block, Kind, heap},
    journal, lock,
    pointers::{In, Out},
    status::{Result, Status},
};

/// `cudaMemLocation`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    pub fn device(self) -> Result<Device> {
        const DEVICE: u32 = 1;
        if self.kind != DEVICE {
            return Err(journal::unsupported("pools and mappings of memory that is not a device's"));
        }
        Device::numbered(self.ordinal)
    }
}

/// `cudaMemAccessDesc`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AccessDescription {
    pub location: Location,
    /// Its first bit is for reading, and its second for writing.
    pub flags: u32,
}

/// `cudaMemPoolProps`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PoolProperties {
    types: [u32; 2],
    location: Location,
    rest: [u64; 9],
}

impl PoolProperties {
    pub fn device(self) -> Result<Device> {
        self.location.device()
    }
}

struct Pool {
    device: Device,
    is_default: bool,
    /// Its three rules for reuse, and its release threshold.
    settings: [u64; 4],
}

struct Pools {
    all: BTreeMap<Handle, Pool>,
    chosen: BTreeMap<Device, Handle>,
}

static POOLS: Mutex<Pools> = Mutex::new(Pools { all: BTreeMap::new(), chosen: BTreeMap::new() });

const RELEASE_THRESHOLD: usize = 4;
const RESERVED_BYTES: usize = 5;
const USED_BYTES: usize = 7;

impl Pools {
    fn create(&mut self, device: Device, is_default: bool) -> Handle {
        let handle = Handle::new();
        self.all.insert(handle, Pool { device, is_default, settings: [1, 1, 1, 0] });
        handle
    }

    fn default_of(&mut self, device: Device) -> Handle {
        let found = self.all.iter().find(|(_, pool)| pool.is_default && pool.device == device);
        found.map(|(&handle, _)| handle).unwrap_or_else(|| self.create(device, true))
    }

    fn get(&mut self, pool: Handle) -> Result<&mut Pool> {
        self.all.get_mut(&pool).ok_or(Status::InvalidValue)
    }
}

pub fn current(device: Device) -> Handle {
    let mut pools = lock(&POOLS);
    pools.chosen.get(&device).copied().unwrap_or_else(|| pools.default_of(device))
}

pub fn device_of(pool: Handle) -> Result<Device> {
    Ok(lock(&POOLS).get(pool)?.device)
}

fn live_bytes(is_counted: impl Fn(&Block) -> bool) -> u64 {
    heap().live().map(|(block, _)| block).filter(is_counted).map(|block| block.bytes).sum()
}

export! {
    fn cudaDeviceGetDefaultMemPool | cuDeviceGetDefaultMemPool(pool: Out<Handle>, ordinal: i32) {
        let device = Device::numbered(ordinal)?;
        pool.set(lock(&POOLS).default_of(device))
    }

    fn cudaDeviceGetMemPool | cuDeviceGetMemPool(pool: Out<Handle>, ordinal: i32) {
        pool.set(current(Device::numbered(ordinal)?))
    }

    fn cudaDeviceSetMemPool | cuDeviceSetMemPool(ordinal: i32, pool: Handle) {
        let device = Device::numbered(ordinal)?;
        if device_of(pool)? != device {
            return Err(Status::InvalidValue);
        }
        lock(&POOLS).chosen.insert(device, pool);
        Ok(())
    }

    fn cudaMemPoolCreate | cuMemPoolCreate(pool: Out<Handle>, properties: In<PoolProperties>) {
        let device = properties.get()?.device()?;
        pool.set(lock(&POOLS).create(device, false))
    }

    fn cudaMemPoolDestroy | cuMemPoolDestroy(pool: Handle) {
        let mut pools = lock(&POOLS);
        if pools.get(pool)?.is_default {
            return Err(Status::InvalidValue);
        }
        pools.all.remove(&pool);
        pools.chosen.retain(|_, chosen| *chosen != pool);
        Ok(())
    }

    fn cudaMemPoolTrimTo | cuMemPoolTrimTo(pool: Handle) {
        device_of(pool).map(drop)
    }

    fn cudaMemPoolSetAttribute | cuMemPoolSetAttribute(pool: Handle, number: u32, value: In<u64>) {
        let mut pools = lock(&POOLS);
        let settings = &mut pools.get(pool)?.settings;
        match number as usize {
            rule @ 1..RELEASE_THRESHOLD => settings[rule - 1] = value.cast::<u32>().get()?.into(),
            RELEASE_THRESHOLD => settings[RELEASE_THRESHOLD - 1] = value.get()?,
            // The marks of high water may be reset.
            6 | 8 => {}
            _ => return Err(Status::InvalidValue),
        }
        Ok(())
    }

    fn cudaMemPoolGetAttribute | cuMemPoolGetAttribute(pool: Handle, number: u32, value: Out<u64>) {
        let settings = lock(&POOLS).get(pool)?.settings;
        match number as usize {
            // SAFETY: these attributes are of type int.
            rule @ 1..RELEASE_THRESHOLD => unsafe { value.element(0) }.set(settings[rule - 1] as u32),
            RELEASE_THRESHOLD => value.set(settings[RELEASE_THRESHOLD - 1]),
            // Each is followed by its mark of high water, for which the present figure is given.
            RESERVED_BYTES | 6 | USED_BYTES | 8 => value.set(live_bytes(|block| block.kind == Kind::Pooled(pool))),
            _ => Err(Status::InvalidValue),
        }
    }

    // It opens all of the pool's device to the other.
    fn cudaMemPoolSetAccess | cuMemPoolSetAccess(pool: Handle, descriptions: In<AccessDescription>, count: usize) {
        let owner = device_of(pool)?;
        for description in descriptions.slice(count)? {
            description.location.device()?.set_reach(owner, description.flags != 0);
        }
        Ok(())
    }

    fn cudaMemPoolGetAccess | cuMemPoolGetAccess(flags: Out<u32>, pool: Handle, location: In<Location>) {
        let user = location.get()?.device()?;
        let owner = device_of(pool)?;
        flags.set(if user == owner || user.can_reach(owner) { 3 } else { 0 })
    }

    fn cudaDeviceGetGraphMemAttribute | cuDeviceGetGraphMemAttribute(ordinal: i32, _number: u32, value: Out<u64>) {
        let device = Device::numbered(ordinal)?;
        value.set(live_bytes(|block| block.kind == Kind::Graph && block.device == device))
    }

    fn cudaDeviceGraphMemTrim | cuDeviceGraphMemTrim | cudaDeviceSetGraphMemAttribute | cuDeviceSetGraphMemAttribute(
        ordinal: i32,
    ) {
        Device::numbered(ordinal).map(drop)
    }
}
