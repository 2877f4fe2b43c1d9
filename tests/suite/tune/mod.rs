mod command;
mod engine;
mod faults;
mod logs;
mod subjects;

use std::path::{Path, PathBuf};

use lltm::unstable::tune::{Event, Tried, log};

use crate::support::bench;

/// A tiny shape, with eight backward candidates.
const SMALL_SEARCH: &str = "tune cpp -b 2 -f 3 -s 5 --threads 1 --param BACKWARD_DEPTH_BLOCK=1,2,3,4,5,6,7,8";

/// A folder with a cache of its own, so that stored winners reach no other test.
struct Home(tempfile::TempDir);

impl Home {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    /// The program, run inside the folder.
    fn bench(&self, arguments: &str) -> assert_cmd::Command {
        let mut command = bench(arguments);
        command.env("LLTM_CACHE_DIR", self.path("cache")).current_dir(self.0.path());
        command
    }

    fn winners(&self) -> Vec<PathBuf> {
        self.path("cache/tuned").read_dir().into_iter().flatten().map(|file| file.unwrap().path()).collect()
    }
}

/// One for each line that is about a candidate.
fn candidates(path: &Path) -> Vec<Tried> {
    let events = log::read(path).unwrap().entries.into_iter().map(|entry| entry.event);
    events.filter_map(|event| if let Event::Candidate(tried) = event { Some(tried) } else { None }).collect()
}

fn sorted_settings(tried: &[Tried]) -> Vec<&str> {
    let mut settings: Vec<&str> = tried.iter().map(|tried| &*tried.settings).collect();
    settings.sort();
    settings
}
