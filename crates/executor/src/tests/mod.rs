//! The executor's tests. Those that compile CUDA need nvcc, and none needs libtorch.

mod arithmetic;
mod barriers;
mod counters;
mod features;
mod harmless;
mod hopper;
mod malformed;
mod syntax;
mod tensor_cores;
mod threads;

use std::{cell::Cell, path::Path};

use bytemuck::Pod;

use crate::{Allocation, Card, Contents, Launch, Memory, Module, Options, Outcome};

thread_local! {
    /// Makes this thread decode every instruction in its general form.
    pub static WITHOUT_VECTORS: Cell<bool> = const { Cell::new(false) };
}

/// The PTX of a file in `fixtures/`, for sm_90.
fn ptx_of(fixture: &str) -> String {
    lltm_test_support::ptx_of(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src/tests/fixtures").join(fixture))
}

fn compiled(fixture: &str) -> Module {
    Module::parse(&ptx_of(fixture)).unwrap()
}

/// A launch whose parameters are pointers to buffers, which lie side by side as an allocator would put them.
struct Bench {
    launch: Launch,
    memory: Memory,
    arena: Vec<u128>,
    used: usize,
}

impl Bench {
    fn new(grid: u32, block: u32) -> Self {
        let grid = [grid, 1, 1];
        let block = [block, 1, 1];
        let options = Options { time_limit: 20.0, ..Options::default() };
        let card = Card::H100;
        let cluster = [1; 3];
        let parameters = Vec::new();
        let launch = Launch {
            card,
            grid,
            block,
            cluster,
            dynamic_shared_bytes: 0,
            cooperative: false,
            may_start_early: false,
            parameters,
            options,
            tracing: Default::default(),
        };
        Self { launch, memory: Memory::default(), arena: vec![0; 1 << 16], used: 0 }
    }

    fn with<T: Pod>(self, values: &[T]) -> Self {
        self.with_contents(values, Contents::Initialised)
    }

    fn with_output<T: Pod>(self, length: usize) -> Self {
        self.with_contents(&vec![T::zeroed(); length], Contents::Uninitialised)
    }

    fn with_contents<T: Pod>(mut self, values: &[T], contents: Contents) -> Self {
        let start = (self.arena.as_ptr() as usize + self.used).next_multiple_of(256) - self.arena.as_ptr() as usize;
        let buffer = &mut bytemuck::cast_slice_mut::<_, u8>(&mut self.arena)[start..][..size_of_val(values)];
        buffer.copy_from_slice(bytemuck::cast_slice(values));
        let address = buffer.as_mut_ptr() as u64;
        let name = format!("buffer {}", self.memory.live().len());
        // SAFETY: the arena is never resized, and lives as long as the memory.
        self.memory.insert(unsafe { Allocation::new(address, buffer.len() as u64, name, contents) });
        self.launch.parameters.extend(address.to_le_bytes());
        self.used = start + size_of_val(values);
        self
    }

    fn run(&self, module: &Module, kernel: &str) -> Outcome {
        module.kernel(kernel).expect("the kernel exists").unwrap().run(&self.launch, &self.memory)
    }

    /// Runs a kernel that must have no finding, and gives its last buffer.
    #[track_caller]
    fn result<T: Pod>(&self, module: &Module, kernel: &str) -> Vec<T> {
        let Outcome { fault, survived, .. } = self.run(module, kernel);
        if let Some(fault) = survived.first().or(fault.as_ref()) {
            panic!("{fault}");
        }
        self.last_buffer()
    }

    fn last_buffer<T: Pod>(&self) -> Vec<T> {
        let last = self.memory.live().last().unwrap();
        let bytes: &[u8] = bytemuck::cast_slice(&self.arena);
        bytemuck::cast_slice(&bytes[last.start as usize - bytes.as_ptr() as usize..][..last.bytes as usize]).to_vec()
    }
}

/// A kernel `test` with this body. `%in` and `%out` hold its two parameters, and `%lane` the thread's index.
fn kernel_text(body: &str) -> String {
    format!(
        ".version 8.0\n.target sm_90\n.address_size 64\n.visible .entry test(.param .u64 first, .param .u64 second) {{
        .reg .b64 %in, %out, %lane, %d<8>; .reg .b32 %r<16>; .reg .b16 %h<8>; .reg .pred %p<8>;
        ld.param.u64 %in, [first]; ld.param.u64 %out, [second]; mov.u32 %r0, %tid.x; cvt.u64.u32 %lane, %r0;
        {body}
        ret; }}"
    )
}
