//! ResNet-18 and Wide ResNet-50-2.

use super::CLASSES;
use crate::{
    Result,
    models::{
        builder::{Builder, Conv},
        layer::Layer,
    },
};

pub fn resnet18(builder: &mut Builder) -> Result<Vec<Layer>> {
    resnet(builder, [2, 2, 2, 2], 64, |inputs, outputs, stride| {
        vec![Conv::new(inputs, outputs, 3).stride(stride), Conv::new(outputs, outputs, 3)]
    })
}

pub fn wide_resnet50_2(builder: &mut Builder) -> Result<Vec<Layer>> {
    resnet(builder, [3, 4, 6, 3], 256, |inputs, outputs, stride| {
        let inner = outputs / 2;
        vec![Conv::new(inputs, inner, 1), Conv::new(inner, inner, 3).stride(stride), Conv::new(inner, outputs, 1)]
    })
}

/// `block` lists a block's convolutions, given its input channels, output channels and stride.
fn resnet(
    builder: &mut Builder,
    depths: [usize; 4],
    first_stage_channels: i64,
    block: fn(i64, i64, i64) -> Vec<Conv>,
) -> Result<Vec<Layer>> {
    let mut channels = 64;
    let mut layers = vec![
        builder.conv("conv1", Conv::new(3, channels, 7).stride(2))?,
        builder.batch_norm("bn1", channels)?,
        Layer::Relu,
        Layer::MaxPool,
    ];
    for (stage, depth) in depths.into_iter().enumerate() {
        let outputs = first_stage_channels << stage;
        for index in 0..depth {
            let name = format!("layer{}.{index}", stage + 1);
            let stride = if stage > 0 && index == 0 { 2 } else { 1 };
            let branch = branch(builder, &name, block(channels, outputs, stride))?;
            let mut shortcut = Vec::new();
            if channels != outputs {
                let projection = Conv::new(channels, outputs, 1).stride(stride);
                shortcut.push(builder.conv_norm(&format!("{name}.downsample"), projection, None)?);
            }
            layers.extend([Layer::Residual { branch, shortcut }, Layer::Relu]);
            channels = outputs;
        }
    }
    layers.extend([Layer::GlobalAveragePool, Layer::Flatten, builder.linear("fc", channels, CLASSES)?]);
    Ok(layers)
}

fn branch(builder: &mut Builder, name: &str, convs: Vec<Conv>) -> Result<Vec<Layer>> {
    let mut layers = Vec::new();
    for (number, conv) in (1..).zip(convs) {
        if number > 1 {
            layers.push(Layer::Relu);
        }
        layers.push(builder.conv(&format!("{name}.conv{number}"), conv)?);
        layers.push(builder.batch_norm(&format!("{name}.bn{number}"), conv.outputs)?);
    }
    Ok(layers)
}
