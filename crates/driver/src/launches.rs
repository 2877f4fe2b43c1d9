//! Launching kernels. It refuses the launches that a card refuses.

use std::{
    cell::{Cell, RefCell},
    sync::{Arc, Mutex},
};

use lltm_estimate::MachineCode;
use lltm_executor::{Contents, Kernel, Memory};
use lltm_protocol::{Fault, Launch, Outcome, Severity, control::Findings, trace::Tracing};

use super::{
    Handle,
    attributes::{MOST_BLOCK, MOST_GRID, MOST_THREADS},
    context::Device,
    declared,
    export::by_interface,
    functions::Function,
    heap::{Kind, heap},
    journal, lock, order,
    pointers::{In, Out},
    profiling, queue,
    span::Span,
    status::{Result, Status},
    unread::{self, because},
    work::{Label, Turn, Work, WorkKind},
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
    may_start_early: bool,
    stream: Handle,
}

impl<Bytes: Into<u64>> TryFrom<ExtendedConfiguration<Bytes>> for Configuration {
    type Error = Status;

    fn try_from(given: ExtendedConfiguration<Bytes>) -> Result<Self> {
        const COOPERATIVE: u32 = 2;
        const CLUSTER: u32 = 4;
        const EARLY_START: u32 = 6;
        /// Caches, priorities and scheduling.
        const HINTS: [u32; 10] = [0, 1, 3, 5, 8, 9, 10, 11, 14, 16];
        let mut configuration = Self::new(given.grid, given.block, given.shared_bytes.into(), given.stream);
        for &Attribute { id, value: [x, y, z, ..], .. } in given.attributes.slice(given.attribute_count as usize)? {
            match id {
                COOPERATIVE => configuration.cooperative = x != 0,
                CLUSTER => configuration.cluster = Some([x, y, z]),
                EARLY_START => configuration.may_start_early = x != 0,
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
        Self {
            grid: grid.0,
            block: block.0,
            cluster: None,
            shared_bytes,
            cooperative: false,
            may_start_early: false,
            stream,
        }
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
        let threads = volume(self.block);
        let refuse =
            |status, cause: String| Err(because(status, format!("kernel {} {cause}", function.kernel.short_name())));
        let invalid = by_interface(Status::InvalidConfiguration, Status::InvalidValue);
        if !within(self.grid, MOST_GRID) {
            return refuse(
                invalid,
                format!("has a grid of {:?}; each size must be from 1 to {MOST_GRID:?}", self.grid),
            );
        } else if !within(self.block, MOST_BLOCK) || threads > MOST_THREADS.into() {
            return refuse(
                invalid,
                format!("has blocks of {:?}, and may have 1 to {MOST_THREADS} threads", self.block),
            );
        } else if threads > function.declared_threads().into()
            || function.kernel.required_block().is_some_and(|required| required != self.block)
        {
            return refuse(Status::InvalidValue, format!("has blocks of {:?}, against its launch bounds", self.block));
        } else if self.shared_bytes > function.most_dynamic_shared_bytes().into() {
            let most = function.most_dynamic_shared_bytes();
            let cause = format!("asks for {} bytes of dynamic shared memory, and may have {most}", self.shared_bytes);
            return refuse(Status::InvalidValue, cause);
        } else if let Some(registers) = function.too_many_registers(threads as u32) {
            let most = function.most_threads();
            let cause =
                format!("has {registers} registers a thread, which allows {most} threads a block, not {threads}");
            return refuse(Status::OutOfResources, cause);
        } else if self.cooperative && volume(self.grid) > self.resident_blocks(function).into() {
            let cause =
                format!("has {} blocks, and {} can be resident", volume(self.grid), self.resident_blocks(function));
            return refuse(Status::CooperativeLaunchTooLarge, cause);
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
    /// Where the profile follows it.
    machine_code: Option<Arc<MachineCode>>,
    device: Device,
    launch: Launch,
    /// The extents that were declared at the submission, in place of the device's memory.
    declared: Option<Memory>,
    findings: Arc<Mutex<Findings>>,
}

impl Job {
    fn new(function: Handle, configuration: Configuration, arguments: Arguments, extra: Option<Extra>) -> Result<Self> {
        let device = Device::current()?;
        let function = Function::of(function)?;
        let checked = configuration.check(&function).and_then(|()| configuration.checked_cluster(&function));
        let Configuration { grid, block, shared_bytes, cooperative, may_start_early, .. } = configuration;
        let refused = checked.is_err().then(|| format!("grid {grid:?}, block {block:?}, {shared_bytes} shared bytes"));
        journal::note_launch(function.kernel.name(), refused);
        if function.device != device {
            return Err(because(Status::InvalidHandle, "the kernel was loaded on another device"));
        }
        let launch = Launch {
            card: declared::card(),
            grid,
            block,
            cluster: checked.inspect_err(|_| unread::blame_kernel(function.kernel.name()))?,
            dynamic_shared_bytes: shared_bytes as u32,
            cooperative,
            may_start_early,
            parameters: parameters(&function.kernel, arguments, extra)?,
            options: declared::options(),
            tracing: Tracing::default(),
        };
        let machine_code = profiling::machine_code_for(&function, &launch)?;
        let declared = declared::memory();
        // The device's own record will not see this launch's writes.
        for extent in declared.iter().flat_map(Memory::live) {
            if matches!(extent.contents, Contents::Uninitialised | Contents::Initialised) {
                heap().view(device).mark_written(extent.start, extent.bytes);
            }
        }
        Ok(Self {
            kernel: function.kernel.clone(),
            machine_code,
            device,
            launch,
            declared,
            findings: declared::findings(),
        })
    }

    fn pointers(&self) -> Vec<u64> {
        self.launch.parameters.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word)).collect()
    }

    fn run(&self, memory: impl FnOnce() -> Memory) -> Outcome {
        let memory = self.declared.clone().unwrap_or_else(memory);
        let (outcome, profile) = profiling::run(&self.kernel, self.machine_code.as_deref(), &self.launch, &memory);
        print(&outcome.printed);
        profile.into_iter().for_each(|profile| declared::add_profile(&self.findings, profile));
        outcome
    }

    /// Any finding but a warning fails the launch, unless that was told to keep going.
    fn run_on_host_tensors(&self) -> Result {
        let mut outcome = self.run(|| heap().view(self.device).clone());
        let first = outcome.survived.iter().position(|found| found.severity != Severity::Warning);
        if let Some(first) = first.filter(|_| !self.launch.options.keeps_going) {
            outcome.fault = Some(outcome.survived.remove(first));
        }
        let result = outcome.fault.as_ref().map_or(Ok(()), |fault| Err(fault.kind.into()));
        declared::add_outcome(&mut lock(&self.findings), outcome);
        result
    }

    fn run_in_turn(&self, turn: &Turn) -> Result {
        let _running = self.device.take_turn();
        let mut outcome = self.run(|| turn.scene.memory_of(self.device));
        if self.launch.options.checked {
            let lets_next_kernel_start = self.kernel.lets_next_kernel_start();
            let signals = order::Signals { has_released: outcome.has_released, lets_next_kernel_start };
            order::record(turn, std::mem::take(&mut outcome.footprint), signals);
        }
        outcome.survived.iter().chain(&outcome.fault).for_each(journal::report);
        let ending = outcome.fault.as_ref().map(|fault| (Fault::is_limitation(fault), Status::from(fault.kind)));
        declared::add_outcome(&mut lock(&self.findings), outcome);
        match ending {
            Some((true, status)) => {
                // Later work is not to blame for the results that are missing.
                let given = self.pointers().into_iter().filter_map(|pointer| turn.scene.allocation_at(pointer));
                given.for_each(|allocation| turn.scene.mark_written(&Span::line(allocation.start, allocation.bytes)));
                return Err(status);
            }
            Some((false, status)) => self.device.fail(status),
            None => {}
        }
        Ok(())
    }

    fn into_work(self) -> Work {
        let name = format!("kernel {}", self.kernel.short_name());
        let label = Arc::new(Label { name, kernel: self.kernel.name().into(), caller: None });
        let pointers = self.pointers();
        let is_pinned = |&pointer: &u64| heap().containing(pointer).is_some_and(|block| block.kind == Kind::Pinned);
        let may_wait_for_host = self.kernel.may_poll() && pointers.iter().any(is_pinned);
        Work {
            label,
            kind: WorkKind::Kernel,
            pointers,
            may_wait_for_host,
            run: Box::new(move |turn| self.run_in_turn(turn)),
        }
    }
}

/// `cudaKernelNodeParams`, with which the driver's form begins.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct KernelParameters {
    function: Handle,
    grid: Dim3,
    block: Dim3,
    shared_bytes: u32,
    arguments: Arguments,
    extra: Extra,
}

impl KernelParameters {
    pub fn work(self) -> Result<Work> {
        let configuration = Configuration::new(self.grid, self.block, self.shared_bytes.into(), Handle::NULL);
        Job::new(self.function, configuration, self.arguments, Some(self.extra)).map(Job::into_work)
    }
}

fn launch(function: Handle, configuration: Configuration, arguments: Arguments, extra: Option<Extra>) -> Result {
    let job = Job::new(function, configuration, arguments, extra)?;
    let stream = queue::resolve(configuration.stream)?;
    if stream.device != job.device {
        return Err(because(Status::InvalidHandle, "the stream is another device's"));
    }
    declared::count(|totals| totals.launches += 1);
    if !declared::has_host_tensors() {
        return queue::submit_work(stream, job.into_work());
    }
    let result = Cell::new(Err(Status::Unknown));
    queue::run_ahead(stream, &|| result.set(job.run_on_host_tensors()))?;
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
        unread::expect_chevron_launch();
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
