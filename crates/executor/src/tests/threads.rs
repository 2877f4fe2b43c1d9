//! Results and findings do not depend on the number of threads.

use lltm_protocol::Access;

use super::{Bench, kernel_text};
use crate::{FaultKind, Module, Outcome};

const BLOCKS: u32 = 300;

/// Each block is slow enough to be worth a thread, and then runs the body with its index in `%r1`.
fn run(body: &str, threads: usize) -> (Outcome, Vec<u32>) {
    let text = kernel_text(&format!(
        "mov.u32 %r1, %ctaid.x; mov.u32 %r2, 0; slow: add.u32 %r2, %r2, 1; setp.lt.u32 %p1, %r2, 300; @%p1 bra slow; {body}"
    ));
    let mut bench = Bench::new(BLOCKS, 1).with(&[1_u32; BLOCKS as usize]).with(&[0_u32; BLOCKS as usize]);
    bench.launch.options.threads = threads;
    bench.launch.options.profiling = crate::Profiling::Ptx;
    let outcome = bench.run(&Module::parse(&text).unwrap(), "test");
    (outcome, bench.last_buffer())
}

#[track_caller]
fn run_alike(body: &str) -> (Outcome, Vec<u32>) {
    let (alone, values) = run(body, 1);
    for threads in [2, 5] {
        let (shared, shared_values) = run(body, threads);
        assert_eq!((&shared.fault, &shared.survived), (&alone.fault, &alone.survived));
        if alone.fault.is_none() {
            assert_eq!((&shared_values, &shared.trace, &shared.footprint), (&values, &alone.trace, &alone.footprint));
        }
    }
    (alone, values)
}

#[test]
fn independent_blocks() {
    let (outcome, values) =
        run_alike("mad.wide.u32 %out, %r1, 4, %out; ld.u32 %r2, [%in+8]; add.u32 %r2, %r2, %r1; st.u32 [%out], %r2;");
    assert_eq!((outcome.survived, values), (vec![], Vec::from_iter(1..=BLOCKS)));
    let sizes =
        outcome.footprint.iter().map(|touched| (touched.access, touched.bytes.hull().count(), &*touched.memory));
    assert_eq!(
        Vec::from_iter(sizes),
        [(Access::Read, 4, "buffer 0 (parameter 1)"), (Access::Write, 1200, "buffer 1 (parameter 2)")]
    );
}

#[test]
fn blocks_that_race_are_undone_and_run_in_order() {
    let body = "rem.u32 %r3, %r1, 97; mad.wide.u32 %out, %r3, 4, %out; ld.u32 %r2, [%out]; mad.lo.u32 %r2, %r2, 3, %r1; st.u32 [%out], %r2;";
    assert!(run_alike(body).0.survived.iter().any(|fault| fault.kind == FaultKind::Race));
}

#[test]
fn the_first_block_to_fail_is_blamed() {
    let (outcome, _) = run_alike("mad.wide.u32 %out, %r1, 8, %out; st.u32 [%out], %r1;");
    assert_eq!(outcome.fault.map(|fault| fault.kind), Some(FaultKind::IllegalAddress));
}

#[test]
fn blocks_do_not_start_in_the_order_of_their_indices() {
    let (_, mut tickets) =
        run_alike("atom.add.u32 %r2, [%in], 1; mad.wide.u32 %out, %r1, 4, %out; st.u32 [%out], %r2;");
    assert!(tickets[0] > tickets[1]);
    tickets.sort_unstable();
    assert_eq!(tickets, Vec::from_iter(1..=BLOCKS));
}
