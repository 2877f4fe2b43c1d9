//! Makes layers, initialises their tensors and files them under torchvision's names.

use tch::{Device, Kind, Tensor};

use super::layer::{Affine, BatchNorm, Layer};
use crate::{Result, tensors::Tensors};

/// How a weight starts. Its bias starts at zero unless said otherwise.
#[derive(Clone, Copy)]
pub enum Init {
    Normal(f64),
    /// Normal, with variance 2 / fan-in.
    KaimingIn,
    /// Normal, with variance 2 / fan-out.
    KaimingOut,
    /// Uniform in ±1/√fan-in.
    UniformIn,
    /// Uniform in ±1/√fan-out.
    UniformOut,
    /// Weight and bias uniform in ±1/√fan-in: PyTorch's default.
    UniformWithBias,
}

/// What an architecture chooses once, for all its layers.
#[derive(Clone, Copy)]
pub struct Style {
    pub conv: Init,
    pub linear: Init,
    pub norm_epsilon: f64,
    pub norm_momentum: f64,
}

impl Style {
    pub const USUAL: Self =
        Self { conv: Init::KaimingOut, linear: Init::UniformWithBias, norm_epsilon: 1e-5, norm_momentum: 0.1 };
}

/// A square convolution. It starts with stride 1, no bias, and the padding that keeps the image's size.
#[derive(Clone, Copy)]
pub struct Conv {
    inputs: i64,
    pub outputs: i64,
    kernel: i64,
    stride: i64,
    padding: i64,
    groups: i64,
    bias: bool,
}

impl Conv {
    pub fn new(inputs: i64, outputs: i64, kernel: i64) -> Self {
        Self { inputs, outputs, kernel, stride: 1, padding: (kernel - 1) / 2, groups: 1, bias: false }
    }

    pub fn depthwise(channels: i64, kernel: i64) -> Self {
        Self { groups: channels, ..Self::new(channels, channels, kernel) }
    }

    /// Over patches that do not overlap.
    pub fn patches(inputs: i64, outputs: i64, size: i64) -> Self {
        Self { stride: size, padding: 0, ..Self::new(inputs, outputs, size) }
    }

    pub fn stride(self, stride: i64) -> Self {
        Self { stride, ..self }
    }

    pub fn with_bias(self) -> Self {
        Self { bias: true, ..self }
    }
}

pub struct Builder {
    style: Style,
    device: Device,
    /// Parameters and buffers, as in a state dict.
    pub state: Tensors,
}

impl Builder {
    pub fn new(style: Style, device: Device) -> Self {
        Self { style, device, state: Tensors::new() }
    }

    pub fn conv(&mut self, name: &str, conv: Conv) -> Result<Layer> {
        let Conv { inputs, outputs, kernel, stride, padding, groups, bias } = conv;
        let affine = self.random(name, &[outputs, inputs / groups, kernel, kernel], self.style.conv, bias)?;
        Ok(Layer::Conv { affine, stride, padding, groups })
    }

    pub fn linear(&mut self, name: &str, inputs: i64, outputs: i64) -> Result<Layer> {
        Ok(Layer::Linear(self.random(name, &[outputs, inputs], self.style.linear, true)?))
    }

    pub fn batch_norm(&mut self, name: &str, channels: i64) -> Result<Layer> {
        let count = Tensor::f_zeros([0; 0], (Kind::Int64, self.device))?;
        Ok(Layer::BatchNorm(BatchNorm {
            affine: self.identity(name, channels)?,
            mean: self.buffer(name, "running_mean", self.full(&[channels], 0.0)?),
            variance: self.buffer(name, "running_var", self.full(&[channels], 1.0)?),
            batches_seen: self.buffer(name, "num_batches_tracked", count),
            epsilon: self.style.norm_epsilon,
            momentum: self.style.norm_momentum,
        }))
    }

    pub fn layer_norm(&mut self, name: &str, channels: i64) -> Result<Layer> {
        Ok(Layer::LayerNorm { affine: self.identity(name, channels)?, epsilon: self.style.norm_epsilon })
    }

    pub fn layer_scale(&mut self, name: &str, channels: i64, start: f64) -> Result<Layer> {
        Ok(Layer::Scale(self.parameter(name, "layer_scale", self.full(&[channels, 1, 1], start)?)?))
    }

    /// A convolution `NAME.0`, a batch norm `NAME.1`, and the activation if there is one.
    pub fn conv_norm(&mut self, name: &str, conv: Conv, activation: impl Into<Option<Layer>>) -> Result<Layer> {
        let pair = [self.conv(&format!("{name}.0"), conv)?, self.batch_norm(&format!("{name}.1"), conv.outputs)?];
        Ok(Layer::Sequence(pair.into_iter().chain(activation.into()).collect()))
    }

    fn random(&mut self, name: &str, shape: &[i64], init: Init, has_bias: bool) -> Result<Affine> {
        let area = shape[2..].iter().product::<i64>() as f64;
        let fan_out = shape[0] as f64 * area;
        let fan_in = shape[1] as f64 * area;
        let uniform = |tensor: &mut Tensor, fan: f64| tensor.f_uniform_(-fan.sqrt().recip(), fan.sqrt().recip());
        let mut weight = Tensor::f_empty(shape, (Kind::Float, self.device))?;
        let weight = match init {
            Init::Normal(deviation) => weight.f_normal_(0.0, deviation),
            Init::KaimingIn => weight.f_normal_(0.0, (2.0 / fan_in).sqrt()),
            Init::KaimingOut => weight.f_normal_(0.0, (2.0 / fan_out).sqrt()),
            Init::UniformIn | Init::UniformWithBias => uniform(&mut weight, fan_in),
            Init::UniformOut => uniform(&mut weight, fan_out),
        }?;
        let mut affine = Affine { weight: self.parameter(name, "weight", weight)?, bias: None };
        if has_bias {
            let mut zeros = self.full(&shape[..1], 0.0)?;
            let bias = if matches!(init, Init::UniformWithBias) { uniform(&mut zeros, fan_in)? } else { zeros };
            affine.bias = Some(self.parameter(name, "bias", bias)?);
        }
        Ok(affine)
    }

    fn identity(&mut self, name: &str, channels: i64) -> Result<Affine> {
        Ok(Affine {
            weight: self.parameter(name, "weight", self.full(&[channels], 1.0)?)?,
            bias: Some(self.parameter(name, "bias", self.full(&[channels], 0.0)?)?),
        })
    }

    fn full(&self, shape: &[i64], value: f64) -> Result<Tensor> {
        Ok(Tensor::f_full(shape, value, (Kind::Float, self.device))?)
    }

    fn parameter(&mut self, layer: &str, field: &str, tensor: Tensor) -> Result<Tensor> {
        Ok(self.buffer(layer, field, tensor.f_set_requires_grad(true)?))
    }

    fn buffer(&mut self, layer: &str, field: &str, tensor: Tensor) -> Tensor {
        self.state.insert(format!("{layer}.{field}"), tensor.shallow_clone());
        tensor
    }
}
