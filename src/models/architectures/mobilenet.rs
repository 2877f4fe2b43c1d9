//! MobileNetV3-Small.

use super::{
    CLASSES,
    inverted::{Inverted, Squeeze},
};
use crate::{
    Result,
    models::{
        builder::{Builder, Conv, Init, Style},
        layer::Layer,
    },
};

pub const STYLE: Style = Style { linear: Init::Normal(0.01), norm_epsilon: 1e-3, norm_momentum: 0.01, ..Style::USUAL };

/// Kernel, stride, expanded channels, squeezed channels, output channels.
const BLOCKS: [(i64, i64, i64, Option<i64>, i64); 11] = [
    (3, 2, 16, Some(8), 16),
    (3, 2, 72, None, 24),
    (3, 1, 88, None, 24),
    (5, 2, 96, Some(24), 40),
    (5, 1, 240, Some(64), 40),
    (5, 1, 240, Some(64), 40),
    (5, 1, 120, Some(32), 48),
    (5, 1, 144, Some(40), 48),
    (5, 2, 288, Some(72), 96),
    (5, 1, 576, Some(144), 96),
    (5, 1, 576, Some(144), 96),
];
const RELU_BLOCKS: usize = 3;

pub fn mobilenet_v3_small(builder: &mut Builder) -> Result<Vec<Layer>> {
    let mut inputs = 16;
    let mut layers = vec![builder.conv_norm("features.0", Conv::new(3, inputs, 3).stride(2), Layer::Hardswish)?];
    for (number, (kernel, stride, expanded, squeezed, outputs)) in (1..).zip(BLOCKS) {
        let activation = if number <= RELU_BLOCKS { || Layer::Relu } else { || Layer::Hardswish };
        let block = Inverted { inputs, expanded, outputs, kernel, stride, activation, drop_probability: 0.0 };
        let squeeze = squeezed.map(|channels| Squeeze { channels, activation: Layer::Relu, gate: Layer::Hardsigmoid });
        layers.push(block.depthwise(builder, &format!("features.{number}"), squeeze)?);
        inputs = outputs;
    }
    layers.extend([
        builder.conv_norm("features.12", Conv::new(inputs, 576, 1), Layer::Hardswish)?,
        Layer::GlobalAveragePool,
        Layer::Flatten,
        builder.linear("classifier.0", 576, 1024)?,
        Layer::Hardswish,
        Layer::Dropout(0.2),
        builder.linear("classifier.3", 1024, CLASSES)?,
    ]);
    Ok(layers)
}
