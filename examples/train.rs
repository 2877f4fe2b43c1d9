//! Trains an LLTM layer to say, at each step of a sequence, what its input was three steps before.
//!
//!     scripts/cargo run --release --example train

use lltm::{Lltm, Result};
use tch::{
    Device, Kind, Reduction, Tensor,
    nn::{self, OptimizerConfig},
};

/// Steps, batch and features.
pub const INPUT_SIZES: [i64; 3] = [20, 16, 2];
const STATE_SIZE: i64 = 32;
const DELAY: i64 = 3;

pub struct Model {
    pub layer: Lltm,
    head: nn::Linear,
    optimizer: nn::Optimizer,
}

impl Model {
    pub fn new(store: &nn::VarStore) -> Result<Self> {
        let features = INPUT_SIZES[2];
        Ok(Self {
            layer: Lltm::new(store.root() / "lltm", features, STATE_SIZE)?,
            head: nn::linear(store.root() / "head", STATE_SIZE, features, Default::default()),
            optimizer: nn::Adam::default().build(store, 1e-2)?,
        })
    }

    /// Takes one optimiser step, given what the layer made of `input`, and returns the loss.
    pub fn learn(&mut self, input: &Tensor, new_h: &Tensor) -> f64 {
        let recalled = new_h.slice(0, DELAY, None, 1).apply(&self.head);
        let loss = recalled.mse_loss(&input.slice(0, 0, -DELAY, 1), Reduction::Mean);
        self.optimizer.backward_step(&loss);
        loss.double_value(&[])
    }
}

fn main() -> Result<()> {
    tch::manual_seed(42);
    let store = nn::VarStore::new(Device::cuda_if_available());
    let mut model = Model::new(&store)?;
    let (old_h, old_cell) = model.layer.zero_state(INPUT_SIZES[1])?;
    for update in 0..=300 {
        let input = Tensor::randn(INPUT_SIZES, (Kind::Float, store.device()));
        let (new_h, _) = model.layer.forward(&input, &old_h, &old_cell)?;
        let loss = model.learn(&input, &new_h);
        if update % 50 == 0 {
            println!("update {update:3}: loss {loss:.4}");
        }
    }
    Ok(())
}
