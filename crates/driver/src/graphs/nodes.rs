//! Building, editing and listing a graph node by node.

use std::sync::Arc;

use super::{Action, Executable, add_node, with_executable, with_graph, with_graph_of};
use crate::{
    Handle,
    context::Device,
    copies::{self, Copy3D, FillParameters},
    entry_points::is_cuda_12,
    export::{current_call, is_runtime_call},
    heap::{Kind, heap},
    journal,
    launches::KernelParameters,
    memory,
    pointers::{In, Out},
    pools::PoolProperties,
    status::{Result, Status},
};

/// `cudaHostNodeParams`.
#[derive(Clone, Copy)]
#[repr(C)]
struct HostParameters {
    function: Option<extern "C" fn(usize)>,
    data: usize,
}

/// `cudaMemAllocNodeParams`.
#[derive(Clone, Copy)]
#[repr(C)]
struct AllocationParameters {
    pool: PoolProperties,
    access: [usize; 2],
    bytes: u64,
    address: u64,
}

fn kernel(parameters: In<KernelParameters>) -> Result<Action> {
    Ok(Action::work(parameters.get()?.work()?))
}

fn copy(parameters: In<Copy3D>) -> Result<Action> {
    Ok(Action::work(parameters.get()?.checked()?.into_work()))
}

fn copy_line(to: u64, from: u64, bytes: u64, kind: u32) -> Result<Action> {
    Ok(Action::work(copies::checked_line(to, from, bytes, kind)?.into_work()))
}

fn fill(parameters: In<FillParameters>) -> Result<Action> {
    Ok(Action::work(parameters.get()?.work()?))
}

fn host(parameters: In<HostParameters>) -> Result<Action> {
    let HostParameters { function, data } = parameters.get()?;
    let function = function.ok_or(Status::InvalidValue)?;
    Ok(Action::HostFunction(Arc::new(move || function(data))))
}

fn child(graph: Handle) -> Result<Action> {
    Ok(Action::Graph(Arc::new(Executable::of(graph, 0)?)))
}

fn allocation(parameters: &Out<AllocationParameters>) -> Result<Action> {
    let given = parameters.get()?;
    let block = memory::reserve(given.pool.device()?, Kind::Graph, given.bytes)?;
    parameters.set(AllocationParameters { address: block.start, ..given })?;
    Ok(Action::Allocate(block))
}

fn free(address: u64) -> Result<Action> {
    let block = heap().containing(address).filter(|block| block.start == address && block.kind == Kind::Graph);
    block.map(Action::Free).ok_or(Status::InvalidValue)
}

/// From `cudaGraphNodeParams`: a type, and at byte 16 that type's own parameters.
fn of_any_type(parameters: In<u64>) -> Result<Action> {
    let own = parameters.after(2);
    match parameters.get()? as u32 {
        0 => kernel(own.cast()),
        1 if is_runtime_call() => copy(own.after(2).cast()),
        2 => fill(own.cast()),
        3 => host(own.cast()),
        4 => child(own.cast().get()?),
        5 => Ok(Action::EMPTY),
        6 => Ok(Action::Wait(own.cast().get()?)),
        7 => Ok(Action::Record(own.cast().get()?)),
        // SAFETY: the call is documented to write the address there.
        10 => allocation(&unsafe { own.cast().writable() }),
        11 => free(own.get()?),
        13 => Err(journal::unsupported("a graph's conditional node")),
        other => Err(journal::unsupported(format!("{} with a node of type {other}", current_call()))),
    }
}

fn add(node: &Out<Handle>, graph: Handle, after: In<Handle>, count: usize, action: Action) -> Result {
    Device::current()?;
    node.set(add_node(graph, after.slice(count)?, &action.held())?)
}

/// Leaves the old action in `new`, to be dropped with no lock held.
fn exchange(old: &mut Action, new: &mut Action) -> Result {
    (old.node_type() == new.node_type()).then(|| std::mem::swap(old, new)).ok_or(Status::InvalidValue)
}

