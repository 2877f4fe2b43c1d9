//! The most arithmetic and the most memory traffic that a device is seen to manage.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;
use tch::{Device, Tensor};

use super::{Clock, Runs, Sampling, Stopwatch, WallClock, Workload, measure};
use crate::{Result, gpu, memory, report::Ceiling, torch::Dtype};

/// Source and target together are larger than all but the largest caches.
const CPU_COPY_BYTES: usize = 64 << 20;
const GPU_COPY_BYTES: usize = 256 << 20;
const GPU_MATRIX_SIDE: i64 = 4096;
/// A prime, so that no two rows of the matrix are alike.
const RANDOM_PERIOD: i64 = 65_521;
const SAMPLING: Sampling =
    Sampling { warm_up_seconds: 0.02, runs: Runs::Budget { seconds: 0.06, least: 3, most: 100 } };

/// With libtorch's present thread count. It leaves libtorch's generator as it was. `saturate_cpu` keeps every core's
/// arithmetic busy for a moment, and returns how many operations that took.
pub fn measure_ceiling(device: Device, dtype: Dtype, saturate_cpu: fn(Dtype) -> f64) -> Result<Ceiling> {
    Ok(Ceiling {
        device: gpu::device_name(device),
        dtype: dtype.to_string(),
        threads: (device == Device::Cpu).then(|| tch::get_num_threads() as usize),
        flops_per_second: Some(arithmetic(device, dtype, saturate_cpu)?),
        bytes_per_second: Some(bandwidth(device, dtype)?),
    })
}

fn arithmetic(device: Device, dtype: Dtype, saturate_cpu: fn(Dtype) -> f64) -> Result<f64> {
    let clock = &mut WallClock::new(device);
    if device == Device::Cpu {
        let operations = saturate_cpu(dtype);
        return best_rate(operations, clock, || {
            saturate_cpu(dtype);
            Ok(())
        });
    }
    let matrix = random_values(GPU_MATRIX_SIDE.pow(2), dtype, device)?.f_view([GPU_MATRIX_SIDE; 2])?;
    let product = matrix.f_empty_like()?;
    best_rate(2.0 * (GPU_MATRIX_SIDE as f64).powi(3), clock, || Ok(matrix.f_mm_out(&product, &matrix).map(drop)?))
}

/// Bytes read plus bytes written.
fn bandwidth(device: Device, dtype: Dtype) -> Result<f64> {
    let bytes = if device == Device::Cpu { CPU_COPY_BYTES } else { GPU_COPY_BYTES };
    if device == Device::Cpu {
        memory::require("a large copy", 2.0 * bytes as f64, memory::available())?;
    }
    let source = random_values((bytes / dtype.bytes()) as i64, dtype, device)?;
    let mut target = source.f_empty_like()?;
    best_rate(2.0 * bytes as f64, &mut WallClock::new(device), || Ok(target.f_copy_(&source)?))
}

/// Between -1 and 1. A card multiplies equal numbers with less power, and so at a higher clock than real work gets.
fn random_values(count: i64, dtype: Dtype, device: Device) -> Result<Tensor> {
    let mut random = Pcg64Mcg::seed_from_u64(0);
    let period: Vec<f32> = (0..RANDOM_PERIOD).map(|_| random.random_range(-1.0..1.0)).collect();
    let period = Tensor::f_from_slice(&period)?.f_to_kind(dtype.kind())?.f_to_device(device)?;
    Ok(period.f_repeat([count / RANDOM_PERIOD + 1])?.f_narrow(0, 0, count)?)
}

fn best_rate(amount: f64, clock: &mut dyn Clock, work: impl FnMut() -> Result<()>) -> Result<f64> {
    struct Repeated<F>(F);
    impl<F: FnMut() -> Result<()>> Workload for Repeated<F> {
        fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
            watch.time("work", &mut self.0)
        }
    }
    let phases = measure(&mut [&mut Repeated(work)], clock, &SAMPLING, &mut |_| {})?;
    Ok(amount / crate::report::statistics::minimum(&phases[0][0].samples))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_data_has_both_signs_and_rows_that_differ() {
        let rows = random_values(64 * GPU_MATRIX_SIDE, Dtype::F32, Device::Cpu).unwrap().view([64, GPU_MATRIX_SIDE]);
        let overlaps = rows.mm(&rows.tr()).triu(1) / GPU_MATRIX_SIDE as f64;
        assert!(overlaps.abs().max().double_value(&[]) < 0.05);
        assert!((0.55..0.6).contains(&rows.std(false).double_value(&[])));
    }
}
