//! A kernel that is ready to run.

use std::{ops::Range, sync::Arc};

use crate::{
    Fault, Launch, Memory, Outcome,
    checks::Access,
    execute::{self, Program},
    module::{Image, demangled},
    ptx::Function,
};

/// A kernel and the functions that it calls, decoded.
pub struct Kernel {
    pub(crate) image: Arc<Image>,
    pub(crate) program: Program,
    function: usize,
    name: String,
}

impl Kernel {
    pub(crate) fn link(image: Arc<Image>, function: usize) -> Result<Self, Fault> {
        let program = execute::link(&image, function)?;
        let name = demangled(&image.unit.functions[function].name);
        Ok(Self { image, program, function, name })
    }

    fn declaration(&self) -> &Function {
        &self.image.unit.functions[self.function]
    }

    /// As the PTX has it.
    pub fn mangled_name(&self) -> &str {
        &self.declaration().name
    }

    /// For a report: a long name is cut.
    pub fn short_name(&self) -> String {
        const MOST_CHARACTERS: usize = 80;
        let mut name = self.name.clone();
        // Template arguments go first, the innermost before the rest.
        for depth in (0..3).rev() {
            if name.chars().count() > MOST_CHARACTERS {
                name = without_arguments_below(&name, depth);
            }
        }
        let excess = name.chars().count().saturating_sub(MOST_CHARACTERS);
        if excess == 0 { name } else { format!("...{}", name.chars().skip(excess).collect::<String>()) }
    }

    /// Demangled.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where each parameter lies in [`Launch::parameters`].
    pub fn parameters(&self) -> &[Range<usize>] {
        &self.program.parameters
    }

    /// The size of [`Launch::parameters`].
    pub fn parameter_bytes(&self) -> usize {
        self.parameters().last().map_or(0, |last| last.end)
    }

    /// The size of its `__shared__` arrays.
    pub fn static_shared_bytes(&self) -> u32 {
        self.program.static_shared_bytes
    }

    /// Whether it has a volatile or atomic load of global memory, with which it could wait for a flag.
    pub fn may_poll(&self) -> bool {
        self.program
            .sites
            .iter()
            .any(|site| site.scope.is_some() && site.access == Access::Read && site.may_be_global())
    }

    /// Whether a launch that may start early can do so before this one's blocks have ended.
    pub fn lets_next_kernel_start(&self) -> bool {
        self.program.lets_next_kernel_start
    }

    /// For one thread, without recursion.
    pub fn local_bytes(&self) -> u32 {
        self.program.routines.iter().map(|routine| routine.frame_bytes).sum()
    }

    /// The threads in a block that its launch bounds allow.
    pub fn most_threads(&self) -> Option<u32> {
        self.declaration().most_threads.map(|sizes| sizes.into_iter().fold(1, u32::saturating_mul))
    }

    /// The only shape of block that it takes, if it declares one.
    pub fn required_block(&self) -> Option<[u32; 3]> {
        self.declaration().required_block
    }

    /// The only shape of cluster that it takes, if it declares one.
    pub fn required_cluster(&self) -> Option<[u32; 3]> {
        self.declaration().required_cluster
    }

    /// Runs the grid on this thread, up to its first fault.
    pub fn run(&self, launch: &Launch, memory: &Memory) -> Outcome {
        execute::run(self, launch, memory)
    }

    /// Those of these places in the grid whose blocks do more than find that they have nothing to do.
    pub fn busy_blocks(&self, launch: &Launch, memory: &Memory, places: Vec<u64>) -> Vec<u64> {
        execute::busy_blocks(self, launch, memory, places)
    }

    /// The user's lines that an operation came from, innermost first; or else its line of the PTX.
    pub(crate) fn lines(&self, pc: usize) -> Vec<(&str, u32)> {
        let origin = &self.program.origins[pc];
        let lines = self.image.unit.source_map.lines(origin.location);
        if lines.is_empty() { vec![("PTX", origin.ptx_line)] } else { lines }
    }

    /// `my.cu:221, called from my.cu:353`.
    pub(crate) fn place(&self, pc: usize, most_lines: usize) -> String {
        let lines = self.lines(pc).into_iter().take(most_lines).map(|(file, line)| format!("{file}:{line}"));
        lines.collect::<Vec<_>>().join(", called from ")
    }
}

fn without_arguments_below(name: &str, kept_depth: usize) -> String {
    let mut short = String::new();
    let mut depth = 0_usize;
    for letter in name.chars() {
        depth = depth.saturating_sub((letter == '>').into());
        if depth <= kept_depth {
            short.push(letter);
        }
        depth += usize::from(letter == '<');
        if letter == '<' && depth == kept_depth + 1 {
            short += "...";
        }
    }
    short
}
