//! Any op, as the user's reference describes it.

use std::{fmt, path::Path, rc::Rc};

use tch::{Kind, Tensor};

use super::{Module, Setup, sample::draw, session::Session};
use crate::{
    Error, Result,
    check::{largest_finite, solve_by_perturbation, values},
    memory,
    op::{
        Attempt, Call, Case, Defect, Dtype, Fault, Input, NamedTensors, Op, Random, Role, Signature, Solution, Stop,
        kind_name,
    },
    report::summary::BASELINE,
    tensors,
};

/// Two cases and their answers are kept, and the reference is run on several f64 copies in two processes.
const BYTES_PER_ELEMENT: f64 = 160.0;
const TINY: f64 = 1e-6;
/// Far enough past 88 that `exp` overflows f32 for most values.
const LARGE: f64 = 500.0;
/// f16 holds only 6e-5 to 65504 at full precision.
const TINY_IN_F16: f64 = 1e-2;
const LARGE_IN_F16: f64 = 20.0;
/// Two runs of a reference in f64 that differ by more than this have not only summed in another order.
const REPEATABILITY: f64 = 1e-10;

/// A change to the inputs that the reference draws.
#[derive(Debug, Clone, PartialEq)]
pub enum Variation {
    None,
    /// `torch.rand` is never negative, and ReLU then cannot be told from doing nothing.
    MixedSigns,
    Tiny,
    Large,
    /// Only this output has an incoming gradient.
    OnlyUsed(String),
}

impl fmt::Display for Variation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::MixedSigns => out.write_str(", mixed signs"),
            Self::Tiny => out.write_str(", tiny values"),
            Self::Large => out.write_str(", large values"),
            Self::OnlyUsed(output) => write!(out, ", only {output} used"),
        }
    }
}

pub struct UserOp {
    title: String,
    /// On the CPU.
    reference: Module,
    signature: Signature,
    /// In place of the dtypes that the reference draws.
    dtype: Option<Dtype>,
}

impl UserOp {
    pub fn load(setup: &Setup, dtype: Option<Dtype>) -> Result<Self> {
        let entry = setup.reference.as_ref().ok_or_else(|| Error::Invalid("there is no reference".into()))?;
        let session = Session::start(setup, None, None).map_err(blame_reference)?;
        if let Err(cause) =
            memory::require(&entry.path, session.loaded.elements * BYTES_PER_ELEMENT, memory::available())
        {
            let sizes = session.loaded.sizes.iter().filter(|(_, sizes)| sizes.len() == 1);
            let sizes: Vec<String> = sizes.map(|(name, sizes)| format!("{name}={}", sizes[0])).collect();
            let now = if sizes.is_empty() { String::new() } else { format!(". They are {}", sizes.join(",")) };
            return Err(Error::Invalid(format!("{cause}; choose smaller sizes with --set NAME=VALUE,...{now}")));
        }
        session.construct().map_err(blame_reference)?;
        let (signature, _) = draw(&session, setup.seed).map_err(|stop| blame_reference(stop.into()))?;
        Ok(Self {
            title: entry.title(),
            reference: Module::in_session(Rc::new(session), BASELINE, None),
            signature,
            dtype,
        })
    }

    /// The reference as an implementation to time, where the module runs.
    pub fn baseline(&self) -> Module {
        let session = self.reference.session.clone();
        let target = session.setup.target;
        Module::in_session(session, BASELINE, target).of(self)
    }

    pub fn variations(&self) -> Vec<Variation> {
        let used = self.signature.outputs.iter().filter(|output| output.incoming.is_some());
        let alone: Vec<Variation> = used.map(|output| Variation::OnlyUsed(output.name.clone())).collect();
        let has_several = alone.len() > 1;
        let values = [Variation::None, Variation::MixedSigns, Variation::Tiny, Variation::Large];
        values.into_iter().chain(alone.into_iter().filter(|_| has_several)).collect()
    }

    pub fn case(&self, variation: &Variation, seed: u64) -> Result<Case> {
        let (_, mut case) = draw(&self.reference.session, seed).map_err(|stop| blame_reference(stop.into()))?;
        if let Some(dtype) = self.dtype {
            case = case.to_kind(dtype.kind())?;
        }
        if let Variation::OnlyUsed(used) = variation {
            let output = self.signature.outputs.iter().find(|output| output.name == *used);
            case.incoming.retain(|name| output.is_some_and(|output| output.incoming.as_deref() == Some(name)));
        }
        let (tiny, large) = if case.kind() == Kind::Half { (TINY_IN_F16, LARGE_IN_F16) } else { (TINY, LARGE) };
        let mut random = Random::new(!seed);
        case.map(|name, tensor| {
            let is_data = self.signature.role(name) == Some(Role::Argument) && holds_fractions(tensor)?;
            Ok(match variation {
                Variation::MixedSigns if is_data => {
                    tensor.f_mul(&random.signs_like(tensor)?.f_to_kind(tensor.kind())?)?
                }
                Variation::Tiny if is_data || self.signature.role(name).is_none() => tensor.f_mul_scalar(tiny)?,
                Variation::Large if is_data => tensor.f_mul_scalar(large)?,
                _ => tensor.shallow_clone(),
            })
        })
    }

