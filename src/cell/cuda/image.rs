//! What a driver loads for a kernel file.

use std::{borrow::Cow, path::Path};

use super::{Source, source::HEADER};
use crate::{
    Result,
    gpu::{
        self, Target,
        compile::{self, Unit},
    },
};

const SUBSTITUTE_MACRO: &str = "LLTM_EMULATOR";
/// A file with its own copy of the first `lltm.h` leaves `LLTM_ENTRY` to the emulator.
const SUBSTITUTE_PRELUDE: &str = "#define LLTM_EMULATOR 1\n#define LLTM_ENTRY(entry, body, Arguments, threads) \
    extern \"C\" __global__ void __launch_bounds__(threads) entry(const Arguments arguments) { body(arguments); }";

pub struct Image {
    pub bytes: Cow<'static, [u8]>,
    /// It is the file's `LLTM_EMULATOR` branch.
    pub is_substitute: bool,
}

impl Source {
    pub fn unit(&self) -> Unit<'_> {
        Unit {
            path: self.path().unwrap_or(Path::new("built-in.cu")),
            text: &self.text,
            prelude: "",
            headers: &[("lltm.h", HEADER)],
            included: &self.included,
            time_limit: compile::TIME_LIMIT,
        }
    }

    /// Whether the build has compiled it.
    pub fn is_compiled(&self) -> bool {
        self.fatbin.is_some()
    }

    /// Compiles the file, unless the build or the cache has done so.
    pub fn image(&self, target: Target) -> Result<Image> {
        let whole = |bytes| Ok(Image { bytes, is_substitute: false });
        if let Some(fatbin) = self.fatbin {
            return whole(fatbin.into());
        }
        let Target::Emulator { architecture, .. } = target else {
            return whole(self.unit().machine_code(target.architecture()?)?.image.into());
        };
        let (emulator, mut ptx, mut is_substitute) = (gpu::emulator()?, self.unit().ptx(architecture)?, false);
        let may_have_substitute = self.text.contains(SUBSTITUTE_MACRO) || self.included.contains(SUBSTITUTE_MACRO);
        if may_have_substitute && !emulator.supports(&ptx)? {
            let substitute = Unit { prelude: SUBSTITUTE_PRELUDE, ..self.unit() }.ptx(architecture)?;
            is_substitute = emulator.supports(&substitute)?;
            ptx = if is_substitute { substitute } else { ptx };
        }
        Ok(Image { bytes: (ptx + "\0").into_bytes().into(), is_substitute })
    }
}
