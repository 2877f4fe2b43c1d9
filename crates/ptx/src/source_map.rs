//! Which line of the user's source an instruction came from, by `.file` and `.loc`.

use std::collections::HashMap;

/// Parts of the paths of headers that the user did not write.
const LIBRARY_PATHS: [&str; 12] = [
    "/bin/../",
    "/include/crt/",
    "/include/cccl/",
    "/include/cooperative_groups",
    "/include/cuda_",
    "/include/sm_",
    "/include/device_",
    "/include/c++/",
    "/torch/include/",
    "/triton/language/",
    "/system-include/",
    "__nv_nvrtc_builtin_header",
];

/// A place in the user's source, which a [`SourceMap`] resolves.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Location(usize);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Position {
    pub file: u32,
    pub line: u32,
    pub column: u32,
}

#[derive(Debug)]
struct Frame {
    position: Position,
    caller: Option<Location>,
}

/// A module's `.file` and `.loc` directives.
#[derive(Debug, Default)]
pub struct SourceMap {
    pub(super) files: HashMap<u32, String>,
    frames: Vec<Frame>,
    /// `inlined_at` names a position, and means the last `.loc` that had it.
    latest: HashMap<Position, Location>,
}

impl SourceMap {
    pub(super) fn add(&mut self, position: Position, inlined_at: Option<Position>) -> Location {
        let caller = inlined_at.map(|at| self.latest.get(&at).copied().unwrap_or_else(|| self.add(at, None)));
        let location = Location(self.frames.len());
        self.frames.push(Frame { position, caller });
        self.latest.insert(position, location);
        location
    }

    /// File names and lines, innermost first. Those of libraries are left out, unless there are no others.
    pub fn lines(&self, location: Option<Location>) -> Vec<(&str, u32)> {
        let frame = |location: Option<Location>| Some(&self.frames[location?.0]);
        let mut lines: Vec<(&str, u32)> = std::iter::successors(frame(location), |inner| frame(inner.caller))
            .filter_map(|frame| Some((self.files.get(&frame.position.file)?.as_str(), frame.position.line)))
            .collect();
        let is_own = |(path, _): &(&str, u32)| !LIBRARY_PATHS.iter().any(|part| path.contains(part));
        if lines.iter().any(is_own) {
            lines.retain(is_own);
        }
        lines.into_iter().map(|(path, line)| (path.rsplit('/').next().unwrap_or(path), line)).collect()
    }
}
