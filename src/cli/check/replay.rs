//! Saves the inputs that an implementation failed on, and words the command that replays them.

use std::path::Path;

use super::Args;
use crate::{
    Error, Result,
    check::Passes,
    files,
    gpu::Target,
    op::{Case, Settings},
};

impl Args {
    pub(super) fn save_replay(
        &self,
        case: &Case,
        label: &str,
        settings: &Settings,
        path: Option<&Path>,
    ) -> Result<String> {
        let path = match path {
            Some(path) => path.to_owned(),
            None => {
                let folder = files::cache_directory("failures")?;
                let file = tempfile::Builder::new().prefix("inputs-").suffix(".safetensors").tempfile_in(&folder);
                file.and_then(|file| Ok(file.keep()?.1)).map_err(|cause| Error::file(&folder, cause))?
            }
        };
        case.write(&path)?;

        let cells = &self.cells;
        let modules = &self.modules;
        let emulator = &self.cells.emulator;
        let mut values = modules.code().values;
        values.retain(|(name, _)| case.conditions.values.iter().all(|(own, _)| own != name));
        let values = values.iter().chain(&case.conditions.values);
        let values: Vec<String> = values.map(|(name, value)| format!("{name}={value}")).collect();
        let time_limit = emulator.time_limit;
        let options = [
            ("--inputs", Some(path.display().to_string())),
            ("--kernel", cells.kernel.as_ref().map(|kernel| kernel.display().to_string())),
            ("--reference", modules.reference.as_ref().map(ToString::to_string)),
            ("--module", modules.module.as_ref().map(ToString::to_string)),
            ("--set", (!values.is_empty()).then(|| values.join(","))),
            ("--python", modules.python.as_ref().map(|python| python.display().to_string())),
            // A reference's arguments that are no tensors come from the seed.
            ("--seed", modules.reference.as_ref().map(|_| cells.machine.seed.to_string())),
            ("--config", (!settings.is_empty()).then(|| settings.to_string())),
            ("--device", cells.machine.device.map(|index| index.to_string())),
            ("--arch", emulator.arch.map(|card| format!("sm_{}", card.architecture))),
            ("--time-limit", (time_limit != Target::DEFAULT_TIME_LIMIT).then(|| time_limit.to_string())),
        ];
        let switches = [
            ("forward", self.passes() == Passes::Forward),
            ("backward", self.passes() == Passes::Backward),
            ("--inference", self.inference),
            ("--cuda", cells.machine.cuda),
            ("--tf32", self.dtype.tf32),
            ("--emulate", cells.emulate),
            ("--unchecked", emulator.unchecked),
        ];
        let options = options.into_iter().filter_map(|(flag, value)| Some(format!("{flag} {}", quoted(&value?))));
        let words: Vec<String> =
            options.chain(switches.into_iter().filter(|&(_, is_on)| is_on).map(|(word, _)| word.into())).collect();
        let which = if modules.reference.is_some() { "failing inputs" } else { "smallest failing inputs found" };
        Ok(format!("  The {which} are {label}. Replay them with:\n  lltm-bench check {}", words.join(" ")))
    }
}

/// As one word for a shell, which is not taken for a flag.
fn quoted(text: &str) -> String {
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into() };
    shlex::try_quote(&text).unwrap_or_default().into()
}
