//! Where a run computes, and in which numbers.

use tch::Device;

use crate::{Error, Result, gpu, op::Dtype, torch};

const MOST_THREADS: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub struct Machine {
    pub cuda: bool,
    /// Which GPU; it implies `cuda`.
    pub device: Option<usize>,
    pub threads: Option<usize>,
    pub seed: u64,
}

impl Machine {
    /// Sets the thread count and returns the device that was asked for.
    pub fn apply(&self) -> Result<Device> {
        self.apply_threads()?;
        if !self.wants_gpu() {
            return Ok(Device::Cpu);
        }
        gpu::device(self.device.unwrap_or(0)).inspect(|_| gpu::preload_nvrtc())
    }

    pub fn wants_gpu(&self) -> bool {
        self.cuda || self.device.is_some()
    }

    pub fn apply_threads(&self) -> Result<()> {
        match self.threads {
            Some(threads) if threads > MOST_THREADS => {
                return Err(Error::Invalid(format!("--threads {threads}: 1 to {MOST_THREADS} are allowed")));
            }
            Some(threads) => tch::set_num_threads(threads as i32),
            None => {}
        }
        Ok(())
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Numbers {
    /// Absent if the user has not chosen one.
    pub chosen: Option<Dtype>,
    pub tf32: bool,
}

impl Numbers {
    pub fn dtype(self) -> Dtype {
        self.chosen.unwrap_or(Dtype::F32)
    }

    /// `has_gpu` says that something is to run on a GPU or the emulator.
    pub fn apply(self, has_gpu: bool) -> Result<()> {
        match self.dtype() {
            _ if !self.tf32 => Ok(()),
            _ if !has_gpu => Err(Error::Invalid("--tf32 is for a GPU's products; add -c or --emulate".into())),
            Dtype::F32 => torch::set_tf32(true),
            other => Err(Error::Invalid(format!("--tf32 is for f32 products, and the dtype is {other}"))),
        }
    }
}
