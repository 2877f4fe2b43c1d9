//! Launching kernels. It refuses the launches that a card refuses.

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, Mutex},
};

use lltm_executor::{Contents, Kernel, Memory};
use lltm_protocol::{Launch, Outcome, control::Findings};

use super::{
    Handle,
    attributes::{MOST_BLOCK, MOST_GRID, MOST_THREADS},
    context::Device,
    declared,
    export::by_interface,
    functions::Function,
    heap::heap,
    journal, lock,
    pointers::{In, Out},
    queue::{self, Operation},
    status::{Result, Status},
};

#[derive(Clone, Copy)]
#[repr(C)]
struct Dim3([u32; 3]);

#[derive(Clone, Copy)]
#[repr(C, align(8))]
struct Attribute {
    id: u32,
    padding: u32,
    value: [u32; 16],
}

/// `cudaLaunchConfig_t` and `CUlaunchConfig`, which differ in the width of one field.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ExtendedConfiguration<Bytes> {
    grid: Dim3,
    block: Dim3,
    shared_bytes: Bytes,
    stream: Handle,
    attributes: In<Attribute>,
    attribute_count: u32,
}

pub type RuntimeConfiguration = ExtendedConfiguration<u64>;
pub type DriverConfiguration = ExtendedConfiguration<u32>;

#[derive(Clone, Copy)]
pub struct Configuration {
    grid: [u32; 3],
    block: [u32; 3],
    cluster: Option<[u32; 3]>,
    shared_bytes: u64,
    cooperative: bool,
    stream: Handle,
}

impl<Bytes: Into<u64>> TryFrom<ExtendedConfiguration<Bytes>> for Configuration {
    type Error = Status;

    fn try_from(given: ExtendedConfiguration<Bytes>) -> Result<Self> {
        const COOPERATIVE: u32 = 2;
        const CLUSTER: u32 = 4;
        /// Caches, priorities, scheduling, and leave to overlap with the kernel before.
        const HINTS: [u32; 10] = [0, 1, 3, 5, 6, 8, 9, 10, 11, 14];
        let mut configuration = Self::new(given.grid, given.block, given.shared_bytes.into(), given.stream);
        for &Attribute { id, value: [x, y, z, ..], .. } in given.attributes.slice(given.attribute_count as usize)? {
            match id {
                COOPERATIVE => configuration.cooperative = x != 0,
                CLUSTER => configuration.cluster = Some([x, y, z]),
                _ if HINTS.contains(&id) => {}
                _ => return Err(journal::unsupported(format!("launch attribute {id}"))),
            }
        }
        Ok(configuration)
    }
}

fn volume(sizes: [u32; 3]) -> u64 {
    sizes.into_iter().map(u64::from).fold(1, u64::saturating_mul)
}

impl Configuration {
    fn new(grid: Dim3, block: Dim3, shared_bytes: u64, stream: Handle) -> Self {
        Self { grid: grid.0, block: block.0, cluster: None, shared_bytes, cooperative: false, stream }
    }

    fn cooperative(self) -> Self {
        Self { cooperative: true, ..self }
    }

    /// On the whole device.
    pub fn resident_blocks(&self, function: &Function) -> u32 {
        let threads = u32::try_from(volume(self.block)).unwrap_or(u32::MAX);
        function.resident_blocks(threads, self.shared_bytes) * declared::card().multiprocessors
    }

    pub fn checked_cluster(&self, function: &Function) -> Result<[u32; 3]> {
        let required = function.required_cluster();
        let cluster = self.cluster.or(required).unwrap_or([1; 3]);
        let fits = (1..=function.most_cluster_blocks().into()).contains(&volume(cluster))
            && required.is_none_or(|required| required == cluster)
            && self.grid.iter().zip(cluster).all(|(blocks, size)| blocks.is_multiple_of(size));
        if fits { Ok(cluster) } else { Err(Status::InvalidClusterSize) }
    }

