//! A kernel file: ours or the user's, with its parameters set.

use std::path::{Path, PathBuf};

use super::{
    declarations::Declarations,
    geometry::{Launch, Scope, Variables},
    ladder::Rung,
};
use crate::{
    Error, Result,
    cell::{Dtype, Parameter, PerInput, Settings, Shape},
    files,
    gpu::{Limits, compile::hash},
};

const MOST_SOURCE_BYTES: u64 = 1 << 20;
pub const HEADER: &str = include_str!("../../../kernels/lltm.h");

#[derive(Debug, Clone)]
pub struct Source {
    /// Absent for the built-in kernels.
    pub(super) path: Option<PathBuf>,
    pub(super) text: String,
    pub(super) declarations: Declarations,
    /// As build.rs compiled it, if it had nvcc.
    pub(super) fatbin: Option<&'static [u8]>,
}

impl Source {
    /// The tiled kernels, which stand for all of [`Rung::BUILT_IN`].
    pub fn built_in() -> Self {
        Rung::Tiled.source()
    }

    /// Every file that runs when this one is chosen, with the settings that it has parameters for.
    pub fn files(&self, settings: &Settings) -> Result<Vec<Self>> {
        if self.path.is_some() {
            return Ok(vec![self.with(settings)?]);
        }
        // The persistent file's parameters are those of its own copy of the gates' kernels, which never runs.
        let file = |rung: Rung| if rung == Rung::Persistent { Ok(rung.source()) } else { rung.source().with(settings) };
        Rung::BUILT_IN.into_iter().map(file).collect()
    }

    /// A file that can do a step.
    pub fn read(path: &Path) -> Result<Self> {
        let source = Self::read_any(path)?;
        source.declarations.require_whole().map_err(|cause| Error::file(path, cause)).map(|()| source)
    }

    /// Any CUDA file. Bytes that are not UTF-8 are no obstacle, since a compiler takes them in comments.
    pub fn read_any(path: &Path) -> Result<Self> {
        let bytes = files::read_bytes(path, MOST_SOURCE_BYTES)?;
        if bytes.contains(&0) {
            return Err(Error::file(path, "not UTF-8 text; save it as UTF-8"));
        }
        let text = String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').replace("\r\n", "\n");
        let declarations =
            Declarations::parse(&text).map_err(|cause| Error::Invalid(format!("{}:{cause}", path.display())))?;
        Ok(Self { path: Some(path.into()), text, declarations, fatbin: None })
    }

    /// The user's file.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// What results call it.
    pub fn name(&self) -> String {
        self.path().and_then(Path::file_name).map_or("cuda".into(), |name| name.to_string_lossy().into_owned())
    }

    /// Of its own text. Only a compiler knows what that includes: see [`Unit::fingerprint`].
    ///
    /// [`Unit::fingerprint`]: crate::gpu::compile::Unit::fingerprint
    pub fn hash(&self) -> String {
        let others = if self.path.is_some() { String::new() } else { Rung::BUILT_IN.map(Rung::text).concat() };
        hash(&[&self.text, &others])
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        self.declarations
            .parameters
            .iter()
            .map(|parameter| Parameter::new(&parameter.name, &parameter.values))
            .collect()
    }

    /// The file with the settings that it has parameters for as their defaults, if its conditions then hold.
    pub fn with(&self, settings: &Settings) -> Result<Self> {
        let mut source = self.clone();
        for parameter in self.declarations.parameters.iter().rev() {
            let value = settings.number(&parameter.name, i32::MIN.into()..=i32::MAX.into())?;
            if let Some(value) = value.filter(|&value| value != parameter.values[0]) {
                let lines = "\n".repeat(self.text[parameter.place.clone()].matches('\n').count());
                source.text.replace_range(parameter.place.clone(), &format!(" {value}{lines}"));
                source.fatbin = None;
            }
        }
        source.declarations = Declarations::parse(&source.text).map_err(Error::Invalid)?;
        let values = source.declarations.defaults();
        match source.declarations.conditions.iter().find(|(_, test)| test.evaluate(&values).unwrap_or(0) == 0) {
            Some((text, test)) if test.evaluate(&values).is_none() => {
                Err(Error::Invalid(format!("{}: LLTM_REQUIRE({text}) divides by zero or overflows", self.name())))
            }
            Some((text, _)) => {
                Err(Error::Invalid(format!("{}: the parameters break LLTM_REQUIRE({text})", self.name())))
            }
            None => Ok(source),
        }
    }

    pub fn launches(&self) -> &[Launch] {
        &self.declarations.launches
    }

    pub(super) fn variables(&self, shape: Shape, dtype: Dtype, limits: Limits) -> Variables {
        Variables::new(shape, dtype, PerInput::all(true), limits, &self.declarations.definitions)
    }

    /// Fails if a launch that a step needs has sizes that no GPU takes.
    pub fn require_launchable(&self, step: Shape, dtype: Dtype, limits: Limits) -> Result<()> {
        let variables = self.variables(step, dtype, limits);
        for launch in self.launches().iter().filter(|launch| launch.scope != Scope::Sequence) {
            launch.applies(&variables)?.then(|| launch.config(&variables)).transpose()?;
        }
        Ok(())
    }
}
