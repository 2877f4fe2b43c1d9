//! Flags that every command that computes shares.

use crate::run::Machine;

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

impl From<&MachineArgs> for Machine {
    fn from(&MachineArgs { cuda, device, threads, seed }: &MachineArgs) -> Self {
        Self { cuda, device, threads, seed }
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