    fn check(&self, function: &Function) -> Result {
        let within =
            |sizes: [u32; 3], most: [u32; 3]| sizes.iter().zip(most).all(|(size, most)| (1..=most).contains(size));
        if !within(self.grid, MOST_GRID) || !within(self.block, MOST_BLOCK) || volume(self.block) > MOST_THREADS.into()
        {
            return Err(by_interface(Status::InvalidConfiguration, Status::InvalidValue));
        }
        if volume(self.block) > function.most_threads().into()
            || function.kernel.required_block().is_some_and(|required| required != self.block)
            || self.shared_bytes > function.most_dynamic_shared_bytes().into()
        {
            return Err(Status::InvalidValue);
        }
        if self.cooperative && volume(self.grid) > self.resident_blocks(function).into() {
            return Err(Status::CooperativeLaunchTooLarge);
        }
        Ok(())
    }
}

/// A pointer to each of a kernel's arguments.
type Arguments = In<In<u8>>;
/// The driver's other way: pairs of a key and a pointer, which give all the arguments in one buffer.
type Extra = In<In<u8>>;

fn packed_arguments(kernel: &Kernel, extra: Extra) -> Result<Vec<u8>> {
    const END: usize = 0;
    const BUFFER: usize = 1;
    const SIZE: usize = 2;
    let (mut buffer, mut bytes) = (None, 0);
    for index in (0..).step_by(2) {
        match extra.at(index)?.address() {
            END => break,
            BUFFER => buffer = Some(extra.at(index + 1)?),
            SIZE => bytes = extra.at(index + 1)?.cast::<usize>().get()?,
            _ => return Err(Status::InvalidValue),
        }
    }
    let needed = kernel.parameters().last().map_or(0, |last| last.end);
    let mut packed = buffer.filter(|_| bytes >= needed).ok_or(Status::InvalidValue)?.slice(needed)?.to_vec();
    packed.resize(kernel.parameter_bytes(), 0);
    Ok(packed)
}

fn parameters(kernel: &Kernel, arguments: Arguments, extra: Option<Extra>) -> Result<Vec<u8>> {
    if let Some(extra) = extra.filter(|extra| extra.address() != 0) {
        return if arguments.address() == 0 { packed_arguments(kernel, extra) } else { Err(Status::InvalidValue) };
    }
    let mut packed = vec![0; kernel.parameter_bytes()];
    for (index, range) in kernel.parameters().iter().enumerate() {
        packed[range.clone()].copy_from_slice(arguments.at(index)?.slice(range.len())?);
    }
    Ok(packed)
}

/// Through C's stdout, so that it keeps its place among the program's own lines.
fn print(text: &[u8]) {
    unsafe extern "C" {
        static stdout: *mut libc::FILE;
    }
    if !text.is_empty() {
        // SAFETY: the text is that long, and C's streams lock themselves.
        unsafe {
            libc::fwrite(text.as_ptr().cast(), 1, text.len(), stdout);
            libc::fflush(stdout);
        }
    }
}

struct Job {
    kernel: Arc<Kernel>,
    launch: Launch,
    /// As it was at the submission.
    memory: Memory,
    findings: Arc<Mutex<Findings>>,
}

impl Job {
    fn run(&self, inspect: impl FnOnce(&Outcome)) {
        let outcome = self.kernel.run(&self.launch, &self.memory);
        print(&outcome.printed);
        if let Some(profile) = &outcome.profile {
            journal::record_profile(profile.clone());
        }
        inspect(&outcome);
        declared::add_outcome(&mut lock(&self.findings), outcome);
    }

    fn run_on(&self, device: Device) {
        let _turn = device.take_turn();
        self.run(|outcome| {
            if let Some(fault) = &outcome.fault {
                journal::record_fault(fault);
                device.fail(fault.kind.into());
            }
        });
    }
}

fn memory_for(device: Device) -> Memory {
    let mut heap = heap();
    let Some(declared) = declared::memory() else { return heap.view(device).clone() };
    // The device's own record will not see this launch's writes.
    for extent in declared.live() {
        if matches!(extent.contents, Contents::Uninitialised | Contents::Initialised) {
            heap.view(device).mark_written(extent.start, extent.bytes);
        }
    }
    declared
}

