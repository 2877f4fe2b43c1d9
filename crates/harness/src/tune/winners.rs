//! Winners in the user's cache: one small file each, so that damage or a second writer costs no other.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::{Key, Subject};
use crate::{Error, Result, files, op::Settings, report::ClockKind};

const VERSION: u32 = 1;
const MOST_BYTES: u64 = 1 << 20;

#[derive(Debug, Serialize, Deserialize)]
pub struct Winner {
    version: u32,
    pub key: Key,
    /// Empty where the default won.
    pub settings: String,
    /// Beside the key's own, the clocks by which these settings did not lose to the default.
    #[serde(default)]
    pub other_clocks: Vec<ClockKind>,
}

/// The compiler is left out, so that a winner from another one is found and called stale.
fn path(key: &Key) -> Result<PathBuf> {
    let Key { device, name, source, threads, dtype, shape, steps, .. } = key;
    let digest = Sha256::digest(serde_json::json!([device, name, source, threads, dtype, shape, steps]).to_string());
    let hash: String = digest.iter().take(12).map(|byte| format!("{byte:02x}")).collect();
    Ok(files::cache_directory("tuned")?.join(format!("{hash}.json")))
}

pub fn store(key: &Key, settings: &Settings, other_clocks: &[ClockKind]) -> Result<()> {
    let winner = Winner {
        version: VERSION,
        key: key.clone(),
        settings: settings.to_string(),
        other_clocks: other_clocks.into(),
    };
    Ok(files::write_atomically(&path(key)?, |file| Ok(serde_json::to_writer_pretty(file, &winner)?))?)
}

pub fn load(key: &Key) -> Result<Option<Winner>> {
    // With no cache, nothing was ever tuned.
    let Some(path) = path(key).ok().filter(|path| path.exists()) else { return Ok(None) };
    let text = files::read_text(&path, MOST_BYTES)?;
    match serde_json::from_str::<Winner>(&text) {
        Ok(winner) if winner.version == VERSION => Ok(Some(winner)),
        Ok(Winner { version, .. }) => Err(Error::file(&path, format!("its version is {version}, not {VERSION}"))),
        Err(cause) => Err(Error::file(&path, format!("damaged: {cause}"))),
    }
}

/// The stored settings, if they are not the defaults. An error says why they cannot be used
/// by the subject's clock. `key` need not name a compiler, since finding that is slow.
pub fn tuned(subject: &impl Subject, key: &Key) -> Result<Option<Settings>> {
    let stored = load(key)?;
    let Some(Winner { key, settings, other_clocks, .. }) = stored.filter(|winner| !winner.settings.is_empty()) else {
        return Ok(None);
    };
    if key.compiler != subject.key()?.compiler {
        return Err(Error::Invalid(format!("they were found with {}", key.compiler)));
    }
    let in_use = subject.clock_kind();
    let found_by = key.clock.unwrap_or_default();
    if found_by != in_use.name() && !other_clocks.contains(&in_use) {
        let in_use = in_use.name();
        return Err(Error::Invalid(format!("they won by the {found_by} clock, and not by --clock {in_use}")));
    }
    settings.parse().map(Some)
}
