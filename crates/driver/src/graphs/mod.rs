//! Graphs, which capture and the calls for nodes both build, and their replay.

mod nodes;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex},
};

use lltm_executor::Allocation;

use super::{
    Handle,
    context::Device,
    events,
    heap::{Block, heap},
    lock, memory,
    pointers::Out,
    queue::{self, Mark, Operation, Step, StreamId, scheduler},
    status::{Result, Status},
    unread::because,
    work::{Scene, Work},
};

/// What a stream can be given, and a node can do. Dropping one may call back into CUDA, so no lock is held then.
#[derive(Clone)]
pub enum Action {
    Work {
        work: Arc<Work>,
        /// In a node, the allocations that it pointed to when it was made.
        held: Vec<Arc<Allocation>>,
    },
    /// The seconds of work that has already been done.
    Elapsed(f64),
    HostFunction(Arc<dyn Fn() + Send + Sync>),
    Record(Handle),
    Wait(Handle),
    Allocate(Block),
    Free(Block),
    Graph(Arc<Executable>),
}

impl Action {
    pub const EMPTY: Self = Self::Elapsed(0.0);

    pub fn work(work: Work) -> Self {
        Self::Work { work: Arc::new(work), held: Vec::new() }
    }

    /// As a node keeps it.
    pub fn held(self) -> Self {
        match self {
            Self::Work { work, .. } => Self::Work { held: heap().held_by(&work.pointers), work },
            other => other,
        }
    }

    /// Adds the steps of one run, on memory as it is now. The last of them depends on the others.
    pub fn add_steps(&self, after: Vec<usize>, steps: &mut Vec<Step>) -> Result {
        let operation = match self {
            Self::Work { work, held } => Operation::Work(work.clone(), Scene::now(held)),
            Self::Elapsed(seconds) => Operation::Elapsed(*seconds),
            Self::HostFunction(function) => Operation::HostFunction(function.clone()),
            Self::Record(event) => Operation::Record(events::new_mark(*event)?),
            Self::Wait(event) => events::latest_mark(*event)?.map_or(Operation::Elapsed(0.0), Operation::Wait),
            Self::Allocate(block) => memory::ordered_allocation(*block)?,
            Self::Free(block) => memory::ordered_free(*block)?,
            Self::Graph(graph) => return graph.add_steps(after, steps),
        };
        steps.push(Step { operation, after });
        Ok(())
    }

    /// Its `cudaGraphNodeType`.
    fn node_type(&self) -> u32 {
        match self {
            Self::Work { work, .. } => work.kind as u32,
            Self::HostFunction(_) => 3,
            Self::Graph(_) => 4,
            Self::Elapsed(_) => 5,
            Self::Wait(_) => 6,
            Self::Record(_) => 7,
            Self::Allocate(_) => 10,
            Self::Free(_) => 11,
        }
    }
}

#[derive(Clone)]
struct Node {
    action: Action,
    after: Vec<Handle>,
    /// The node of which it is a clone.
    original: Handle,
}

#[derive(Clone)]
struct Graph {
    device: Device,
    /// In the order of their making.
    nodes: BTreeMap<Handle, Node>,
}

#[derive(Clone)]
struct ExecutableNode {
    handle: Handle,
    action: Action,
    after: Vec<usize>,
    is_enabled: bool,
}

/// An instantiated graph, which outlives its source.
#[derive(Clone)]
pub struct Executable {
    device: Device,
    /// Each comes after those that it depends on.
    nodes: Vec<ExecutableNode>,
    flags: u64,
    /// The end of its latest launch, which the next one waits for on any stream.
    last_launch: Option<Arc<Mark>>,
}

static GRAPHS: Mutex<BTreeMap<Handle, Graph>> = Mutex::new(BTreeMap::new());
static EXECUTABLES: Mutex<BTreeMap<Handle, Arc<Executable>>> = Mutex::new(BTreeMap::new());

