//! EfficientNet-B0 and EfficientNetV2-S.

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

pub const B0_STYLE: Style = Style { linear: Init::UniformOut, ..Style::USUAL };
pub const V2_STYLE: Style = Style { norm_epsilon: 1e-3, ..B0_STYLE };

const HEAD_CHANNELS: i64 = 1280;
/// Stochastic depth rises towards this with each block.
const DROP_PROBABILITY: f64 = 0.2;

/// Expansion, kernel, stride of the first block, output channels, blocks.
type Stage = (i64, i64, i64, i64, usize);

const B0: [Stage; 7] = [
    (1, 3, 1, 16, 1),
    (6, 3, 2, 24, 2),
    (6, 5, 2, 40, 2),
    (6, 3, 2, 80, 3),
    (6, 5, 1, 112, 3),
    (6, 5, 2, 192, 4),
    (6, 3, 1, 320, 1),
];
const V2_S: [Stage; 6] =
    [(1, 3, 1, 24, 2), (4, 3, 2, 48, 4), (4, 3, 2, 64, 4), (4, 3, 2, 128, 6), (6, 3, 1, 160, 9), (6, 3, 2, 256, 15)];

pub fn efficientnet_b0(builder: &mut Builder) -> Result<Vec<Layer>> {
    efficientnet(builder, 32, &B0, 0)
}

pub fn efficientnet_v2_s(builder: &mut Builder) -> Result<Vec<Layer>> {
    efficientnet(builder, 24, &V2_S, 3)
}

fn efficientnet(builder: &mut Builder, stem: i64, stages: &[Stage], fused_stages: usize) -> Result<Vec<Layer>> {
    let mut layers = vec![builder.conv_norm("features.0", Conv::new(3, stem, 3).stride(2), Layer::Silu)?];
    let blocks = stages.iter().map(|&(.., depth)| depth).sum::<usize>() as f64;
    let mut inputs = stem;
    let mut blocks_made = 0.0;
    for (stage, &(expansion, kernel, stride, outputs, depth)) in (1..).zip(stages) {
        for index in 0..depth {
            let name = format!("features.{stage}.{index}");
            let block = Inverted {
                inputs,
                expanded: inputs * expansion,
                outputs,
                kernel,
                stride: if index == 0 { stride } else { 1 },
                activation: || Layer::Silu,
                drop_probability: DROP_PROBABILITY * blocks_made / blocks,
            };
            layers.push(if stage <= fused_stages {
                block.fused(builder, &name)?
            } else {
                let squeeze = Squeeze { channels: inputs / 4, activation: Layer::Silu, gate: Layer::Sigmoid };
                block.depthwise(builder, &name, Some(squeeze))?
            });
            (inputs, blocks_made) = (outputs, blocks_made + 1.0);
        }
    }
    let head = format!("features.{}", stages.len() + 1);
    layers.extend([
        builder.conv_norm(&head, Conv::new(inputs, HEAD_CHANNELS, 1), Layer::Silu)?,
        Layer::GlobalAveragePool,
        Layer::Flatten,
        Layer::Dropout(0.2),
        builder.linear("classifier.1", HEAD_CHANNELS, CLASSES)?,
    ]);
    Ok(layers)
}
