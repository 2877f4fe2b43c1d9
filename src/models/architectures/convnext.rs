//! ConvNeXt-Tiny.

use super::CLASSES;
use crate::{
    Result,
    models::{
        builder::{Builder, Conv, Init, Style},
        layer::Layer,
    },
};

/// torchvision truncates this normal at ±2, which is 100 deviations out and so cuts nothing.
const INIT: Init = Init::Normal(0.02);
pub const STYLE: Style = Style { conv: INIT, linear: INIT, norm_epsilon: 1e-6, ..Style::USUAL };

const DEPTHS: [usize; 4] = [3, 3, 9, 3];
const LAST_DROP_PROBABILITY: f64 = 0.1;
const CHANNELS_TO_END: Layer = Layer::Permute([0, 2, 3, 1]);
const CHANNELS_TO_FRONT: Layer = Layer::Permute([0, 3, 1, 2]);

pub fn convnext_tiny(builder: &mut Builder) -> Result<Vec<Layer>> {
    let mut channels = 96;
    let mut layers = vec![
        builder.conv("features.0.0", Conv::patches(3, channels, 4).with_bias())?,
        channel_norm(builder, "features.0.1", channels)?,
    ];
    let last_block = (DEPTHS.iter().sum::<usize>() - 1) as f64;
    let mut blocks_made = 0.0;
    for (stage, depth) in DEPTHS.into_iter().enumerate() {
        if stage > 0 {
            let name = format!("features.{}", 2 * stage);
            layers.push(channel_norm(builder, &format!("{name}.0"), channels)?);
            layers.push(builder.conv(&format!("{name}.1"), Conv::patches(channels, 2 * channels, 2).with_bias())?);
            channels *= 2;
        }
        for index in 0..depth {
            let name = format!("features.{}.{index}", 2 * stage + 1);
            layers.push(block(builder, &name, channels, LAST_DROP_PROBABILITY * blocks_made / last_block)?);
            blocks_made += 1.0;
        }
    }
    layers.extend([
        Layer::GlobalAveragePool,
        channel_norm(builder, "classifier.0", channels)?,
        Layer::Flatten,
        builder.linear("classifier.2", channels, CLASSES)?,
    ]);
    Ok(layers)
}

fn block(builder: &mut Builder, name: &str, channels: i64, drop_probability: f64) -> Result<Layer> {
    Ok(Layer::residual(vec![
        builder.conv(&format!("{name}.block.0"), Conv::depthwise(channels, 7).with_bias())?,
        CHANNELS_TO_END,
        builder.layer_norm(&format!("{name}.block.2"), channels)?,
        builder.linear(&format!("{name}.block.3"), channels, 4 * channels)?,
        Layer::Gelu,
        builder.linear(&format!("{name}.block.5"), 4 * channels, channels)?,
        CHANNELS_TO_FRONT,
        builder.layer_scale(name, channels, 1e-6)?,
        Layer::StochasticDepth(drop_probability),
    ]))
}

fn channel_norm(builder: &mut Builder, name: &str, channels: i64) -> Result<Layer> {
    Ok(Layer::Sequence(vec![CHANNELS_TO_END, builder.layer_norm(name, channels)?, CHANNELS_TO_FRONT]))
}
