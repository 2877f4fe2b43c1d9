//! The inverted residual block of MobileNet and EfficientNet: widen, filter, narrow again.

use crate::{
    Result,
    models::{
        builder::{Builder, Conv},
        layer::Layer,
    },
};

pub struct Inverted {
    pub inputs: i64,
    pub expanded: i64,
    pub outputs: i64,
    pub kernel: i64,
    pub stride: i64,
    pub activation: fn() -> Layer,
    pub drop_probability: f64,
}

/// Squeeze and excitation: a gate on each channel, computed from the means of all channels.
pub struct Squeeze {
    pub channels: i64,
    pub activation: Layer,
    pub gate: Layer,
}

impl Inverted {
    /// The filter is a depthwise convolution.
    pub fn depthwise(&self, builder: &mut Builder, name: &str, squeeze: Option<Squeeze>) -> Result<Layer> {
        let mut layers = Vec::new();
        if self.expanded != self.inputs {
            let widen = Conv::new(self.inputs, self.expanded, 1);
            layers.push(builder.conv_norm(&next(name, &layers), widen, (self.activation)())?);
        }
        let filter = Conv::depthwise(self.expanded, self.kernel).stride(self.stride);
        layers.push(builder.conv_norm(&next(name, &layers), filter, (self.activation)())?);
        if let Some(Squeeze { channels, activation, gate }) = squeeze {
            let name = next(name, &layers);
            layers.push(Layer::Gate(vec![
                Layer::GlobalAveragePool,
                builder.conv(&format!("{name}.fc1"), Conv::new(self.expanded, channels, 1).with_bias())?,
                activation,
                builder.conv(&format!("{name}.fc2"), Conv::new(channels, self.expanded, 1).with_bias())?,
                gate,
            ]));
        }
        layers.push(builder.conv_norm(&next(name, &layers), Conv::new(self.expanded, self.outputs, 1), None)?);
        Ok(self.close(layers))
    }

    /// One full convolution both widens and filters.
    pub fn fused(&self, builder: &mut Builder, name: &str) -> Result<Layer> {
        let filter = Conv::new(self.inputs, self.expanded, self.kernel).stride(self.stride);
        let mut layers = vec![builder.conv_norm(&next(name, &[]), filter, (self.activation)())?];
        if self.expanded != self.outputs {
            layers.push(builder.conv_norm(&next(name, &layers), Conv::new(self.expanded, self.outputs, 1), None)?);
        }
        Ok(self.close(layers))
    }

    fn close(&self, mut layers: Vec<Layer>) -> Layer {
        if self.stride != 1 || self.inputs != self.outputs {
            return Layer::Sequence(layers);
        }
        layers.push(Layer::StochasticDepth(self.drop_probability));
        Layer::residual(layers)
    }
}

fn next(block: &str, layers: &[Layer]) -> String {
    format!("{block}.block.{}", layers.len())
}