fn launch(function: Handle, configuration: Configuration, arguments: Arguments, extra: Option<Extra>) -> Result {
    let (device, function) = (Device::current()?, Function::of(function)?);
    let stream = queue::resolve(configuration.stream)?;
    if function.device != device || stream.device != device {
        return Err(Status::InvalidHandle);
    }
    let checked = configuration.check(&function);
    let Configuration { grid, block, shared_bytes, .. } = configuration;
    let refused = checked.is_err().then(|| format!("grid {grid:?}, block {block:?}, {shared_bytes} shared bytes"));
    journal::note_launch(function.kernel.name(), refused);
    checked?;
    let launch = Launch {
        card: declared::card(),
        grid: configuration.grid,
        block: configuration.block,
        cluster: configuration.checked_cluster(&function)?,
        dynamic_shared_bytes: configuration.shared_bytes as u32,
        cooperative: configuration.cooperative,
        may_start_early: false,
        parameters: parameters(&function.kernel, arguments, extra)?,
        options: declared::options(),
    };
    let job =
        Job { kernel: function.kernel.clone(), launch, memory: memory_for(device), findings: declared::findings() };
    declared::count(|totals| totals.launches += 1);
    if !declared::has_host_tensors() {
        return queue::submit(stream, Operation::Work(Arc::new(move || job.run_on(device))));
    }
    let result = Cell::new(Err(Status::Unknown));
    let keep = |outcome: &Outcome| result.set(outcome.fault.as_ref().map_or(Ok(()), |fault| Err(fault.kind.into())));
    queue::run_ahead(stream, &|| job.run(keep))?;
    result.get()
}

thread_local! {
    /// Between `<<<>>>` and the kernel's stub. An argument may itself launch a kernel.
    static PENDING: RefCell<Vec<Configuration>> = const { RefCell::new(Vec::new()) };
}

export! {
    fn __cudaPushCallConfiguration(grid: Dim3, block: Dim3, shared_bytes: u64, stream: Handle) {
        let configuration = Configuration::new(grid, block, shared_bytes, stream);
        PENDING.try_with(|pending| pending.borrow_mut().push(configuration)).map_err(|_| Status::NotInitialised)
    }

    fn __cudaPopCallConfiguration(grid: Out<Dim3>, block: Out<Dim3>, shared_bytes: Out<u64>, stream: Out<Handle>) {
        let popped = PENDING.try_with(|pending| pending.borrow_mut().pop());
        let configuration = popped.ok().flatten().ok_or(Status::MissingConfiguration)?;
        grid.set(Dim3(configuration.grid))?;
        block.set(Dim3(configuration.block))?;
        shared_bytes.set(configuration.shared_bytes)?;
        stream.set(configuration.stream)
    }
}

export! {
    also "_ptsz";

    fn cudaLaunchKernel | __cudaLaunchKernel(
        function: Handle, grid: Dim3, block: Dim3, arguments: Arguments, shared_bytes: u64, stream: Handle,
    ) {
        launch(function, Configuration::new(grid, block, shared_bytes, stream), arguments, None)
    }

    fn cudaLaunchCooperativeKernel(
        function: Handle, grid: Dim3, block: Dim3, arguments: Arguments, shared_bytes: u64, stream: Handle,
    ) {
        launch(function, Configuration::new(grid, block, shared_bytes, stream).cooperative(), arguments, None)
    }

    fn cudaLaunchKernelExC(configuration: In<RuntimeConfiguration>, function: Handle, arguments: Arguments) {
        launch(function, configuration.get()?.try_into()?, arguments, None)
    }

    fn cuLaunchKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments, extra: Extra,
    ) {
        let (grid, block) = (Dim3([grid_x, grid_y, grid_z]), Dim3([block_x, block_y, block_z]));
        launch(function, Configuration::new(grid, block, shared_bytes.into(), stream), arguments, Some(extra))
    }

    fn cuLaunchCooperativeKernel(
        function: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32,
        shared_bytes: u32, stream: Handle, arguments: Arguments,
    ) {
        let (grid, block) = (Dim3([grid_x, grid_y, grid_z]), Dim3([block_x, block_y, block_z]));
        launch(function, Configuration::new(grid, block, shared_bytes.into(), stream).cooperative(), arguments, None)
    }

    fn cuLaunchKernelEx(configuration: In<DriverConfiguration>, function: Handle, arguments: Arguments, extra: Extra) {
        launch(function, configuration.get()?.try_into()?, arguments, Some(extra))
    }
}
