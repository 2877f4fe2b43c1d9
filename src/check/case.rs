//! The tensors that an implementation is checked on.

use std::path::Path;

use rand::{RngExt, SeedableRng};
use rand_distr::StandardNormal;
use rand_pcg::Pcg64Mcg;
use tch::{Device, Tensor};

use crate::{
    Error, Result,
    cell::{Dtype, INPUT_NAMES, Problem, Shape},
    memory, tensors,
};

const INCOMING_NAMES: [&str; 2] = ["grad_h", "grad_cell"];

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Values {
    /// Parameters uniform in ±1/√S, and everything else standard normal.
    Normal,
    /// Everything near 1e-6, where an absolute tolerance would pass zeros.
    Tiny,
    /// Gates in the hundreds, beyond the range of exp.
    Huge,
    /// Gates in the tens, where their slopes vanish.
    Saturating,
    /// All zeros but the candidate's bias, with incoming gradients of one.
    Candidate(f64),
}

/// Contiguous CPU tensors that fit together.
pub struct Case {
    pub inputs: [Tensor; 5],
    /// `grad_h` and `grad_cell`; absent for an output that is not used.
    pub incoming: [Option<Tensor>; 2],
    pub shape: Shape,
    pub dtype: Dtype,
}

/// Seeded values that do not touch libtorch's generator, which is shared by the whole process.
pub struct Random(Pcg64Mcg);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(Pcg64Mcg::seed_from_u64(seed))
    }

    pub fn normal(&mut self, sizes: &[usize], scale: f64) -> Result<Tensor> {
        self.fill(sizes, |random| scale * random.sample::<f64, _>(StandardNormal))
    }

    fn uniform(&mut self, sizes: &[usize], bound: f64) -> Result<Tensor> {
        self.fill(sizes, |random| bound * random.random_range(-1.0..1.0))
    }

    fn fill(&mut self, sizes: &[usize], value: impl Fn(&mut Pcg64Mcg) -> f64) -> Result<Tensor> {
        let values: Vec<f64> = (0..sizes.iter().product()).map(|_| value(&mut self.0)).collect();
        Ok(Tensor::f_from_slice(&values)?.f_view(&sizes.iter().map(|&size| size as i64).collect::<Vec<_>>()[..])?)
    }
}

/// Bytes that checking and timing a shape may hold at once: several copies of each tensor, most in f64.
pub fn memory_needed(shape: Shape) -> f64 {
    let [batch, features, state, steps] =
        [shape.batch, shape.features, shape.state, shape.step_count()].map(|size| size as f64);
    let graph_per_step = 30_000.0;
    8.0 * (16.0 * 3.0 * state * (state + features) + steps * batch * (50.0 * state + 20.0 * features))
        + steps * graph_per_step
}

impl Case {
    pub fn generate(shape: Shape, dtype: Dtype, values: Values, seed: u64) -> Result<Self> {
        memory::require(&format!("shape {shape}"), memory_needed(shape), memory::available())?;
        let (data, weight_scale, bias_scale, gradients) = match values {
            Values::Normal => (1.0, 1.0, 1.0, 1.0),
            Values::Tiny => (1e-6, 1.0, 1e-6, 1e-6),
            Values::Huge => (500.0, 1.0, 1.0, 1e6),
            Values::Saturating => (4.0, 8.0, 8.0, 1.0),
            Values::Candidate(_) => (0.0, 0.0, 0.0, 0.0),
        };
        let mut random = Random::new(seed);
        let [input, weights, bias, state, _] = shape.input_sizes();
        let bound = 1.0 / (shape.state as f64).sqrt();
        let inputs = [
            random.normal(&input, data)?,
            random.uniform(&weights, bound * weight_scale)?,
            random.uniform(&bias, bound * bias_scale)?,
            random.normal(&state, data)?,
            random.normal(&state, data)?,
        ];
        let mut incoming = [random.normal(&shape.per_step(shape.state), gradients)?, random.normal(&state, gradients)?];
        if let Values::Candidate(candidate) = values {
            let _ = inputs[2].f_chunk(3, 1)?[2].f_fill_(candidate)?;
            incoming.iter_mut().try_for_each(|gradient| gradient.f_fill_(1.0).map(drop))?;
        }
        let exact = Self { inputs, incoming: incoming.map(Some), shape, dtype };
        exact.map(|tensor| Ok(tensor.f_to_kind(dtype.kind())?))
    }

