//! What a result says about the implementation that it is for.

use super::Settings;

#[derive(Debug, Clone, Default)]
pub struct Identity {
    /// `py`, `cpp`, `cuda`, or the name of the user's file.
    pub name: String,
    /// It runs on the emulator or on the virtual GPU.
    pub emulated: bool,
    pub instruction_set: Option<&'static str>,
    pub kernel_hash: Option<String>,
    pub settings: Settings,
}
