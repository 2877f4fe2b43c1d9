//! Seeded values that do not touch libtorch's generator, which is shared by the whole process.

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;
use tch::Tensor;

use crate::Result;

/// Its tensors are f64, on the CPU.
pub struct Random(Pcg64Mcg);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }

    pub fn normal(&mut self, sizes: &[usize], scale: f64) -> Result<Tensor> {
        self.fill(sizes, |random| scale * random.sample::<f64, _>(StandardNormal))
    }

    pub fn uniform(&mut self, sizes: &[usize], bound: f64) -> Result<Tensor> {
        self.fill(sizes, |random| bound * random.random_range(-1.0..1.0))
    }

    /// Standard normal.
    pub fn normal_like(&mut self, tensor: &Tensor) -> Result<Tensor> {
        Ok(self.normal(&[tensor.numel()], 1.0)?.f_view_as(tensor)?)
    }

    /// 1 or -1.
    pub fn signs_like(&mut self, tensor: &Tensor) -> Result<Tensor> {
        Ok(self.fill(&[tensor.numel()], |random| if random.random() { 1.0 } else { -1.0 })?.f_view_as(tensor)?)
    }

    fn fill(&mut self, sizes: &[usize], value: impl Fn(&mut Pcg64Mcg) -> f64) -> Result<Tensor> {
        let values: Vec<f64> = (0..sizes.iter().product()).map(|_| value(&mut self.0)).collect();
        Ok(Tensor::f_from_slice(&values)?.f_view(&sizes.iter().map(|&size| size as i64).collect::<Vec<_>>()[..])?)
    }
}
