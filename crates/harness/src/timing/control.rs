//! Fixed work to time in turns with the real work. It shows how fast the machine was during this process.

use tch::{Device, Kind, Tensor};

use super::{Stopwatch, Workload};
use crate::Result;

/// Files store these names, and `compare` relates only controls that share one. Other work needs another name.
const LAYER_NAME: &str = "dense-layer-1";
const PRODUCT_NAME: &str = "product-1";

/// A small dense layer in libtorch's own operations: dispatch, allocation, a matrix product and vector maths.
///
/// Pass it to [`measure`](super::measure) with the other workloads, and put its one phase in each record's `control`.
pub struct Control {
    input: Tensor,
    weights: Tensor,
}

/// Not random, so that a control leaves libtorch's generator as it was.
fn matrix(rows: i64, columns: i64, device: Device) -> Result<Tensor> {
    let counted = Tensor::f_arange(rows * columns, (Kind::Float, device))?;
    Ok(counted.f_sin()?.f_div_scalar(8.0)?.f_view([rows, columns])?)
}

impl Control {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { input: matrix(16, 160, device)?, weights: matrix(384, 160, device)? })
    }

    fn layer(&self) -> Result<()> {
        let parts = self.input.f_mm(&self.weights.f_tr()?)?.f_chunk(3, 1)?;
        parts[0].f_sigmoid()?.f_mul(&parts[1].f_tanh()?)?.f_add(&parts[2])?.f_sum(Kind::Float).map(drop)?;
        Ok(())
    }
}

impl Workload for Control {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        // Untimed, so that the reading does not depend on what its neighbours left in the caches.
        self.layer()?;
        watch.time_passes(LAYER_NAME, |_| self.layer()).map(drop)
    }
}

/// A matrix product that fills every thread, and so shows the slowest core. [`Control`] mostly feels the first.
pub struct ProductControl {
    input: Tensor,
    weights: Tensor,
}

impl ProductControl {
    pub fn new(device: Device) -> Result<Self> {
        Ok(Self { input: matrix(128, 160, device)?, weights: matrix(384, 160, device)?.f_tr()? })
    }
}

impl Workload for ProductControl {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        watch.time_passes(PRODUCT_NAME, |_| Ok(self.input.f_mm(&self.weights)?)).map(drop)
    }
}
