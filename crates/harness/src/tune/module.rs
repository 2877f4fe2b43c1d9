//! The user's module as the tuner sees it: any op, whose parameters are its file's module-level values.

use std::{
    fs,
    path::{Path, PathBuf},
    rc::Rc,
};

use super::{Key, Pass, Prepared, Subject};
use crate::{
    Error, Result,
    check::{Passes, Trial},
    gpu::{Target, compile::hash, virtual_gpu::Profile},
    host,
    op::{Case, Dtype, Mode, Op, Parameter, Settings, Value},
    report::ClockKind,
    runner::{AnyOpSuite, Event, Examination, Observer, Policy, require_passed},
    torch,
    worker::python::{Entry, Module, Setup, UserOp},
};

const SOURCE_EXTENSIONS: [&str; 9] = ["py", "cu", "cuh", "cpp", "cc", "c", "h", "hpp", "ptx"];
const MOST_FOLDER_DEPTH: usize = 2;
const MOST_FILES: usize = 10_000;
/// A module's own worker has the time limit, and names the line that hangs.
const SECONDS_FOR_ITS_WORKER: f64 = 1e6;

pub struct TunableModule {
    /// With a reference.
    pub setup: Setup,
    pub module: Entry,
    /// The names that are searched.
    pub names: Vec<String>,
    pub dtype: Option<Dtype>,
    pub clock: ClockKind,
    /// The winner meets no ragged sizes.
    pub has_fixed_shape: bool,
    pub observer: &'static dyn Observer,
}

fn source_files(folder: &Path, depth: usize) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten().take(MOST_FILES);
    let each = entries.filter(|entry| !entry.file_name().to_string_lossy().starts_with('.')).map(|entry| entry.path());
    let is_source =
        |path: &Path| path.extension().is_some_and(|own| SOURCE_EXTENSIONS.iter().any(|known| own == *known));
    let within = |path: PathBuf| match path.is_dir() {
        true if depth > 0 => source_files(&path, depth - 1),
        false if is_source(&path) => vec![path],
        _ => Vec::new(),
    };
    each.flat_map(within).take(MOST_FILES).collect()
}

