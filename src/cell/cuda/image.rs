//! What a driver loads for a kernel file.

use std::{borrow::Cow, path::Path};

use super::{Source, source::HEADER};
use crate::{
    Result,
    gpu::{
        Target,
        compile::{self, MachineCode, Ptx, Unit},
    },
};

pub struct Image {
    pub bytes: Cow<'static, [u8]>,
    /// The same as text, if it is PTX.
    pub ptx: Option<String>,
    /// Absent if the build has compiled it.
    pub fingerprint: Option<String>,
}

impl Source {
    pub fn unit(&self) -> Unit<'_> {
        Unit {
            path: self.path().unwrap_or(Path::new("built-in.cu")),
            text: &self.text,
            headers: &[("lltm.h", HEADER)],
            time_limit: compile::TIME_LIMIT,
        }
    }

    /// Whether the build has compiled it.
    pub fn is_compiled(&self) -> bool {
        self.fatbin.is_some()
    }

    /// Compiles the file, unless the build or the cache has done so.
    pub fn image(&self, target: Target) -> Result<Image> {
        if let Some(fatbin) = self.fatbin {
            return Ok(Image { bytes: fatbin.into(), ptx: None, fingerprint: None });
        }
        let Target::Emulator { card, .. } = target else {
            let MachineCode { image, fingerprint, .. } = self.unit().machine_code(target.architecture()?)?;
            return Ok(Image { bytes: image.into(), ptx: None, fingerprint: Some(fingerprint) });
        };
        let Ptx { text, fingerprint } = self.unit().ptx(card.architecture)?;
        let bytes = [text.as_bytes(), b"\0"].concat().into();
        Ok(Image { bytes, ptx: Some(text), fingerprint: Some(fingerprint) })
    }
}