fn set(node: Handle, action: Action) -> Result {
    let mut action = action.held();
    with_graph_of(node, |graph| {
        graph.nodes.get_mut(&node).map_or(Ok(()), |node| exchange(&mut node.action, &mut action))
    })?
}

fn set_in(executable: Handle, node: Handle, action: Action) -> Result {
    let mut action = action.held();
    with_executable(executable, |executable| exchange(&mut executable.node(node)?.action, &mut action))
}

/// Without room for the list, it gives only the count.
fn list(found: &[Handle], room: &Out<Handle>, count: &Out<usize>) -> Result {
    if room.is_null() {
        return count.set(found.len());
    }
    let capacity = count.get()?;
    for index in 0..capacity {
        // SAFETY: the caller said that there is room for so many.
        unsafe { room.element::<Handle>(index) }.set(found.get(index).copied().unwrap_or(Handle::NULL))?;
    }
    count.set(found.len().min(capacity))
}

/// CUDA 13 and the `_v2` calls put the edges' data before an argument, which moves that one place on.
fn after_edge_data<T>(in_older_form: T, in_newer_form: T) -> T {
    if is_cuda_12() && !current_call().ends_with("_v2") { in_older_form } else { in_newer_form }
}

fn edit_edges(graph: Handle, from: In<Handle>, to: In<Handle>, count: usize, is_added: bool) -> Result {
    with_graph(graph, |graph| {
        from.slice(count)?.iter().zip(to.slice(count)?).try_for_each(|(from, to)| {
            let exists = graph.nodes.contains_key(from);
            let node = graph.nodes.get_mut(to).filter(|node| exists && node.after.contains(from) != is_added);
            let after = &mut node.ok_or(Status::InvalidValue)?.after;
            after.retain(|other| other != from);
            after.extend(is_added.then_some(from));
            Ok(())
        })
    })
}

