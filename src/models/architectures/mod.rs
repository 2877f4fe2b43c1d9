//! The built-in networks, as torchvision 0.26 defines them, and the inputs that each can take.

mod convnext;
mod densenet;
mod efficientnet;
mod inverted;
mod mobilenet;
mod resnet;

use tch::Device;

use super::{
    Network,
    builder::{Builder, Style},
    layer::Layer,
};
use crate::{Error, Result};

const CLASSES: i64 = 1000;

pub struct Architecture {
    /// torchvision's name.
    pub name: &'static str,
    /// The name in printed results.
    pub label: &'static str,
    /// The shortest side that survives the network's downsampling.
    pub smallest_image: i64,
    /// The same for training on one image, where batch norm needs more than one pixel left.
    pub smallest_lone_image: i64,
    /// What a train-mode forward keeps for backward, for each pixel of input, rounded down.
    pub kept_bytes_per_pixel: f64,
    style: Style,
    layers: fn(&mut Builder) -> Result<Vec<Layer>>,
}

pub static ARCHITECTURES: [Architecture; 7] = [
    Architecture {
        name: "convnext_tiny",
        label: "ConvNeXt",
        smallest_image: 32,
        smallest_lone_image: 32,
        kept_bytes_per_pixel: 2100.0,
        style: convnext::STYLE,
        layers: convnext::convnext_tiny,
    },
    Architecture {
        name: "densenet121",
        label: "DenseNet121",
        smallest_image: 29,
        smallest_lone_image: 61,
        kept_bytes_per_pixel: 2500.0,
        style: densenet::STYLE,
        layers: densenet::densenet121,
    },
    Architecture {
        name: "efficientnet_b0",
        label: "EfficientNet",
        smallest_image: 1,
        smallest_lone_image: 33,
        kept_bytes_per_pixel: 1600.0,
        style: efficientnet::B0_STYLE,
        layers: efficientnet::efficientnet_b0,
    },
    Architecture {
        name: "efficientnet_v2_s",
        label: "EfficientNetv2",
        smallest_image: 1,
        smallest_lone_image: 33,
        kept_bytes_per_pixel: 2700.0,
        style: efficientnet::V2_STYLE,
        layers: efficientnet::efficientnet_v2_s,
    },
    Architecture {
        name: "mobilenet_v3_small",
        label: "MobileNetv3",
        smallest_image: 1,
        smallest_lone_image: 33,
        kept_bytes_per_pixel: 300.0,
        style: mobilenet::STYLE,
        layers: mobilenet::mobilenet_v3_small,
    },
    Architecture {
        name: "resnet18",
        label: "ResNet18",
        smallest_image: 1,
        smallest_lone_image: 33,
        kept_bytes_per_pixel: 400.0,
        style: Style::USUAL,
        layers: resnet::resnet18,
    },
    Architecture {
        name: "wide_resnet50_2",
        label: "WideResNet50",
        smallest_image: 1,
        smallest_lone_image: 33,
        kept_bytes_per_pixel: 2100.0,
        style: Style::USUAL,
        layers: resnet::wide_resnet50_2,
    },
];

impl Architecture {
    /// By name or label, in any letter case.
    pub fn find(name: &str) -> Option<&'static Self> {
        ARCHITECTURES.iter().find(|known| [known.name, known.label].iter().any(|word| word.eq_ignore_ascii_case(name)))
    }

    /// Every name, for messages.
    pub fn names() -> String {
        ARCHITECTURES.each_ref().map(|known| known.name).join(", ")
    }

    /// The network with fresh weights from libtorch's generator.
    pub fn build(&self, device: Device) -> Result<Network> {
        Network::build(self.name, self.style, device, self.layers)
    }

    /// Refuses a shape that the network cannot take, before libtorch does so obscurely or not at all.
    pub fn check_input(&self, shape: &[i64], train: bool) -> Result<()> {
        let name = self.name;
        let &[batch, 3, height, width] = shape else {
            return Err(Error::Invalid(format!("the input is {shape:?}; {name} takes [batch, 3, height, width]")));
        };
        let too_small = |least, reason| {
            let image = format!("a {height}x{width} image is too small for {name}");
            Err(Error::Invalid(format!("{image}, which needs at least {least}x{least}{reason}")))
        };
        let lone = train && batch == 1 && self.smallest_lone_image > self.smallest_image;
        if lone && height.max(width) < self.smallest_lone_image {
            return too_small(self.smallest_lone_image, " to train at batch size 1 (batch norm needs two values)");
        }
        if height.min(width) < self.smallest_image {
            return too_small(self.smallest_image, "");
        }
        Ok(())
    }
}