    /// The tensors in the file, with those of the usual case for any that it lacks.
    pub fn read(&self, path: &Path) -> Result<Case> {
        let mut usual = self.case(&Variation::None, self.reference.session.setup.seed)?;
        let names: Vec<String> = usual.tensors().map(|(name, _)| name.into()).collect();
        let file = tensors::select(path, |name| names.iter().any(|known| known == name))?;
        let found = &file.tensors;
        let is_missing = |input: &&Input| input.role == Role::Argument && !found.contains_key(&input.name);
        if let Some(input) = self.signature.inputs.iter().find(is_missing) {
            return Err(Error::file(
                path,
                format!("no `{}`; it may hold {}, and {}", input.name, names.join(", "), file.inventory()),
            ));
        }
        if found.values().filter(|tensor| tensor.is_floating_point()).all(|tensor| tensor.kind() == Kind::Double) {
            usual = usual.to_kind(Kind::Double)?;
        }
        if usual.incoming.iter().any(|(name, _)| found.contains_key(name)) {
            usual.incoming.retain(|name| found.contains_key(name));
        }
        usual.map(|name, like| match found.get(name) {
            None => Ok(like.shallow_clone()),
            Some(tensor) if tensor.size() == like.size() && tensor.kind() == like.kind() => Ok(tensor.f_contiguous()?),
            Some(tensor) => {
                let [given, wanted] = [tensor, like].map(|one| format!("{} {:?}", kind_name(one.kind()), one.size()));
                Err(Error::file(path, format!("`{name}` is {given}, and the reference's is {wanted}; see --set")))
            }
        })
    }

    fn answers(&self, case: &Case, seed: u64) -> Attempt<NamedTensors> {
        self.reference.call_with_seed(&Call::through_autograd(case, &self.signature.differentiable()), seed)
    }

    fn try_to_solve(&self, case: &Case) -> Attempt<Solution> {
        let (seed, in_f64) = (self.reference.session.setup.seed, case.to_kind(Kind::Double)?);
        let again = self.answers(&in_f64, seed.wrapping_add(1))?;
        let solution = solve_by_perturbation(&self.signature, case, |case| self.answers(case, seed))?;
        let Solution::Answers(answers) = &solution else { return Ok(solution) };
        for answer in answers {
            let (first, second) = (values(&answer.values)?, again.get(&answer.name).map(values).transpose()?);
            let gaps = first.iter().zip(second.iter().flatten()).map(|(first, second)| first - second);
            if largest_finite(gaps) > answer.tolerance.min(REPEATABILITY * largest_finite(first.iter().copied())) {
                let remedy = "for dropout, call self.eval() in its __init__";
                let reason = format!("the reference is random: two runs give different `{}` ({remedy})", answer.name);
                return Ok(Solution::NotJudged(reason));
            }
        }
        Ok(solution)
    }
}

/// Floating-point tensors of whole numbers may be labels or masks.
fn holds_fractions(tensor: &Tensor) -> Result<bool> {
    Ok(tensor.is_floating_point() && !tensor.f_equal(&tensor.f_round()?)?)
}

/// What goes wrong in the reference is a bad file, and no failed check.
fn blame_reference(error: Error) -> Error {
    if let Error::Failed(cause) = error { Error::Invalid(format!("the reference fails: {cause}")) } else { error }
}

impl Op for UserOp {
    fn name(&self) -> String {
        format!("op {}", self.title)
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn solve(&self, case: &Case) -> Result<Solution> {
        match self.try_to_solve(case) {
            Err(Stop::Fault(Fault { defect: Defect::Exception { .. }, message })) => {
                let cause = message.lines().next().unwrap_or_default();
                Ok(Solution::NotJudged(format!("the reference raises, on these values or in f64: {cause}")))
            }
            other => other.map_err(|stop| blame_reference(stop.into())),
        }
    }

    /// A fresh draw stays in the op's domain. Where it has other shapes, the fractions are scaled.
    fn other_values(&self, case: &Case) -> Result<Case> {
        let fresh = self.case(&Variation::None, self.reference.session.setup.seed.wrapping_add(1))?;
        let twin = |name: &str, tensor: &Tensor| {
            let (_, twin) = fresh.tensors().find(|(other, twin)| *other == name && twin.size() == tensor.size())?;
            Some(twin.shallow_clone())
        };
        let fits = case.tensors().all(|(name, tensor)| twin(name, tensor).is_some());
        case.map(|name, tensor| match twin(name, tensor).filter(|_| fits) {
            Some(twin) => Ok(twin.f_to_kind(tensor.kind())?),
            None if holds_fractions(tensor)? => Ok(tensor.f_mul_scalar(0.75)?),
            None => Ok(tensor.shallow_clone()),
        })
    }
}
