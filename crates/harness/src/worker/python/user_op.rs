//! Any op, as the user's reference describes it.

use std::{cell::RefCell, path::Path, rc::Rc};

use tch::Kind;

use super::{
    Module, Setup, Variation,
    orders::{Description, Order, Randomness, Values},
    sample::draw,
    session::Session,
};
use crate::{
    Error, Result,
    check::{Passes, Rigour, Trial, solve_by_perturbation},
    gpu::Target,
    memory,
    op::{
        Attempt, Call, Case, Conditions, Defect, Dtype, Fault, Implementation, Input, NamedTensors, Op, Output, Random,
        Role, Signature, Solution, Stop, holds_fractions, kind_name,
    },
    report::summary::BASELINE,
    tensors,
};

/// Several cases and their answers are kept, and the reference is run on several f64 copies in two processes.
const BYTES_PER_ELEMENT: f64 = 200.0;
/// Beyond this, each further case would add seconds to a timing, and its answers would not fit beside the others.
const MOST_ELEMENTS_FOR_ALL_VALUES: f64 = 4e6;

pub struct UserOp {
    title: String,
    /// On the CPU.
    reference: Module,
    /// On the card that the module runs on, if there is one. A card's kernels have other errors than the CPU's.
    on_card: Option<Module>,
    signature: Signature,
    randomness: Randomness,
    /// It sorts or selects, and PyTorch does not say which of two equal values comes first.
    breaks_ties_freely: bool,
    /// In place of the dtypes that the reference draws.
    dtype: Option<Dtype>,
    /// The sizes that were made smaller, so that a check is affordable.
    shrunk: Values,
    /// Most variations start from one draw.
    last_draw: RefCell<Option<(u64, Case)>>,
}

impl UserOp {
    pub fn load(setup: &Setup, dtype: Option<Dtype>) -> Result<Self> {
        let entry = setup.reference.as_ref().ok_or_else(|| Error::Invalid("there is no reference".into()))?;
        let mut session = Session::start(setup, None, None).map_err(blame_reference)?;
        let shrunk = session.fit(memory::available() / BYTES_PER_ELEMENT).map_err(blame_reference)?;
        require_memory(&entry.path, &session, !shrunk.is_empty())?;
        session.construct().map_err(blame_reference)?;
        let description: Description = session.study(&Order::Describe { seed: setup.seed }).map_err(blame_reference)?;
        let signature = signature_of(&description);
        let session = Rc::new(session);
        let on = |target| Module::in_session(session.clone(), BASELINE, target, &signature);
        Ok(Self {
            title: entry.title(),
            reference: on(None),
            on_card: matches!(setup.target, Some(Target::Gpu(_))).then(|| on(setup.target)),
            randomness: description.randomness,
            breaks_ties_freely: description.breaks_ties_freely,
            signature,
            dtype,
            shrunk,
            last_draw: RefCell::default(),
        })
    }

    fn setup(&self) -> &Setup {
        &self.reference.session.setup
    }

    /// As `--set` gives them. It is empty unless [`Setup::may_shrink`] let it shrink sizes, and it had to.
    pub fn shrunk(&self) -> &[(String, String)] {
        &self.shrunk
    }

    /// Whether only eval mode can be judged, though training was asked for.
    pub fn is_random_in_training(&self) -> bool {
        self.randomness == Randomness::InTraining
    }

    fn is_always_eval(&self) -> bool {
        self.setup().is_inference || self.is_random_in_training()
    }

    /// The reference as an implementation to time, where the module runs.
    pub fn baseline(&self) -> Module {
        Module::in_session(self.reference.session.clone(), BASELINE, self.setup().target, &self.signature)
    }

    /// Each that changes something, at the usual sizes.
    pub fn variations(&self) -> Result<Vec<Variation>> {
        use Variation::{AllNegative, AllPositive, Large, MixedSigns, NearOne, Ties, Tiny, Zeros};
        let usual = self.case(&Variation::None, self.setup().seed)?;
        let mut variations = vec![Variation::None];
        for variation in [MixedSigns, AllNegative, AllPositive, NearOne, Ties, Zeros, Tiny, Large] {
            let mut changes = variation == Tiny;
            for (name, tensor) in usual.inputs.iter() {
                changes |= self.is_data(name, tensor)? && !variation.is_met_by(tensor)?;
            }
            variations.extend((changes && (!variation.has_ties() || self.can_judge_ties())).then_some(variation));
        }
        variations.extend((!self.is_always_eval()).then_some(Variation::Eval));
        let used: Vec<&Output> = self.signature.outputs.iter().filter(|output| output.incoming.is_some()).collect();
        let alone = used.iter().filter(|_| used.len() > 1);
        variations.extend(alone.map(|output| Variation::OnlyUsed(output.name.clone())));
        Ok(variations)
    }

