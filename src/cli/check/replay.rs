//! Saves the inputs that an implementation failed on, and words the command that replays them.

use super::Args;
use crate::{
    Error, Result,
    cell::Settings,
    check::{Case, Passes},
    files,
    gpu::Target,
};

impl Args {
    pub(super) fn save_replay(&self, case: &Case, settings: &Settings, is_first: bool) -> Result<String> {
        let path = match self.save_failure.as_ref().filter(|_| is_first) {
            Some(path) => path.clone(),
            None => {
                let folder = files::cache_directory("failures")?;
                let file = tempfile::Builder::new().prefix("inputs-").suffix(".safetensors").tempfile_in(&folder);
                file.and_then(|file| Ok(file.keep()?.1)).map_err(|cause| Error::file(&folder, cause))?
            }
        };
        case.write(&path)?;

        let (cells, emulator, settings) = (&self.cells, &self.cells.emulator, settings.to_string());
        let mut words = vec!["lltm-bench check --inputs".into(), quoted(&path.to_string_lossy())];
        words.extend(cells.kernel.iter().map(|kernel| format!("--kernel {}", quoted(&kernel.to_string_lossy()))));
        words.extend((!settings.is_empty()).then(|| format!("--config {}", quoted(&settings))));
        words.extend(cells.machine.device.map(|index| format!("--device {index}")));
        words.extend(emulator.arch.map(|card| format!("--arch sm_{}", card.architecture)));
        let time_limit = emulator.time_limit;
        words.extend((time_limit != Target::DEFAULT_TIME_LIMIT).then(|| format!("--time-limit {time_limit}")));
        let switches = [
            (self.passes() == Passes::Forward, "forward"),
            (self.passes() == Passes::Backward, "backward"),
            (cells.machine.cuda, "--cuda"),
            (cells.emulate, "--emulate"),
            (emulator.unchecked, "--unchecked"),
        ];
        words.extend(switches.into_iter().filter(|switch| switch.0).map(|switch| switch.1.into()));
        let (shape, dtype, command) = (case.shape, case.dtype, words.join(" "));
        Ok(format!("  The smallest failing inputs found are {shape} {dtype}. Replay them with:\n  {command}"))
    }
}

/// As one word for a shell.
fn quoted(text: &str) -> String {
    let text = if text.starts_with('-') { format!("./{text}") } else { text.into() };
    let is_plain = text.chars().all(|letter| letter.is_ascii_alphanumeric() || "/._-=,".contains(letter));
    if is_plain { text } else { format!("'{}'", text.replace('\'', r"'\''")) }
}
