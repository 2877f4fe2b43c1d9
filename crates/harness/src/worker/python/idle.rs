//! A Python worker that has started, and has run none of the user's code.

use std::path::PathBuf;

use lltm_system::scratch::ScratchFolder;

use super::{Setup, interpreter::Interpreter, orders::Order};
use crate::{
    Error, Result,
    gpu::{
        Target,
        emulator::Observation,
        known_tools,
        virtual_gpu::{self, Journal, Options},
    },
    interrupt,
    worker::{Prints, Worker, placement},
};

pub struct IdleWorker {
    pub(super) worker: Worker,
    pub(super) folder: ScratchFolder,
    pub(super) fallback_packages: Option<PathBuf>,
}

impl IdleWorker {
    /// It imports PyTorch while this process goes on.
    pub fn importing(setup: &Setup) -> Result<Self> {
        let idle = Self::start(setup)?;
        idle.worker.tell(&Order::Import { fallback_packages: idle.fallback_packages.as_deref() });
        Ok(idle)
    }

    pub(super) fn start(setup: &Setup) -> Result<Self> {
        let folder = ScratchFolder::new("python");
        let folder = folder.map_err(|cause| Error::file(&std::env::temp_dir(), cause))?;
        let Interpreter { mut command, fallback_packages } =
            Interpreter::new(setup.interpreter.as_deref(), folder.path())?;
        if let Some(Target::Emulator { checked, card, .. }) = setup.target {
            let Observation { profiling, skips_blocks, .. } = setup.observation;
            let checked = checked && !skips_blocks;
            let options =
                Options { checked, profiling, skips_blocks, time_limit: setup.launch_limit(), ..Options::default() };
            let settings = virtual_gpu::Settings { card, devices: 1, options, tools: known_tools() };
            virtual_gpu::prepare(&mut command, &settings, folder.path())?;
            Journal::pause_profile(folder.path(), true)?;
        }
        if setup.is_rival {
            placement::fix_layout(&mut command);
        }
        // Ctrl-C must unwind, so that the worker is ended in good order.
        interrupt::watch();
        let mut worker = Worker::start(command, Prints::Shown)
            .map_err(|cause| Error::Unavailable(format!("{cause}; choose a Python with --python")))?;
        let journal = folder.path().to_owned();
        worker.excuse_while(move || Journal::is_setting_up(&journal));
        Ok(Self { worker, folder, fallback_packages })
    }
}
