//! A kernel file: ours or the user's, with its parameters set.

use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

use super::{
    declarations::Declarations,
    geometry::{Launch, variables},
};
use crate::{
    Error, Result,
    cell::{Dtype, Parameter, PerInput, Settings, Shape},
    files,
    gpu::{LaunchConfig, compile::hash},
};

const MOST_SOURCE_BYTES: u64 = 1 << 20;
pub const HEADER: &str = include_str!("../../../kernels/lltm.h");

macro_rules! built_in {
    ($name:literal) => {{
        static FATBIN: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/", $name, ".fatbin"));
        let text = include_str!(concat!("../../../kernels/", $name, ".cu"))
            .replace("#include \"gates.cuh\"\n", include_str!("../../../kernels/gates.cuh"));
        let declarations = Declarations::parse(&text).expect("the built-in kernels are declared rightly");
        let fatbin = (!FATBIN.is_empty()).then_some(FATBIN);
        Source { path: None, text, included: String::new(), declarations, fatbin }
    }};
}

#[derive(Debug, Clone)]
pub struct Source {
    /// Absent for the built-in kernels.
    pub(super) path: Option<PathBuf>,
    pub(super) text: String,
    /// The text of the user's own headers, which only the hash needs.
    pub(super) included: String,
    pub(super) declarations: Declarations,
    /// As build.rs compiled it, if it had nvcc.
    pub(super) fatbin: Option<&'static [u8]>,
}

impl Source {
    pub fn built_in() -> Self {
        built_in!("fused")
    }

    /// The kernels of the library plan.
    pub fn pointwise() -> Self {
        built_in!("pointwise")
    }

    /// The built-in kernels as one file that needs no other.
    pub fn starter() -> String {
        let header = format!("\n{HEADER}\n// The contract ends here. The rest is yours to change.\n");
        Self::built_in().text.replacen("#include \"lltm.h\"\n", &header, 1)
    }

    /// A file that has both passes.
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
        let included = included_text(path, &text, &mut BTreeSet::new());
        Ok(Self { path: Some(path.into()), text, included, declarations, fatbin: None })
    }

    /// The user's file.
    pub fn path(&self) -> Option<&Path> {
        self.path.as_deref()
    }

    /// What results call it.
    pub fn name(&self) -> String {
        self.path().and_then(Path::file_name).map_or("cuda".into(), |name| name.to_string_lossy().into_owned())
    }

    /// Changes when the file or a header beside it does.
    pub fn hash(&self) -> String {
        hash(&[&self.text, &self.included])
    }

    pub fn parameters(&self) -> Vec<Parameter> {
        self.declarations.constants.iter().map(|constant| Parameter::new(&constant.name, &constant.values)).collect()
    }

    /// The file with the settings that it has parameters for as their defaults, if its conditions then hold.
    pub fn with(&self, settings: &Settings) -> Result<Self> {
        let mut source = self.clone();
        for constant in self.declarations.constants.iter().rev() {
            let value = settings.number(&constant.name, i32::MIN.into()..=i32::MAX.into())?;
            if let Some(value) = value.filter(|&value| value != constant.values[0]) {
                let lines = "\n".repeat(self.text[constant.place.clone()].matches('\n').count());
                source.text.replace_range(constant.place.clone(), &format!(" {value}{lines}"));
                source.fatbin = None;
            }
        }
        source.declarations = Declarations::parse(&source.text).map_err(Error::Invalid)?;
        let values = source.declarations.defaults();
        match source.declarations.conditions.iter().find(|(_, test)| test.evaluate(&values).unwrap_or(0) == 0) {
            Some((text, _)) => {
                Err(Error::Invalid(format!("{}: the parameters break LLTM_REQUIRE({text})", self.name())))
            }
            None => Ok(source),
        }
    }

    /// The forward launches, and then the backward ones.
    pub fn launches(&self) -> impl Iterator<Item = &Launch> {
        self.declarations.forward.iter().chain(&self.declarations.backward)
    }

    /// The sizes of each of [`launches`](Self::launches) with every gradient wanted, or why one cannot launch.
    pub fn configs(&self, shape: Shape, dtype: Dtype) -> Result<Vec<LaunchConfig>> {
        let variables = variables(shape, dtype, PerInput::all(true), &self.declarations.defaults());
        self.launches().map(|launch| launch.config(&variables)).collect()
    }
}

/// The text of every file that `#include "..."` reaches from this one.
fn included_text(path: &Path, text: &str, seen: &mut BTreeSet<PathBuf>) -> String {
    let names =
        text.lines().filter_map(|line| line.trim_start().strip_prefix('#')?.trim_start().strip_prefix("include"));
    let mut found = String::new();
    for name in names.filter_map(|rest| rest.split(['"', '<', '>']).nth(1)) {
        // The compiler reports a header that is missing.
        let Ok(header) = path.parent().unwrap_or(path).join(name).canonicalize() else { continue };
        if let Some(bytes) =
            (header.is_file() && seen.insert(header.clone())).then(|| std::fs::read(&header).ok()).flatten()
        {
            let text = String::from_utf8_lossy(&bytes);
            found = found + &text + &included_text(&header, &text, seen);
        }
    }
    found
}
