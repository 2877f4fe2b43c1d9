//! Runs a grid's clusters, in an order that is shuffled and always the same.
//!
//! If blocks cannot signal each other, batches of them run on all cores. A batch in which two blocks turn out to meet
//! in memory is undone and run again in order, so nothing depends on the number of threads. Otherwise blocks go one
//! after another, and more are started only while those in hand wait on memory.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{DefaultHasher, Hasher},
    ops::Range,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread,
};

use lltm_protocol::{
    Sample, Touched,
    trace::{Trace, WarpTrace},
};

use super::{
    context::{Activity, Common, Grid, Step, Stop, thread_cpu_time},
    findings::Findings,
    printf::MOST_PRINTED_BYTES,
    resident::Resident,
    special::{flatten, unflatten},
    tracing,
};
use crate::{Approximation, Fault, Kernel, Launch, Memory, Outcome, counters::Tally};

/// Rounds in which no block ends, after which more are started although those in hand still write.
const PATIENT_ROUNDS: u32 = 256;
/// A batch has about so many instructions, since histories are compacted between batches.
const BATCH_INSTRUCTIONS: u64 = 1 << 20;
const LEAST_BATCH: u64 = 64;
/// Fewer take less time than starting a thread.
const LEAST_SHARED_INSTRUCTIONS: u64 = 20_000;
/// Clusters are shuffled among so many neighbours.
const MOST_SHUFFLED: u64 = 32;

/// A card starts blocks roughly by their indices. They are shuffled only among neighbours that are resident together,
/// so that one may still wait for those before it.
pub struct StartOrder {
    clusters: u64,
    window: Vec<u8>,
    last_window: Vec<u8>,
}

impl StartOrder {
    pub fn new(clusters: u64, window: u64) -> Self {
        let shuffled = |length: u64| {
            let mut places: Vec<u8> = (0..length as u8).collect();
            // Steps of the golden ratio scatter neighbours, and put the first block after the second.
            places.sort_by_key(|&place| (u32::from(place) + 1).wrapping_mul(0x9e37_79b9));
            places
        };
        Self { clusters, window: shuffled(window), last_window: shuffled(clusters % window) }
    }

    pub fn cluster_at(&self, position: u64) -> u64 {
        let length = self.window.len() as u64;
        let first = position - position % length;
        let places = if first + length > self.clusters { &self.last_window } else { &self.window };
        first + u64::from(places[(position - first) as usize])
    }
}

/// One thread, with the clusters whose memory it reuses.
struct Worker<'a> {
    grid: Grid<'a>,
    spare: Vec<Resident>,
}

/// What one cluster has to tell.
struct Report {
    position: u64,
    findings: Findings,
    printed: Vec<u8>,
    stop: Option<Stop>,
}

/// What the batches so far add up to.
#[derive(Default)]
struct Totals {
    fault: Option<Fault>,
    findings: Findings,
    printed: Vec<u8>,
    instructions: u64,
    tally: Option<Tally>,
    traces: BTreeMap<u64, Vec<WarpTrace>>,
}

fn most_residents(kernel: &Kernel, launch: &Launch) -> u64 {
    let Launch { card, block, cluster, dynamic_shared_bytes, .. } = *launch;
    let blocks = card.resident_blocks(block.iter().product(), kernel.static_shared_bytes() + dynamic_shared_bytes);
    (blocks * card.multiprocessors / cluster.iter().product::<u32>()).max(1).into()
}

/// The clusters that run, unless all do.
fn sampled_clusters(launch: &Launch, clusters: u64) -> Option<BTreeSet<u64>> {
    if let Some(Sample { other_blocks, .. }) = launch.options.sampled {
        // Indices are largest in the last block, and are spread over the others in ways that cannot be known.
        let spread =
            (0..other_blocks).map(|index| (u128::from(clusters) * u128::from(index) / u128::from(other_blocks)) as u64);
        return Some(spread.chain([clusters.saturating_sub(1)]).collect());
    }
    let in_clusters = |sizes: [u32; 3]| std::array::from_fn(|axis| sizes[axis] / launch.cluster[axis]);
    let cluster_of = |&place| flatten(in_clusters(unflatten(place, launch.grid)), in_clusters(launch.grid));
    launch.tracing.skips_others.then(|| launch.tracing.blocks.iter().map(cluster_of).collect())
}