    /// The user's tensors. Other keys in the file are left alone.
    pub fn read(path: &Path) -> Result<Self> {
        let mut found = tensors::read(path, |name| INPUT_NAMES.contains(&name) || INCOMING_NAMES.contains(&name))?;
        let missing: Vec<&str> = INPUT_NAMES.into_iter().filter(|name| !found.contains_key(*name)).collect();
        if !missing.is_empty() {
            return Err(Error::file(
                path,
                format!("no `{}`; it must hold {}", missing.join("`, `"), INPUT_NAMES.join(", ")),
            ));
        }
        let inputs = INPUT_NAMES.map(|name| found.remove(name).unwrap_or_default());
        let incoming = INCOMING_NAMES.map(|name| found.remove(name));
        let problem = Problem::of(inputs.each_ref()).map_err(|cause| Error::file(path, cause))?;
        problem.require_incoming(incoming.each_ref().map(Option::as_ref)).map_err(|cause| Error::file(path, cause))?;
        Self { inputs, incoming, shape: problem.shape, dtype: problem.dtype }.map(|tensor| Ok(tensor.f_contiguous()?))
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        let incoming =
            INCOMING_NAMES.into_iter().zip(&self.incoming).filter_map(|(name, found)| Some((name, found.as_ref()?)));
        tensors::write(path, &INPUT_NAMES.into_iter().zip(&self.inputs).chain(incoming).collect::<Vec<_>>())
    }

    pub fn map(&self, mut change: impl FnMut(&Tensor) -> Result<Tensor>) -> Result<Self> {
        let [input, weights, bias, old_h, old_cell] = self.inputs.each_ref().map(&mut change);
        let [grad_h, grad_cell] = self.incoming.each_ref().map(|found| found.as_ref().map(&mut change).transpose());
        Ok(Self { inputs: [input?, weights?, bias?, old_h?, old_cell?], incoming: [grad_h?, grad_cell?], ..*self })
    }

    /// Copies that require gradients.
    pub fn leaves(&self, device: Device) -> Result<[Tensor; 5]> {
        let copy =
            |tensor: &Tensor| Ok(tensor.f_to_device_(device, tensor.kind(), false, true)?.f_set_requires_grad(true)?);
        Ok(self.map(copy)?.inputs)
    }

    /// The leading corner of each tensor, and of each block of the parameters.
    pub fn cropped(&self, shape: Shape) -> Result<Self> {
        let (batch, features, state) = (shape.batch as i64, shape.features as i64, shape.state as i64);
        let corner = |tensor: &Tensor, width| {
            let corner = tensor.f_narrow(-2, 0, batch)?.f_narrow(-1, 0, width)?;
            match (corner.dim(), shape.steps) {
                (3, Some(steps)) => corner.f_narrow(0, 0, steps as i64),
                (3, None) => corner.f_select(0, 0),
                _ => Ok(corner),
            }?
            .f_contiguous()
        };
        let gates = |tensor: &Tensor, axis| {
            let blocks = tensor
                .f_chunk(3, axis)?
                .iter()
                .map(|block| block.f_narrow(axis, 0, state))
                .collect::<Result<Vec<_>, _>>()?;
            Tensor::f_cat(&blocks, axis)
        };
        let [input, weights, bias, old_h, old_cell] = &self.inputs;
        let columns = [weights.f_narrow(1, 0, state)?, weights.f_narrow(1, self.shape.state as i64, features)?];
        let weights = gates(&Tensor::f_cat(&columns, 1)?, 0)?;
        let inputs =
            [corner(input, features)?, weights, gates(bias, -1)?, corner(old_h, state)?, corner(old_cell, state)?];
        let [grad_h, grad_cell] =
            self.incoming.each_ref().map(|found| found.as_ref().map(|found| corner(found, state)).transpose());
        Ok(Self { inputs, incoming: [grad_h?, grad_cell?], shape, dtype: self.dtype })
    }
}