    /// An index that is returned may be that of any of the equal values.
    pub fn can_judge_ties(&self) -> bool {
        !self.breaks_ties_freely || self.signature.outputs.len() == 1
    }

    /// What can be judged of `passes`. Nothing says which of the equal values gets a sort's gradient, or what a
    /// ReLU's is at zero.
    pub fn passes_for(&self, variation: &Variation, passes: Passes) -> Passes {
        let is_open = *variation == Variation::Zeros || (*variation == Variation::Ties && self.breaks_ties_freely);
        if is_open { Passes::Forward } else { passes }
    }

    /// Statistics that training updates must be read anew in eval mode too.
    pub fn rigour_for(&self, variation: &Variation) -> Rigour {
        match variation {
            Variation::None => Rigour::Full,
            Variation::Eval if self.signature.inputs.iter().any(|input| input.role == Role::State) => Rigour::Timing,
            _ => Rigour::Once,
        }
    }

    /// The usual case, with the other values that a shortcut for speed would get wrong.
    pub fn timing_trial(self: &Rc<Self>, passes: Passes) -> Result<Trial> {
        use Variation::{AllNegative, AllPositive, Large, MixedSigns, NearOne, Tiny};
        let seed = self.setup().seed;
        let mut trial = Trial::new(self.clone(), self.case(&Variation::None, seed)?, Rigour::Timing, passes)?;
        let is_small = self.reference.session.loaded.elements <= MOST_ELEMENTS_FOR_ALL_VALUES;
        for variation in self.variations()? {
            if variation == MixedSigns
                || (is_small && matches!(variation, AllNegative | AllPositive | NearOne | Tiny | Large))
            {
                trial.add_variation(format!("the reference's own case{variation}"), self.case(&variation, seed)?)?;
            }
        }
        Ok(trial)
    }

    /// Other sizes that the reference accepts: first all of them changed, and then each alone.
    pub fn ragged(&self) -> Result<Vec<Variation>> {
        let choices: Vec<Values> = self.reference.session.study(&Order::Ragged {}).map_err(blame_reference)?;
        Ok(choices.into_iter().map(Variation::Ragged).collect())
    }

    fn is_data(&self, name: &str, tensor: &tch::Tensor) -> Result<bool> {
        Ok(self.signature.role(name) == Some(Role::Argument) && holds_fractions(tensor)?)
    }

    pub fn case(&self, variation: &Variation, seed: u64) -> Result<Case> {
        let mut values = self.shrunk.clone();
        if let Variation::Ragged(ragged) = variation {
            values.retain(|(name, _)| ragged.iter().all(|(other, _)| other != name));
            values.extend(ragged.iter().cloned());
        }
        let is_eval = self.is_always_eval() || *variation == Variation::Eval;
        let mut case = self.draw(seed, Conditions { is_eval, values })?;
        if let Variation::OnlyUsed(used) = variation {
            let output = self.signature.outputs.iter().find(|output| output.name == *used);
            case.incoming.retain(|name| output.is_some_and(|output| output.incoming.as_deref() == Some(name)));
        }
        self.vary(&case, variation, seed)
    }

    fn vary(&self, case: &Case, variation: &Variation, seed: u64) -> Result<Case> {
        let mut random = Random::new(!seed);
        case.map(|name, tensor| match self.signature.role(name) {
            None => variation.of_incoming(tensor, case.kind()),
            Some(_) if self.is_data(name, tensor)? => variation.of_data(tensor, case.kind(), &mut random),
            Some(_) => Ok(tensor.shallow_clone()),
        })
    }

    fn draw(&self, seed: u64, conditions: Conditions) -> Result<Case> {
        let mut last = self.last_draw.borrow_mut();
        if let Some((_, case)) = last.as_ref().filter(|(own, case)| *own == seed && case.conditions == conditions) {
            return Ok(case.shallow_clone());
        }
        let case = draw(&self.reference.session, &self.signature, seed, conditions).map_err(blame_reference)?;
        let case = self.dtype.map_or(Ok(case.shallow_clone()), |dtype| case.to_kind(dtype.kind()))?;
        Ok(last.insert((seed, case)).1.shallow_clone())
    }