pub fn run(kernel: &Kernel, launch: &Launch, memory: &Memory) -> Outcome {
    let clusters = launch.clusters();
    let sample = sampled_clusters(launch, clusters);
    let window = if sample.is_some() { 1 } else { most_residents(kernel, launch).min(MOST_SHUFFLED) };
    let common = Common::new(kernel, launch, memory, window);
    let mut workers = vec![Worker::new(&common)];
    let mut totals = Totals::default();
    if sample.is_none() && !kernel.program.has_signals && !launch.cooperative {
        run_batches(&common, &mut workers, &mut totals, clusters);
    } else {
        let worker = &mut workers[0];
        let ended = match &sample {
            Some(sample) => worker.run_sample(sample),
            None => worker.run_together(0..clusters),
        };
        let reports = worker.report(0, ended).into_iter().collect();
        totals.add(reports, &mut workers);
    }
    Outcome {
        fault: totals.fault,
        survived: totals.findings.into_faults(),
        footprint: footprint(&workers[0].grid),
        has_released: !workers[0].grid.releases.is_empty(),
        instructions: totals.instructions,
        trace: totals.tally.map(|tally| Trace {
            operations: tracing::operations(kernel, &tally.counters),
            blocks: totals.traces,
            counted_blocks: sample.map_or(clusters, |sample| sample.len() as u64)
                * u64::from(launch.cluster.iter().product::<u32>()),
        }),
        printed: totals.printed,
        approximations: approximations(kernel, &workers),
    }
}

fn run_batches<'a>(common: &'a Common<'a>, workers: &mut Vec<Worker<'a>>, totals: &mut Totals, clusters: u64) {
    static CORES: LazyLock<usize> = LazyLock::new(|| thread::available_parallelism().map_or(1, usize::from));
    let mut threads = Some(common.launch.options.threads).filter(|&threads| threads > 0).unwrap_or(*CORES);
    let mut ended = 0;
    while ended < clusters && totals.fault.is_none() {
        // The first cluster runs alone, to show how long each takes.
        let each = totals.instructions.checked_div(ended).map(|each| each.max(1));
        let count = each.map_or(1, |each| (BATCH_INSTRUCTIONS / each).max(LEAST_BATCH)).min(clusters - ended);
        let is_long = each.is_some_and(|each| each * count >= LEAST_SHARED_INSTRUCTIONS);
        let used = if is_long { threads.min(count as usize) } else { 1 };
        workers.extend((workers.len()..used).map(|_| Worker::new(common)));
        let reports = run_batch(&mut workers[..used], ended..ended + count);
        let visits = workers.iter_mut().map(|worker| &mut worker.grid.visits).collect();
        if common.shadow.must_undo.load(Relaxed) {
            common.shadow.undo(visits);
            common.first_failure.store(u64::MAX, Relaxed);
            Totals::default().add(Vec::new(), workers);
            threads = 1;
        } else {
            ended += count;
            if ended < clusters {
                common.shadow.retire(visits);
            }
            totals.add(reports, workers);
        }
    }
}

fn run_batch(workers: &mut [Worker], positions: Range<u64>) -> Vec<Report> {
    let next = AtomicU64::new(positions.start);
    let is_shared = workers.len() > 1;
    let work = |worker: &mut Worker| {
        let grid = &mut worker.grid;
        let common = grid.common;
        grid.visits.may_undo = is_shared && grid.is_checked;
        grid.ended_blocks = (positions.start * u64::from(grid.launch.cluster.iter().product::<u32>())) as u32;
        grid.limits.counted_until = thread_cpu_time();
        let mut reports = Vec::new();
        loop {
            let position = next.fetch_add(1, Relaxed);
            if position >= positions.end.min(common.first_failure.load(Relaxed))
                || common.shadow.must_undo.load(Relaxed)
            {
                worker.grid.count_time();
                return reports;
            }
            let ended = worker.run_together(position..position + 1);
            if let Err(Stop::Fault(_)) = ended {
                common.first_failure.fetch_min(position, Relaxed);
            }
            reports.extend(worker.report(position, ended));
        }
    };
    let (own, others) = workers.split_first_mut().expect("there is a worker");
    thread::scope(|scope| {
        // If no thread can be started, the others do its share.
        let start = |worker| thread::Builder::new().spawn_scoped(scope, move || work(worker)).ok();
        let others: Vec<_> = others.iter_mut().filter_map(start).collect();
        let mut reports = work(own);
        for other in others {
            reports.extend(other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)));
        }
        reports
    })
}

impl Totals {
    /// Takes the workers' counts too.
    fn add(&mut self, mut reports: Vec<Report>, workers: &mut [Worker]) {
        reports.sort_by_key(|report| report.position);
        for Report { findings, printed, stop, .. } in reports {
            self.findings.append(findings);
            if self.printed.len() < MOST_PRINTED_BYTES {
                self.printed.extend(printed);
            }
            if let Some(Stop::Fault(fault)) = stop {
                self.fault = Some(*fault);
                break;
            }
        }
        for Worker { grid, .. } in workers {
            self.instructions += std::mem::take(&mut grid.instructions);
            grid.limits.next_look = 0;
            self.traces.append(&mut grid.traces);
            if let Some(tally) = &mut grid.tally {
                tally.move_into(
                    self.tally.get_or_insert_with(|| Tally::new(&grid.kernel.program, &grid.launch.tracing)),
                );
            }
        }
    }
}

/// Finds that warps which poll have come back to a state that they were in, with no write between.
#[derive(Default)]
struct Repetition {
    quiet_rounds: u32,
    states: Vec<u64>,
}

impl Repetition {
    /// States are compared in a few rounds after each power of two, since a long loop may be quiet too.
    const ROUNDS_COMPARED: u32 = 8;

