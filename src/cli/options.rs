//! Flags that every command that computes shares.

use tch::Device;

use crate::{Error, Result, gpu};

const MOST_THREADS: usize = 1024;

#[derive(clap::Args, Debug, Clone)]
pub struct MachineArgs {
    /// Run on the GPU
    #[arg(short, long)]
    pub cuda: bool,
    /// Which GPU; implies --cuda [default: 0]
    #[arg(long, value_name = "N", value_parser = whole::<0>, allow_negative_numbers = true)]
    pub device: Option<usize>,
    /// CPU threads [default: libtorch's choice]
    #[arg(long, value_name = "N", value_parser = whole::<1>, allow_negative_numbers = true)]
    pub threads: Option<usize>,
    /// Seed for parameters and inputs
    #[arg(long, value_name = "N", default_value_t = 42, allow_negative_numbers = true)]
    pub seed: u64,
}

impl MachineArgs {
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

/// Parses a whole number of at least `LEAST`.
pub fn whole<const LEAST: usize>(text: &str) -> Result<usize, String> {
    let number = text.trim().parse().ok().filter(|number| (LEAST..=i64::MAX as usize).contains(number));
    number.ok_or_else(|| format!("expected a whole number from {LEAST} to {}", i64::MAX))
}

/// Parses a finite number above zero.
pub fn positive(text: &str) -> Result<f64, String> {
    let number = text.parse().ok().filter(|number: &f64| number.is_finite() && *number > 0.0);
    number.ok_or_else(|| "expected a number above 0".into())
}