impl Executable {
    fn of(graph: Handle, flags: u64) -> Result<Self> {
        let graph = with_graph(graph, |graph| Ok(graph.clone()))?;
        let mut indices = BTreeMap::new();
        let mut nodes = Vec::new();
        while nodes.len() < graph.nodes.len() {
            let placed = nodes.len();
            for (&handle, node) in &graph.nodes {
                let after: Option<Vec<usize>> = node.after.iter().map(|other| indices.get(other).copied()).collect();
                if let Some(after) = after.filter(|_| !indices.contains_key(&handle)) {
                    indices.insert(handle, nodes.len());
                    nodes.push(ExecutableNode { handle, action: node.action.clone(), after, is_enabled: true });
                }
            }
            // What is left has a cycle.
            if nodes.len() == placed {
                return Err(Status::InvalidValue);
            }
        }
        Ok(Self { device: graph.device, nodes, flags, last_launch: None })
    }

    fn add_steps(&self, before: Vec<usize>, steps: &mut Vec<Step>) -> Result {
        const AUTO_FREE_ON_LAUNCH: u64 = 1;
        let mut last_steps = Vec::with_capacity(self.nodes.len());
        for node in &self.nodes {
            if let (Action::Allocate(block), true) = (&node.action, self.flags & AUTO_FREE_ON_LAUNCH != 0) {
                heap().hide(*block);
            }
            let after = node.after.iter().map(|&index| last_steps[index]).chain(before.iter().copied()).collect();
            if node.is_enabled { &node.action } else { &Action::EMPTY }.add_steps(after, steps)?;
            last_steps.push(steps.len() - 1);
        }
        last_steps.extend(before);
        Action::EMPTY.add_steps(last_steps, steps)
    }

    fn node(&mut self, handle: Handle) -> Result<&mut ExecutableNode> {
        self.nodes.iter_mut().find(|node| node.handle == handle).ok_or(Status::InvalidValue)
    }
}

fn with_graph<T>(graph: Handle, action: impl FnOnce(&mut Graph) -> Result<T>) -> Result<T> {
    action(lock(&GRAPHS).get_mut(&graph).ok_or(Status::InvalidValue)?)
}

/// The graph is the one that has the node.
fn with_graph_of<T>(node: Handle, action: impl FnOnce(&mut Graph) -> T) -> Result<T> {
    lock(&GRAPHS).values_mut().find(|graph| graph.nodes.contains_key(&node)).map(action).ok_or(Status::InvalidValue)
}

fn with_executable<T>(handle: Handle, action: impl FnOnce(&mut Executable) -> Result<T>) -> Result<T> {
    action(Arc::make_mut(lock(&EXECUTABLES).get_mut(&handle).ok_or(Status::InvalidValue)?))
}

fn insert(graph: Graph) -> Handle {
    let handle = Handle::new();
    lock(&GRAPHS).insert(handle, graph);
    handle
}

pub fn create(device: Device) -> Handle {
    insert(Graph { device, nodes: BTreeMap::new() })
}

pub fn destroy(graph: Handle) -> Result {
    let graph = lock(&GRAPHS).remove(&graph);
    graph.map(drop).ok_or(Status::InvalidValue)
}

pub fn add_node(graph: Handle, after: &[Handle], action: &Action) -> Result<Handle> {
    with_graph(graph, |graph| {
        if !after.iter().all(|other| graph.nodes.contains_key(other)) {
            return Err(Status::InvalidValue);
        }
        let handle = Handle::new();
        graph.nodes.insert(handle, Node { action: action.clone(), after: after.into(), original: handle });
        Ok(handle)
    })
}

/// The nodes, and all that they depend on.
pub fn with_ancestors(graph: Handle, mut nodes: Vec<Handle>) -> BTreeSet<Handle> {
    let graphs = lock(&GRAPHS);
    let mut reached = BTreeSet::new();
    while let Some(handle) = nodes.pop() {
        if let Some(node) = graphs.get(&graph).and_then(|graph| graph.nodes.get(&handle))
            && reached.insert(handle)
        {
            nodes.extend(&node.after);
        }
    }
    reached
}

fn instantiate(executable: &Out<Handle>, graph: Handle, flags: u64) -> Result {
    Device::current()?;
    let made = Arc::new(Executable::of(graph, flags)?);
    let handle = Handle::new();
    lock(&EXECUTABLES).insert(handle, made);
    executable.set(handle)
}

fn prepare(executable: Handle, stream: Handle) -> Result<(Arc<Executable>, StreamId)> {
    let stream = queue::resolve(stream)?;
    let graph = lock(&EXECUTABLES).get(&executable).cloned();
    let graph = graph.ok_or_else(|| because(Status::InvalidValue, "there is no such instantiated graph"))?;
    graph.device.healthy()?;
    scheduler().forbid_capture(stream)?;
    Ok((graph, stream))
}