fn text_of(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn mentions(text: &str, name: &str) -> bool {
    let is_part = |letter: char| letter.is_alphanumeric() || letter == '_';
    text.match_indices(name)
        .any(|(at, _)| !text[..at].ends_with(is_part) && !text[at + name.len()..].starts_with(is_part))
}

/// The file's text, and that of each source file near it that it names, or that those name.
fn with_what_it_names(path: &Path) -> Vec<String> {
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut others = source_files(folder, MOST_FOLDER_DEPTH);
    others.sort();
    let mut texts = vec![text_of(path)];
    let mut read = 0;
    while let Some(text) = texts.get(read).cloned() {
        let is_named = |other: &mut PathBuf| {
            let [stem, extension] =
                [other.file_stem(), other.extension()].map(|part| part.unwrap_or_default().to_string_lossy());
            mentions(&text, &stem) || text.contains(&format!("*.{extension}"))
        };
        texts.extend(others.extract_if(.., is_named).map(|other| text_of(&other)));
        read += 1;
    }
    texts
}

impl TunableModule {
    fn passes(&self) -> Passes {
        if self.setup.is_inference { Passes::Forward } else { Passes::Both }
    }

    fn start(&self, settings: &Settings, op: &dyn Op) -> Result<Module> {
        let mut setup = Setup { is_rival: true, ..self.setup.clone() };
        setup.values.extend(settings.iter().map(|(name, value)| (name.into(), value.to_string())));
        Module::start(&setup, &self.module, op)
    }
}

impl Subject for TunableModule {
    type Candidate = Module;

    fn target(&self) -> Option<Target> {
        self.setup.target
    }

    fn size(&self) -> String {
        let values: Settings =
            self.setup.values.iter().map(|(name, value)| (name.clone(), Value::parse(value))).collect();
        if values.is_empty() { "the reference's sizes".into() } else { values.to_string() }
    }

    fn variables(&self) -> Vec<(String, i64)> {
        self.setup.values.iter().filter_map(|(name, value)| Some((name.clone(), value.parse().ok()?))).collect()
    }

    fn allowance(&self) -> f64 {
        SECONDS_FOR_ITS_WORKER
    }

    fn clock_kind(&self) -> ClockKind {
        self.clock
    }

    fn mode(&self) -> Mode {
        if self.setup.is_inference { Mode::Inference } else { Mode::Direct }
    }

    fn key(&self) -> Result<Key> {
        let device = match self.setup.target {
            None => host::cpu_name(),
            Some(target) => super::device_name(target, self.setup.observation.card),
        };
        let dtype = self.dtype.map_or("as drawn".into(), |dtype| dtype.to_string());
        let interpreter = self.setup.interpreter.clone().or_else(|| std::env::var_os("LLTM_PYTHON").map(Into::into));
        let op = self.setup.reference.as_ref().map(Entry::title).unwrap_or_default();
        let (mode, sizes) = (self.mode().name(), if self.has_fixed_shape { ", fixed shape" } else { "" });
        Ok(Key {
            device,
            name: self.module.title(),
            source: self.source_hash(),
            compiler: format!("{}; op {op}, {mode}{sizes}", interpreter.unwrap_or("python3".into()).display()),
            threads: self.setup.target.is_none().then(|| tch::get_num_threads() as usize),
            dtype: if torch::tf32_is_chosen() { "tf32".into() } else { dtype },
            shape: self.size(),
            steps: None,
            clock: (!self.is_emulated()).then(|| self.clock.name().into()),
        })
    }

    fn source_hash(&self) -> String {
        let entries = self.setup.reference.iter().chain([&self.module]);
        let texts: Vec<String> = entries.flat_map(|entry| with_what_it_names(entry.path.as_ref())).collect();
        hash(&Vec::from_iter(texts.iter().map(String::as_str)))
    }

    fn may_be_edited(&self) -> bool {
        true
    }

    /// It may import or read anything.
    fn has_complete_key(&self) -> bool {
        false
    }

    /// The file's own values are not known here, so each default is `auto`.
    fn settable(&self) -> Vec<Parameter> {
        self.names.iter().map(|name| Parameter::new(name, [Value::Auto])).collect()
    }

    fn validate(&self, name: &str, value: &Value) -> Result<()> {
        let path = Path::new(&self.module.path);
        fs::metadata(path).map_err(|cause| Error::file(path, cause))?;
        let text = value.to_string();
        let is_quoted =
            text.len() > 1 && ['"', '\''].iter().any(|&quote| text.starts_with(quote) && text.ends_with(quote));
        let is_number = text.parse::<f64>().is_ok_and(f64::is_finite);
        if !mentions(&text_of(path), name) {
            Err(Error::file(path, format!("--param: it does not assign `{name}`; the reference's sizes go with --set")))
        } else if self.setup.values.iter().any(|(set, _)| set == name) {
            Err(Error::Invalid(format!("`{name}` is given to both --set and --param")))
        } else if !is_number && !is_quoted && !["True", "False", "None"].contains(&&*text) {
            Err(Error::Invalid(format!(
                "--param {name}={text}: expected a number, True, False, None or a quoted string"
            )))
        } else {
            Ok(())
        }
    }

    fn prepare(&self, _: &Settings, _: Pass, _: Option<u32>) -> Result<Prepared> {
        Ok(Ok(None))
    }

    fn trial(&self, _seed: u64) -> Result<Trial> {
        Rc::new(UserOp::load(&self.setup, self.dtype)?).timing_trial(self.passes())
    }

    fn build(&self, settings: &Settings, trial: &Trial) -> Result<Module> {
        self.start(settings, &*trial.op)
    }

    /// The cases of `check`, since the winner is written in the file.
    fn check_beyond_its_trial(&self, settings: &Settings) -> Result<()> {
        let Self { has_fixed_shape, observer, .. } = *self;
        let op = &Rc::new(UserOp::load(&self.setup, self.dtype)?);
        let module = self.start(settings, &**op)?;
        let policy = Policy { stops_at_first_failure: true, may_refuse_f64: self.dtype.is_none(), ..Policy::default() };
        let mut listener = |event: Event| match event {
            Event::Failed { label, fault, .. } => Err(Error::Failed(format!("at {label}: {}", fault.message))),
            _ => Ok(()),
        };
        let mut examination = Examination::new(policy, &mut listener);
        examination.enter(self.module.title(), &module, Settings::default());
        let suite = AnyOpSuite { op, passes: self.passes(), seed: self.setup.seed, has_fixed_shape, observer };
        suite.put(&mut examination)?;
        require_passed(&examination.verdicts())
    }

    /// Of both passes, since autograd runs them together.
    fn count(&self, module: &Module, case: &Case, _: Pass) -> Result<Profile> {
        module.count(case)
    }
}
