//! Captured graphs, and their replay.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use super::{
    Handle,
    context::Device,
    journal, lock,
    pointers::Out,
    queue::{self, Operation, StreamId, scheduler},
    status::{Result, Status},
};

#[derive(Clone)]
struct Graph {
    device: Device,
    nodes: Arc<[Operation]>,
}

type Table = Mutex<BTreeMap<Handle, Graph>>;

static GRAPHS: Table = Mutex::new(BTreeMap::new());
/// Instantiated graphs, which outlive their sources.
static EXECUTABLES: Table = Mutex::new(BTreeMap::new());

fn insert(table: &Table, graph: Graph) -> Handle {
    let handle = Handle::new();
    lock(table).insert(handle, graph);
    handle
}

fn get(table: &Table, handle: Handle) -> Result<Graph> {
    lock(table).get(&handle).cloned().ok_or(Status::InvalidValue)
}

fn destroy(table: &Table, handle: Handle) -> Result {
    let graph = lock(table).remove(&handle);
    graph.map(drop).ok_or(Status::InvalidValue)
}

pub fn create(device: Device, nodes: Vec<Operation>) -> Handle {
    insert(&GRAPHS, Graph { device, nodes: nodes.into() })
}

fn prepare(executable: Handle, stream: Handle) -> Result<(Graph, StreamId)> {
    let stream = queue::resolve(stream)?;
    let graph = get(&EXECUTABLES, executable)?;
    graph.device.healthy()?;
    scheduler().forbid_capture(stream)?;
    Ok((graph, stream))
}

export! {
    fn cudaGraphInstantiate | cudaGraphInstantiateWithFlags | cuGraphInstantiateWithFlags(
        executable: Out<Handle>, graph: Handle,
    ) {
        Device::current()?;
        executable.set(insert(&EXECUTABLES, get(&GRAPHS, graph)?))
    }

    fn cudaGraphClone | cuGraphClone(clone: Out<Handle>, graph: Handle) {
        clone.set(insert(&GRAPHS, get(&GRAPHS, graph)?))
    }

    fn cudaGraphGetNodes | cuGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) {
        if !nodes.is_null() {
            return Err(journal::unsupported("listing a graph's nodes"));
        }
        count.set(get(&GRAPHS, graph)?.nodes.len())
    }

    fn cudaGraphDestroy | cuGraphDestroy(graph: Handle) {
        destroy(&GRAPHS, graph)
    }

    fn cudaGraphExecDestroy | cuGraphExecDestroy(executable: Handle) {
        destroy(&EXECUTABLES, executable)
    }
}

export! {
    also "_ptsz";

    fn cudaGraphUpload | cuGraphUpload(executable: Handle, stream: Handle) {
        prepare(executable, stream).map(drop)
    }

    fn cudaGraphLaunch | cuGraphLaunch(executable: Handle, stream: Handle) {
        let (graph, stream) = prepare(executable, stream)?;
        queue::submit(stream, Operation::Graph(graph.nodes))
    }
}
