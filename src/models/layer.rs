//! The layers that the networks are made of.
//!
//! Each makes the libtorch calls that its torchvision module makes, in place where that is, so
//! that time, memory and random numbers all agree.

use tch::Tensor;

use crate::Result;

pub struct Affine {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

pub struct BatchNorm {
    pub affine: Affine,
    pub mean: Tensor,
    pub variance: Tensor,
    pub batches_seen: Tensor,
    pub epsilon: f64,
    pub momentum: f64,
}

#[expect(clippy::enum_variant_names, reason = "LayerNorm is the name everybody knows")]
pub enum Layer {
    Conv {
        affine: Affine,
        stride: i64,
        padding: i64,
        groups: i64,
    },
    Linear(Affine),
    BatchNorm(BatchNorm),
    /// Over the last dimension.
    LayerNorm {
        affine: Affine,
        epsilon: f64,
    },
    Scale(Tensor),
    Relu,
    Gelu,
    Silu,
    Sigmoid,
    Tanh,
    Hardswish,
    Hardsigmoid,
    /// 3×3, stride 2.
    MaxPool,
    /// 2×2, stride 2.
    AveragePool,
    GlobalAveragePool,
    Flatten,
    Permute([i64; 4]),
    /// Drops each element with this probability.
    Dropout(f64),
    /// Drops each sample with this probability.
    StochasticDepth(f64),
    Sequence(Vec<Layer>),
    /// `branch(x) + shortcut(x)`; an empty shortcut is the identity.
    Residual {
        branch: Vec<Layer>,
        shortcut: Vec<Layer>,
    },
    /// `gate(x) * x`.
    Gate(Vec<Layer>),
    /// Each layer reads the input and all outputs so far, joined along the channels.
    Dense(Vec<Layer>),
}

impl Layer {
    pub fn residual(branch: Vec<Layer>) -> Self {
        Self::Residual { branch, shortcut: Vec::new() }
    }

    /// Takes `x` by value: activations overwrite it, and inference frees it as soon as it is read.
    pub fn forward(&self, mut x: Tensor, train: bool) -> Result<Tensor> {
        Ok(match self {
            Self::Conv { affine, stride, padding, groups } => {
                x.f_conv2d(&affine.weight, affine.bias.as_ref(), [*stride; 2], [*padding; 2], [1; 2], *groups)?
            }
            Self::Linear(affine) => x.f_linear(&affine.weight, affine.bias.as_ref())?,
            Self::BatchNorm(norm) => norm.forward(&x, train)?,
            Self::LayerNorm { affine: Affine { weight, bias }, epsilon } => {
                x.f_layer_norm(weight.size(), Some(weight), bias.as_ref(), *epsilon, true)?
            }
            Self::Scale(scale) => scale.f_mul(&x)?,
            Self::Relu => x.f_relu_()?,
            Self::Gelu => x.f_gelu("none")?,
            Self::Silu => x.f_silu_()?,
            Self::Sigmoid => x.f_sigmoid()?,
            Self::Tanh => x.f_tanh()?,
            Self::Hardswish => x.f_hardswish_()?,
            Self::Hardsigmoid => x.f_hardsigmoid()?,
            Self::MaxPool => x.f_max_pool2d([3; 2], [2; 2], [1; 2], [1; 2], false)?,
            Self::AveragePool => x.f_avg_pool2d([2; 2], [2; 2], [0; 2], false, true, None)?,
            Self::GlobalAveragePool => x.f_adaptive_avg_pool2d([1; 2])?,
            Self::Flatten => x.f_flatten(1, -1)?,
            Self::Permute(order) => x.f_permute(order)?,
            Self::Dropout(probability) => x.f_dropout_(*probability, train)?,
            Self::StochasticDepth(probability) if train && *probability > 0.0 => drop_samples(&x, *probability)?,
            Self::StochasticDepth(_) => x,
            Self::Sequence(layers) => chain(layers, x, train)?,
            Self::Residual { branch, shortcut } => {
                chain(branch, x.shallow_clone(), train)?.f_add_(&chain(shortcut, x, train)?)?
            }
            Self::Gate(gate) => chain(gate, x.shallow_clone(), train)?.f_mul(&x)?,
            Self::Dense(layers) => {
                let mut features = vec![x];
                for layer in layers {
                    features.push(layer.forward(Tensor::f_cat(&features, 1)?, train)?);
                }
                Tensor::f_cat(&features, 1)?
            }
        })
    }
}

impl BatchNorm {
    fn forward(&self, x: &Tensor, train: bool) -> Result<Tensor> {
        if train {
            drop(self.batches_seen.shallow_clone().f_add_scalar_(1)?);
        }
        let weight = Some(&self.affine.weight);
        let bias = self.affine.bias.as_ref();
        let mean = Some(&self.mean);
        let variance = Some(&self.variance);
        Ok(x.f_batch_norm(weight, bias, mean, variance, train, self.momentum, self.epsilon, true)?)
    }
}

fn chain(layers: &[Layer], x: Tensor, train: bool) -> Result<Tensor> {
    layers.iter().try_fold(x, |x, layer| layer.forward(x, train))
}

fn drop_samples(x: &Tensor, probability: f64) -> Result<Tensor> {
    let survival = 1.0 - probability;
    let mut mask = Tensor::f_empty([x.size()[0], 1, 1, 1], (x.f_kind()?, x.device()))?;
    Ok(x.f_mul(&mask.f_bernoulli_float_(survival)?.f_div_scalar_(survival)?)?)
}
