//! DenseNet-121.

use super::CLASSES;
use crate::{
    Result,
    models::{
        builder::{Builder, Conv, Init, Style},
        layer::Layer,
    },
};

pub const STYLE: Style = Style { conv: Init::KaimingIn, linear: Init::UniformIn, ..Style::USUAL };

const DEPTHS: [usize; 4] = [6, 12, 24, 16];
const GROWTH: i64 = 32;
const BOTTLENECK: i64 = 4 * GROWTH;

pub fn densenet121(builder: &mut Builder) -> Result<Vec<Layer>> {
    let mut channels = 64;
    let mut layers = vec![
        builder.conv("features.conv0", Conv::new(3, channels, 7).stride(2))?,
        builder.batch_norm("features.norm0", channels)?,
        Layer::Relu,
        Layer::MaxPool,
    ];
    for (stage, depth) in (1..).zip(DEPTHS) {
        let mut block = Vec::new();
        for number in 1..=depth {
            block.push(dense_layer(builder, &format!("features.denseblock{stage}.denselayer{number}"), channels)?);
            channels += GROWTH;
        }
        layers.push(Layer::Dense(block));
        if stage < DEPTHS.len() {
            layers.extend([
                builder.batch_norm(&format!("features.transition{stage}.norm"), channels)?,
                Layer::Relu,
                builder.conv(&format!("features.transition{stage}.conv"), Conv::new(channels, channels / 2, 1))?,
                Layer::AveragePool,
            ]);
            channels /= 2;
        }
    }
    layers.extend([
        builder.batch_norm("features.norm5", channels)?,
        Layer::Relu,
        Layer::GlobalAveragePool,
        Layer::Flatten,
        builder.linear("classifier", channels, CLASSES)?,
    ]);
    Ok(layers)
}

fn dense_layer(builder: &mut Builder, name: &str, channels: i64) -> Result<Layer> {
    Ok(Layer::Sequence(vec![
        builder.batch_norm(&format!("{name}.norm1"), channels)?,
        Layer::Relu,
        builder.conv(&format!("{name}.conv1"), Conv::new(channels, BOTTLENECK, 1))?,
        builder.batch_norm(&format!("{name}.norm2"), BOTTLENECK)?,
        Layer::Relu,
        builder.conv(&format!("{name}.conv2"), Conv::new(BOTTLENECK, GROWTH, 3))?,
    ]))
}