export! {
    fn cudaGraphAddKernelNode | cuGraphAddKernelNode_v2(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, parameters: In<KernelParameters>,
    ) {
        add(&node, graph, after, count, kernel(parameters)?)
    }

    fn cudaGraphAddMemcpyNode(node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, given: In<Copy3D>) {
        add(&node, graph, after, count, copy(given)?)
    }

    fn cudaGraphAddMemcpyNode1D(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, to: u64, from: u64, bytes: u64, kind: u32,
    ) {
        add(&node, graph, after, count, copy_line(to, from, bytes, kind)?)
    }

    fn cudaGraphAddMemcpyNodeToSymbol(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize,
        symbol: usize, from: u64, bytes: u64, offset: u64, kind: u32,
    ) {
        add(&node, graph, after, count, copy_line(copies::within_symbol(symbol, offset, bytes)?, from, bytes, kind)?)
    }

    fn cudaGraphAddMemcpyNodeFromSymbol(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize,
        to: u64, symbol: usize, bytes: u64, offset: u64, kind: u32,
    ) {
        add(&node, graph, after, count, copy_line(to, copies::within_symbol(symbol, offset, bytes)?, bytes, kind)?)
    }

    fn cudaGraphAddMemsetNode | cuGraphAddMemsetNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, parameters: In<FillParameters>,
    ) {
        add(&node, graph, after, count, fill(parameters)?)
    }

    fn cudaGraphAddHostNode | cuGraphAddHostNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, parameters: In<HostParameters>,
    ) {
        add(&node, graph, after, count, host(parameters)?)
    }

    fn cudaGraphAddChildGraphNode | cuGraphAddChildGraphNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, inner: Handle,
    ) {
        add(&node, graph, after, count, child(inner)?)
    }

    fn cudaGraphAddEmptyNode | cuGraphAddEmptyNode(node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize) {
        add(&node, graph, after, count, Action::EMPTY)
    }

    fn cudaGraphAddEventRecordNode | cuGraphAddEventRecordNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle,
    ) {
        add(&node, graph, after, count, Action::Record(event))
    }

    fn cudaGraphAddEventWaitNode | cuGraphAddEventWaitNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, event: Handle,
    ) {
        add(&node, graph, after, count, Action::Wait(event))
    }

    fn cudaGraphAddMemAllocNode | cuGraphAddMemAllocNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, parameters: Out<AllocationParameters>,
    ) {
        add(&node, graph, after, count, allocation(&parameters)?)
    }

    fn cudaGraphAddMemFreeNode | cuGraphAddMemFreeNode(
        node: Out<Handle>, graph: Handle, after: In<Handle>, count: usize, address: u64,
    ) {
        add(&node, graph, after, count, free(address)?)
    }

    fn cudaGraphAddNode | cudaGraphAddNode_v2 | cuGraphAddNode_v2(
        node: Out<Handle>, graph: Handle, after: In<Handle>, fourth: usize, fifth: In<u64>, sixth: In<u64>,
    ) {
        let (count, parameters) = after_edge_data((fourth, fifth), (fifth.address(), sixth));
        add(&node, graph, after, count, of_any_type(parameters)?)
    }

    fn cudaGraphKernelNodeSetParams | cuGraphKernelNodeSetParams_v2(node: Handle, parameters: In<KernelParameters>) {
        set(node, kernel(parameters)?)
    }

    fn cudaGraphMemcpyNodeSetParams(node: Handle, parameters: In<Copy3D>) { set(node, copy(parameters)?) }

    fn cudaGraphMemcpyNodeSetParams1D(node: Handle, to: u64, from: u64, bytes: u64, kind: u32) {
        set(node, copy_line(to, from, bytes, kind)?)
    }

    fn cudaGraphMemsetNodeSetParams | cuGraphMemsetNodeSetParams(node: Handle, parameters: In<FillParameters>) {
        set(node, fill(parameters)?)
    }

    fn cudaGraphHostNodeSetParams | cuGraphHostNodeSetParams(node: Handle, parameters: In<HostParameters>) {
        set(node, host(parameters)?)
    }

    fn cudaGraphNodeSetParams | cuGraphNodeSetParams(node: Handle, parameters: In<u64>) {
        set(node, of_any_type(parameters)?)
    }

    fn cudaGraphExecKernelNodeSetParams | cuGraphExecKernelNodeSetParams_v2(
        executable: Handle, node: Handle, parameters: In<KernelParameters>,
    ) {
        set_in(executable, node, kernel(parameters)?)
    }

    fn cudaGraphExecMemcpyNodeSetParams(executable: Handle, node: Handle, parameters: In<Copy3D>) {
        set_in(executable, node, copy(parameters)?)
    }

    fn cudaGraphExecMemcpyNodeSetParams1D(executable: Handle, node: Handle, to: u64, from: u64, bytes: u64, kind: u32) {
        set_in(executable, node, copy_line(to, from, bytes, kind)?)
    }

    fn cudaGraphExecMemsetNodeSetParams | cuGraphExecMemsetNodeSetParams(
        executable: Handle, node: Handle, parameters: In<FillParameters>,
    ) {
        set_in(executable, node, fill(parameters)?)
    }

    fn cudaGraphExecHostNodeSetParams | cuGraphExecHostNodeSetParams(
        executable: Handle, node: Handle, parameters: In<HostParameters>,
    ) {
        set_in(executable, node, host(parameters)?)
    }

    fn cudaGraphExecChildGraphNodeSetParams | cuGraphExecChildGraphNodeSetParams(
        executable: Handle, node: Handle, inner: Handle,
    ) {
        set_in(executable, node, child(inner)?)
    }

    fn cudaGraphExecNodeSetParams | cuGraphExecNodeSetParams(executable: Handle, node: Handle, parameters: In<u64>) {
        set_in(executable, node, of_any_type(parameters)?)
    }

    fn cudaGraphNodeSetEnabled | cuGraphNodeSetEnabled(executable: Handle, node: Handle, is_enabled: u32) {
        with_executable(executable, |executable| executable.node(node).map(|node| node.is_enabled = is_enabled != 0))
    }

    fn cudaGraphNodeGetEnabled | cuGraphNodeGetEnabled(executable: Handle, node: Handle, is_enabled: Out<u32>) {
        with_executable(executable, |executable| is_enabled.set(executable.node(node)?.is_enabled.into()))
    }

    fn cudaGraphAddDependencies | cudaGraphAddDependencies_v2 | cuGraphAddDependencies_v2(
        graph: Handle, from: In<Handle>, to: In<Handle>, fourth: usize, fifth: usize,
    ) {
        edit_edges(graph, from, to, after_edge_data(fourth, fifth), true)
    }

    fn cudaGraphRemoveDependencies | cudaGraphRemoveDependencies_v2 | cuGraphRemoveDependencies_v2(
        graph: Handle, from: In<Handle>, to: In<Handle>, fourth: usize, fifth: usize,
    ) {
        edit_edges(graph, from, to, after_edge_data(fourth, fifth), false)
    }

    fn cudaGraphDestroyNode | cuGraphDestroyNode(node: Handle) {
        let removed = with_graph_of(node, |graph| {
            graph.nodes.values_mut().for_each(|other| other.after.retain(|&earlier| earlier != node));
            graph.nodes.remove(&node)
        });
        removed.map(drop)
    }

    fn cudaGraphNodeGetType | cuGraphNodeGetType(node: Handle, found: Out<u32>) {
        found.set(with_graph_of(node, |graph| graph.nodes[&node].action.node_type())?)
    }

    fn cudaGraphNodeFindInClone | cuGraphNodeFindInClone(found: Out<Handle>, original: Handle, clone: Handle) {
        with_graph(clone, |clone| {
            found.set(*clone.nodes.iter().find(|(_, node)| node.original == original).ok_or(Status::InvalidValue)?.0)
        })
    }

    fn cudaGraphGetNodes | cuGraphGetNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) {
        with_graph(graph, |graph| list(&Vec::from_iter(graph.nodes.keys().copied()), &nodes, &count))
    }

    fn cudaGraphGetRootNodes | cuGraphGetRootNodes(graph: Handle, nodes: Out<Handle>, count: Out<usize>) {
        with_graph(graph, |graph| {
            let roots = graph.nodes.iter().filter(|(_, node)| node.after.is_empty()).map(|(&handle, _)| handle);
            list(&Vec::from_iter(roots), &nodes, &count)
        })
    }

    fn cudaGraphGetEdges | cudaGraphGetEdges_v2 | cuGraphGetEdges_v2(
        graph: Handle, from: Out<Handle>, to: Out<Handle>, fourth: Out<usize>, fifth: Out<usize>,
    ) {
        let count = after_edge_data(fourth, fifth);
        with_graph(graph, |graph| {
            let edges = graph.nodes.iter().flat_map(|(&to, node)| node.after.iter().map(move |&from| (from, to)));
            let (sources, targets): (Vec<_>, Vec<_>) = edges.unzip();
            list(&sources, &from, &count).and(list(&targets, &to, &count))
        })
    }

    fn cudaGraphNodeGetDependencies | cudaGraphNodeGetDependencies_v2 | cuGraphNodeGetDependencies_v2(
        node: Handle, nodes: Out<Handle>, third: Out<usize>, fourth: Out<usize>,
    ) {
        list(&with_graph_of(node, |graph| graph.nodes[&node].after.clone())?, &nodes, &after_edge_data(third, fourth))
    }

    fn cudaGraphNodeGetDependentNodes | cudaGraphNodeGetDependentNodes_v2 | cuGraphNodeGetDependentNodes_v2(
        node: Handle, nodes: Out<Handle>, third: Out<usize>, fourth: Out<usize>,
    ) {
        let dependents = with_graph_of(node, |graph| {
            Vec::from_iter(graph.nodes.iter().filter(|(_, other)| other.after.contains(&node)).map(|(&other, _)| other))
        });
        list(&dependents?, &nodes, &after_edge_data(third, fourth))
    }
}