/// `cudaGraphExecUpdateResultInfo`.
#[repr(C)]
struct UpdateResult {
    result: u32,
    nodes: [Handle; 2],
}

/// Gives the `cudaGraphExecUpdateResult`.
fn update(executable: Handle, graph: Handle) -> Result<u32> {
    const TOPOLOGY_CHANGED: u32 = 2;
    const NODE_TYPE_CHANGED: u32 = 3;
    let mut newer = Executable::of(graph, 0)?;
    with_executable(executable, |older| {
        let pairs = || older.nodes.iter().zip(&newer.nodes);
        if older.nodes.len() != newer.nodes.len() || pairs().any(|(old, new)| old.after != new.after) {
            return Ok(TOPOLOGY_CHANGED);
        } else if pairs().any(|(old, new)| old.action.node_type() != new.action.node_type()) {
            return Ok(NODE_TYPE_CHANGED);
        }
        for (old, new) in older.nodes.iter_mut().zip(&mut newer.nodes) {
            std::mem::swap(&mut old.action, &mut new.action);
        }
        Ok(0)
    })
}

export! {
    fn cudaGraphCreate | cuGraphCreate(graph: Out<Handle>) {
        graph.set(create(Device::current()?))
    }

    fn cudaGraphInstantiate | cudaGraphInstantiateWithFlags | cuGraphInstantiateWithFlags(
        executable: Out<Handle>, graph: Handle, flags: u64,
    ) {
        instantiate(&executable, graph, flags)
    }

    fn cudaGraphClone | cuGraphClone(clone: Out<Handle>, graph: Handle) {
        let Graph { device, nodes } = with_graph(graph, |graph| Ok(graph.clone()))?;
        let renamed: BTreeMap<Handle, Handle> = nodes.keys().map(|&old| (old, Handle::new())).collect();
        let cloned = |(original, node): (Handle, Node)| {
            let after = node.after.iter().map(|other| renamed[other]).collect();
            (renamed[&original], Node { action: node.action, after, original })
        };
        clone.set(insert(Graph { device, nodes: nodes.into_iter().map(cloned).collect() }))
    }

    fn cudaGraphExecUpdate | cuGraphExecUpdate_v2(executable: Handle, graph: Handle, outcome: Out<UpdateResult>) {
        let result = update(executable, graph)?;
        outcome.set_if_wanted(UpdateResult { result, nodes: [Handle::NULL; 2] });
        if result == 0 { Ok(()) } else { Err(Status::GraphUpdateFailed) }
    }

    fn cudaGraphExecGetFlags | cuGraphExecGetFlags(executable: Handle, flags: Out<u64>) {
        with_executable(executable, |executable| flags.set(executable.flags))
    }

    fn cudaGraphDestroy | cuGraphDestroy(graph: Handle) {
        destroy(graph)
    }

    fn cudaGraphExecDestroy | cuGraphExecDestroy(executable: Handle) {
        let executable = lock(&EXECUTABLES).remove(&executable);
        executable.map(drop).ok_or(Status::InvalidValue)
    }
}

export! {
    also "_ptsz";

    // The parameters are the flags, a stream, the node that failed, and the result.
    fn cudaGraphInstantiateWithParams | cuGraphInstantiateWithParams(
        executable: Out<Handle>, graph: Handle, parameters: Out<[u64; 4]>,
    ) {
        let [flags, stream, ..] = parameters.get()?;
        let result = instantiate(&executable, graph, flags);
        parameters.set([flags, stream, 0, result.is_err().into()]).and(result)
    }

    fn cudaGraphUpload | cuGraphUpload(executable: Handle, stream: Handle) {
        prepare(executable, stream).map(drop)
    }

    fn cudaGraphLaunch | cuGraphLaunch(executable: Handle, stream: Handle) {
        let (graph, stream) = prepare(executable, stream)?;
        if let Some(earlier) = &graph.last_launch {
            queue::schedule(stream, Operation::Wait(earlier.clone()))?;
        }
        queue::submit(stream, Action::Graph(graph))?;
        let end = Arc::<Mark>::default();
        queue::schedule(stream, Operation::Record(end.clone()))?;
        with_executable(executable, |graph| Ok(graph.last_launch.replace(end))).map(drop)
    }
}