    fn is_endless(&mut self, activity: Activity, running: &[Resident]) -> bool {
        self.quiet_rounds = if activity.wrote_memory || activity.polled_outside { 0 } else { self.quiet_rounds + 1 };
        let rounds = self.quiet_rounds;
        if !activity.polled
            || rounds < 2 * Self::ROUNDS_COMPARED
            || rounds - (1 << rounds.ilog2()) >= Self::ROUNDS_COMPARED
        {
            self.states.clear();
            return false;
        }
        let mut hasher = DefaultHasher::new();
        running.iter().for_each(|resident| resident.hash_state(&mut hasher));
        let is_known = self.states.contains(&hasher.finish());
        self.states.push(hasher.finish());
        is_known
    }
}

impl<'a> Worker<'a> {
    fn new(common: &'a Common<'a>) -> Self {
        Self { grid: Grid::new(common), spare: Vec::new() }
    }

    /// None if there is nothing to tell.
    fn report(&mut self, position: u64, ended: Step) -> Option<Report> {
        let Grid { findings, printed, .. } = &mut self.grid;
        let has_news = !findings.is_empty() || !printed.is_empty() || ended.is_err();
        has_news.then(|| Report {
            position,
            findings: std::mem::take(findings),
            printed: std::mem::take(printed),
            stop: ended.err(),
        })
    }

    fn run_together(&mut self, mut unstarted: Range<u64>) -> Step {
        let grid = &mut self.grid;
        let most_residents = most_residents(grid.kernel, grid.launch) as usize;
        let mut running = Vec::new();
        let mut wanted = 1;
        let mut rounds_without_end = 0;
        let mut repetition = Repetition::default();
        let mut retired_at = grid.instructions;
        loop {
            for position in unstarted.by_ref().take(usize::saturating_sub(wanted, running.len())) {
                let mut resident = self.spare.pop().unwrap_or_else(|| Resident::new(grid));
                resident.restart(grid, position);
                running.push(resident);
            }
            if running.is_empty() {
                return Ok(());
            }
            grid.activity = Activity::default();
            running.iter_mut().try_for_each(|resident| resident.take_turn(grid))?;
            let before = running.len();
            self.spare.extend(running.extract_if(.., |resident| resident.has_ended()));
            rounds_without_end = if running.len() < before { 0 } else { rounds_without_end + 1 };
            let is_idle = rounds_without_end > 0 && !grid.activity.made_progress;
            grid.limits.is_stalled = is_idle && (unstarted.is_empty() || wanted == most_residents);
            grid.activity.wrote_memory |= !grid.limits.is_stalled;
            if repetition.is_endless(grid.activity, &running)
                && let Some(stop) = running.iter().find_map(|resident| resident.endless_poll(grid))
            {
                return Err(stop);
            }
            let is_impatient = (rounds_without_end + 1) % PATIENT_ROUNDS == 0;
            if is_idle || is_impatient || (grid.launch.cooperative && !running.is_empty()) {
                wanted = (2 * wanted).min(most_residents);
            }
            let is_between_batches = running.is_empty() && !unstarted.is_empty() && grid.releases.is_empty();
            if is_between_batches && grid.instructions - retired_at >= BATCH_INSTRUCTIONS {
                retired_at = grid.instructions;
                grid.common.shadow.retire(vec![&mut grid.visits]);
            }
        }
    }

    fn run_sample(&mut self, positions: &BTreeSet<u64>) -> Step {
        self.grid.limits.sample_end = self.grid.launch.options.sampled.map_or(u64::MAX, |sample| sample.instructions);
        let mut resident = Resident::new(&self.grid);
        for &position in positions.iter().rev() {
            resident.restart(&self.grid, position);
            while !resident.has_ended() {
                resident.take_turn(&mut self.grid)?;
            }
        }
        Ok(())
    }
}

fn footprint(grid: &Grid) -> Vec<Touched> {
    let mut touched = Vec::new();
    for shadow in grid.common.shadow.all() {
        for (manner, site, bytes) in shadow.footprint() {
            let (file, line) = grid.kernel.lines(grid.kernel.program.sites[site].pc)[0];
            touched.push(Touched {
                bytes,
                access: manner.access,
                is_strong: manner.is_strong,
                is_early: manner.is_early,
                file: file.into(),
                line,
                memory: grid.space.name_with_parameter(&shadow.allocation),
            });
        }
    }
    touched
}

fn approximations(kernel: &Kernel, workers: &[Worker]) -> Vec<Approximation> {
    let sites = kernel.program.approximate.iter().enumerate();
    let ran = sites.filter(|&(index, _)| workers.iter().any(|worker| worker.grid.approximated[index]));
    let mut found: Vec<_> = ran
        .map(|(_, site)| Approximation {
            instruction: site.instruction.clone(),
            place: kernel.place(site.pc, 1),
            bound: site.bound,
        })
        .collect();
    found.sort_by(|a, b| b.bound.total_cmp(&a.bound).then_with(|| a.place.cmp(&b.place)));
    found.dedup();
    found
}
