//! The four-layer perceptron of `lltm-bench mlp`.

use tch::{Device, Kind, Reduction, Tensor};

use super::{BACKWARD, FORWARD, Model, Network, builder::Style, layer::Layer};
use crate::{
    Result,
    timing::{Stopwatch, Workload},
};

const OUTPUTS: i64 = 128;

pub struct MlpWorkload {
    pub network: Network,
    pub input: Tensor,
    pub target: Tensor,
    parameters: Vec<Tensor>,
    /// Computed once: every backward walks the same graph.
    loss: Tensor,
}

impl MlpWorkload {
    pub fn new(width: i64, batch: i64, device: Device) -> Result<Self> {
        let network = Network::build("mlp", Style::USUAL, device, |builder| {
            Ok(vec![
                builder.linear("0", width, width)?,
                Layer::Relu,
                builder.linear("2", width, width)?,
                Layer::Relu,
                builder.linear("4", width, OUTPUTS)?,
                Layer::Tanh,
                builder.linear("6", OUTPUTS, OUTPUTS)?,
            ])
        })?;
        let input = Tensor::f_randn([batch, width], (Kind::Float, device))?;
        let target = Tensor::f_rand([batch, OUTPUTS], (Kind::Float, device))?;
        let loss = network.logits(&input)?.f_mse_loss(&target, Reduction::Mean)?;
        Ok(Self { parameters: network.parameters()?, network, input, target, loss })
    }

    /// Weights and their gradients, the kept graph, and one more pass.
    pub fn bytes_needed(width: f64, batch: f64) -> f64 {
        4.0 * (2.0 * Self::weights(width) + batch * (5.0 * width + 5.0 * OUTPUTS as f64))
    }

    /// The operations in the matrix products of a phase. Backward has two for each layer but the first.
    pub fn flops(phase: &str, width: f64, batch: f64) -> f64 {
        let weights = Self::weights(width);
        2.0 * batch * if phase == BACKWARD { 2.0 * weights - width * width } else { weights }
    }

    fn weights(width: f64) -> f64 {
        2.0 * width * width + (width + OUTPUTS as f64) * OUTPUTS as f64
    }

    /// The loss's gradients, in the order of the parameters' names.
    pub fn backward(&self) -> Result<Vec<Tensor>> {
        Ok(Tensor::f_run_backward(&[&self.loss], &self.parameters, true, false)?)
    }
}

impl Workload for MlpWorkload {
    fn run(&mut self, watch: &mut Stopwatch) -> Result<()> {
        watch.time(FORWARD, || self.network.logits(&self.input)).map(drop)?;
        watch.time(BACKWARD, || self.backward()).map(drop)
    }
}
