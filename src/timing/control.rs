//! Fixed work to time in turns with the real work. It shows how fast the machine was during this process.

use tch::{Device, Kind, Tensor};

use super::{Stopwatch, Workload};
use crate::Result;

/// Files store this name, and `compare` relates only controls that share it. Other work needs another name.
const NAME: &str = "dense-layer-1";

/// A small dense layer in libtorch's own operations: dispatch, allocation, a matrix product and vector maths.
///
/// Pass it to [`measure`](super::measure) with the other workloads, and put its one phase in each record's `control`.
pub struct Control {
    input: Tensor,
    weights: Tensor,
}

impl Control {
    pub fn new(device: Device) -> Result<Self> {
        // Not random, so that the control leaves libtorch's generator as it was.
        let matrix = |rows: i64, columns: i64| {
            Tensor::f_arange(rows * columns, (Kind::Float, device))?.f_sin()?.f_div_scalar(8.0)?.f_view([rows, columns])
        };
        Ok(Self { input: matrix(16, 160)?, weights: matrix(384, 160)? })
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
        watch.time_passes(NAME, |_| self.layer()).map(drop)
    }
}
