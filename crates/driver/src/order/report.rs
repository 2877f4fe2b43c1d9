//! The words for a race between operations.

use std::sync::{Arc, Weak};

use lltm_executor::Allocation;
use lltm_protocol::{Access, Fault, FaultKind, Touched};

use super::{Timeline, history::Record};
use crate::{
    caller::{at, place_in},
    work::{Label, Turn, describe_byte},
};

/// A kernel's own line, or else that of the call.
fn place(label: &Label, touched: &Touched) -> Option<String> {
    if touched.file.is_empty() { label.place() } else { Some(format!("{}:{}", touched.file, touched.line)) }
}

/// `kernel add on stream 2, at my.cu:7`.
fn describe(label: &Label, touched: &Touched, timeline: &Timeline) -> String {
    format!("{} on {}{}", label.name, timeline.name, at(place(label, touched)))
}

pub fn race(turn: &Turn, touched: &Touched, earlier: &Record, timeline: &Arc<Timeline>, address: u64) -> Fault {
    let own = &turn.stamp.timeline;
    let allocation = turn.scene.allocation_at(address);
    let is_recycled = allocation.is_some_and(|allocation| {
        !earlier.allocation.ptr_eq(&Weak::new()) && !earlier.allocation.ptr_eq(&Arc::downgrade(allocation))
    });
    let remedy = if Arc::ptr_eq(own, timeline) {
        "this launch may start early; call cudaGridDependencySynchronize() before the access".into()
    } else if is_recycled {
        let name = &timeline.name;
        format!("the memory was freed and handed out again while {name} was using it; call record_stream, or wait")
    } else {
        format!("{} must wait for {}: by an event, a graph's edge, or synchronising", own.name, timeline.name)
    };
    let memory = if touched.memory.is_empty() { "memory" } else { &touched.memory };
    let (byte, allocated) = describe_byte(address, allocation.map(|found| &**found), memory);
    let message = format!(
        "race on {byte}: nothing orders this {} after the {} by {}\n  in {}{allocated}\n  {remedy}",
        touched.access.name(),
        earlier.touched.access.name(),
        describe(&earlier.label, &earlier.touched, timeline),
        describe(turn.label, touched, own),
    );
    let mut fault = turn.label.fault(FaultKind::Race, message);
    place_in(&mut fault, place(turn.label, touched));
    fault.origin += &format!(" after {}{}", earlier.label.name, at(place(&earlier.label, &earlier.touched)));
    fault
}

pub fn host_race(
    access: Access,
    address: u64,
    allocation: Option<&Allocation>,
    pending: &Record,
    timeline: &Timeline,
    host_place: Option<String>,
) -> Fault {
    let (byte, allocated) = describe_byte(address, allocation, "memory");
    let message = format!(
        "race on {byte}: nothing orders this {} by the host after the {} by {}\n  in host code{}{allocated}\n  \
         the host must first wait for {}, as with cudaStreamSynchronize",
        access.name(),
        pending.touched.access.name(),
        describe(&pending.label, &pending.touched, timeline),
        at(host_place.clone()),
        timeline.name,
    );
    let mut fault = pending.label.fault(FaultKind::Race, message);
    place_in(&mut fault, host_place);
    fault.origin += &at(place(&pending.label, &pending.touched));
    fault
}