    /// The tensors in the file, with those of the usual case for any that it lacks.
    pub fn read(&self, path: &Path) -> Result<Case> {
        let is_eval = !tensors::select(path, |name| name == Case::EVAL_KEY)?.tensors.is_empty();
        let mut usual = self.case(&if is_eval { Variation::Eval } else { Variation::None }, self.setup().seed)?;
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

    fn answers(&self, case: &Case, rounding: Option<Kind>) -> Attempt<NamedTensors> {
        self.reference.call_rounding(&Call::through_autograd(case, &self.signature.differentiable()), rounding)
    }
}

fn require_memory(path: &str, session: &Session, has_shrunk: bool) -> Result<()> {
    let Err(cause) = memory::require(path, session.loaded.elements * BYTES_PER_ELEMENT, memory::available()) else {
        return Ok(());
    };
    let sizes = session.loaded.sizes.iter().filter(|(_, sizes)| sizes.len() == 1);
    let sizes: Vec<String> = sizes.map(|(name, sizes)| format!("{name}={}", sizes[0])).collect();
    let now = if sizes.is_empty() { String::new() } else { format!(". They are {}", sizes.join(",")) };
    let remedy = match has_shrunk {
        true => "that is after shrinking, and the rest does not depend on its module-level sizes",
        false => "choose smaller sizes with --set NAME=VALUE,...",
    };
    Err(Error::Invalid(format!("{cause}; {remedy}{now}")))
}

fn signature_of(description: &Description) -> Signature {
    let output = |name: &String| {
        let incoming = description.differentiable_outputs.contains(name).then(|| format!("grad_{name}"));
        Output { name: name.clone(), incoming }
    };
    Signature { inputs: description.inputs.clone(), outputs: description.outputs.iter().map(output).collect() }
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

    fn label(&self, case: &Case) -> String {
        format!("{} {}", case.dimensions.named(), kind_name(case.kind())).trim_start().into()
    }

    fn solve(&self, case: &Case) -> Result<Solution> {
        if self.randomness == Randomness::Always {
            let reason = "the reference is random, in eval mode too; pass what it draws as an argument";
            return Ok(Solution::NotJudged(reason.into()));
        }
        match solve_by_perturbation(&self.signature, case, |case, rounding| self.answers(case, rounding)) {
            Err(Stop::Fault(Fault { defect: Defect::Exception { .. }, message })) => {
                let cause = message.lines().next().unwrap_or_default();
                Ok(Solution::NotJudged(format!("the reference raises, on these values or in f64: {cause}")))
            }
            other => other.map_err(|stop| blame_reference(stop.into())),
        }
    }

    /// A fresh draw stays in the op's domain. Where it has other shapes, the fractions are scaled.
    fn other_values(&self, case: &Case) -> Result<Case> {
        let fresh = self.draw(self.setup().seed.wrapping_add(1), case.conditions.clone())?;
        let twin = |name: &str, tensor: &tch::Tensor| {
            let (_, twin) = fresh.tensors().find(|(other, twin)| *other == name && twin.size() == tensor.size())?;
            Some(twin.shallow_clone())
        };
        let fits = case.tensors().all(|(name, tensor)| twin(name, tensor).is_some());
        let is_fixed = |name: &str| self.setup().is_inference && self.signature.role(name) != Some(Role::Argument);
        case.map(|name, tensor| match twin(name, tensor).filter(|_| fits) {
            _ if is_fixed(name) => Ok(tensor.shallow_clone()),
            Some(twin) => Ok(twin.f_to_kind(tensor.kind())?),
            None if holds_fractions(tensor)? => Ok(tensor.f_mul_scalar(0.75)?),
            None => Ok(tensor.shallow_clone()),
        })
    }

    fn clearer_values(&self, case: &Case) -> Result<Vec<(String, Case)>> {
        let seed = self.setup().seed;
        let usual = self.draw(seed, case.conditions.clone())?;
        let usual = if case.kind() == Kind::Double { usual.to_kind(Kind::Double)? } else { usual };
        let varied = |variation: Variation| {
            Ok((format!("the reference's own case{variation}"), self.vary(&usual, &variation, seed)?))
        };
        [Variation::NearOne, Variation::MixedSigns, Variation::None, Variation::Tiny].into_iter().map(varied).collect()
    }

    fn own_implementation(&self) -> Option<&dyn Implementation> {
        Some(self.on_card.as_ref().unwrap_or(&self.reference))
    }
}
