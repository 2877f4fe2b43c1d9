//! The search itself: the default, then candidates while time lasts, then a final among the best.

use std::{collections::HashSet, process::Command, thread, time::Instant};

use super::{
    Entry, Event, Fault, Key, Log, Outcome, Pass, Request, Space, Standing, Strategy, Subject, Tried, judge,
    protocol::{Effort, Job, Measured, Opened, Verdict},
    runner::Runner,
    standing::loses,
    subject::Prepared,
    winners,
};
use crate::{
    Error, Result, interrupt,
    op::Settings,
    report::{
        ClockKind,
        statistics::{Design, Estimate, median},
    },
};

const FINALISTS: usize = 6;
/// Of a pass's time. The rest is for the final, which also builds and checks.
const SEARCH_SHARE: f64 = 0.75;
const FINAL_SHARE: f64 = 0.15;
const MOST_FINAL_SECONDS: f64 = 2.0;
/// A candidate is given up when even its fastest run has less than this share of the best one's speed.
const CLEAR_LOSS: f64 = 0.8;
const MOST_COMPILERS: usize = 16;
/// For timing the winner against the default by one more clock.
const SECONDS_FOR_ANOTHER_CLOCK: f64 = 0.2;

pub struct Options {
    pub request: Request,
    pub seed: u64,
    /// Seconds for all shapes together.
    pub budget: Option<f64>,
    /// For each pass and shape, those in the log included.
    pub most_candidates: usize,
    pub time_limit: f64,
    pub retry_failed: bool,
}

pub enum Progress<'a> {
    /// The standing holds what the log had.
    Began {
        standing: &'a Standing,
        size: usize,
    },
    Tried {
        standing: &'a Standing,
        tried: &'a Tried,
    },
    Warning(String),
}

/// The result for one shape.
pub struct Tuned {
    /// Each with the size of its space.
    pub standings: Vec<(Standing, usize)>,
    /// The passes' choices together, checked once more as a whole. Absent if no final was held.
    pub winner: Option<Settings>,
    /// The clocks, beside the search's own, by which the winner does not lose to the default.
    pub other_clocks: Vec<ClockKind>,
}

pub struct Tuner<'a, S> {
    /// One for each shape.
    subjects: &'a [S],
    options: Options,
    worker: Runner,
    log: Option<Log>,
    earlier: Vec<Entry>,
    began: Instant,
    /// The one in hand.
    subject: &'a S,
    /// The GPU's, which the worker tells.
    architecture: Option<u32>,
}

type Report<'r> = &'r mut dyn FnMut(Progress);

impl<'a, S: Subject> Tuner<'a, S> {
    /// `worker` starts a process that calls [`serve`](super::serve) with the same subjects, of which there is at least one.
    pub fn new(subjects: &'a [S], options: Options, worker: Command) -> Self {
        let worker = Runner::new(worker);
        let began = Instant::now();
        let subject = &subjects[0];
        Self { subjects, options, worker, log: None, earlier: Vec::new(), began, subject, architecture: None }
    }

    /// Writes to the log from now on, and takes the `earlier` entries as done.
    pub fn resume(&mut self, log: Log, earlier: Vec<Entry>) {
        (self.log, self.earlier) = (Some(log), earlier);
    }

    pub fn is_out_of_time(&self) -> bool {
        self.options.budget.is_some_and(|budget| self.now() >= budget)
    }

    /// Tunes the shape at `place`, with its share of the time that is left.
    pub fn tune(&mut self, place: usize, report: Report) -> Result<Tuned> {
        self.subject = &self.subjects[place];
        let spaces = self.options.request.spaces(self.subject)?;
        let Opened { key, architecture } = self.worker.open(place)?;
        if key.source != self.subject.source_hash() {
            return Err(Error::Invalid(format!("{} changed during the search", key.name)));
        }
        self.architecture = architecture;
        let deadline = self.end_of_share(self.options.budget.unwrap_or(f64::INFINITY), self.subjects.len() - place);
        let mut standings = Vec::new();
        for (index, space) in spaces.iter().enumerate() {
            let seconds = self.end_of_share(deadline, spaces.len() - index) - self.now();
            let mut standing = self.recall(&key, space);
            report(Progress::Began { standing: &standing, size: space.points.len() });
            self.search(space, &mut standing, self.now() + SEARCH_SHARE * seconds, report)?;
            if self.options.request.shard.is_none() {
                self.decide(&mut standing, (FINAL_SHARE * seconds).clamp(0.0, MOST_FINAL_SECONDS), report)?;
            }
            standings.push((standing, space.points.len()));
        }
        let winner = self.combine(&key, &standings, report)?;
        let other_clocks = winner.as_ref().map_or(Ok(Vec::new()), |winner| self.try_other_clocks(winner))?;
        if self.subject.is_emulated() {
            // The virtual GPU has gone through all that a card does, and none of its times may leave here.
            let standings = standings.into_iter().map(|(standing, size)| (standing.without_times(), size)).collect();
            return Ok(Tuned { standings, winner: None, other_clocks: Vec::new() });
        }
        Ok(Tuned { standings, winner, other_clocks })
    }

    fn now(&self) -> f64 {
        self.began.elapsed().as_secs_f64()
    }

    fn end_of_share(&self, deadline: f64, shares: usize) -> f64 {
        self.now() + (deadline - self.now()) / shares as f64
    }

    /// What the log knows of this space.
    fn recall(&self, key: &Key, space: &Space) -> Standing {
        let members: HashSet<&str> = space.points.iter().map(|point| &*point.settings).chain([""]).collect();
        let mut standing = Standing::new(key.clone(), space.pass);
        for Entry { event, .. } in self.earlier.iter().filter(|entry| entry.key == *key && entry.pass == space.pass) {
            let stands = match event {
                Event::Default(tried) | Event::Candidate(tried) => {
                    members.contains(&*tried.settings) && !(self.options.retry_failed && tried.fault().is_some())
                }
                Event::Final { finalists } => {
                    self.options.request.shard.is_none()
                        && self.subject.has_complete_key()
                        && finalists.iter().all(|finalist| members.contains(&*finalist.settings))
                }
            };
            if stands {
                standing.add(event.clone());
            }
        }
        standing
    }

    fn search(&mut self, space: &Space, standing: &mut Standing, deadline: f64, report: Report) -> Result<()> {
        let mut strategy = Strategy::new(space, self.options.seed, |settings| standing.find(settings).is_some());
        // Compilers run side by side, but never while anything is timed.
        let cores = thread::available_parallelism().map_or(1, usize::from).min(MOST_COMPILERS);
        let width = if self.subject.target().is_some() { cores } else { 1 };
        loop {
            let best = standing.ranked().into_iter().chain(standing.by_estimate().into_iter().map(|(tried, _)| tried));
            let leaders: Vec<&str> = best.take(2).map(|tried| &*tried.settings).collect();
            let room = self.options.most_candidates.saturating_sub(standing.candidates.len());
            let room = if self.now() < deadline { room } else { 0 };
            let picks = std::iter::from_fn(|| strategy.next(&leaders)).take(room);
            let batch: Vec<&str> =
                standing.default.is_none().then_some("").into_iter().chain(picks).take(width).collect();
            if batch.is_empty() {
                return Ok(());
            }
            for (settings, prepared) in batch.iter().zip(self.prepare(&batch, space.pass)?) {
                let tried = match prepared {
                    Ok(resources) => Tried { resources, ..self.screen(settings, standing)? },
                    Err(outcome) => Tried::new(settings, outcome),
                };
                self.file(standing, tried, report)?;
            }
        }
    }

    fn prepare(&self, batch: &[&str], pass: Pass) -> Result<Vec<Prepared>> {
        let subject = self.subject;
        let architecture = self.architecture;
        let prepared = thread::scope(|scope| {
            let start = |settings: &&str| {
                let settings = settings.parse();
                scope.spawn(move || subject.prepare(&settings?, pass, architecture))
            };
            let threads: Vec<_> = batch.iter().map(start).collect();
            threads
                .into_iter()
                .map(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
                .collect()
        });
        interrupt::check().and(prepared)
    }

    /// Checks one candidate, and times it in turns with the default.
    fn screen(&mut self, settings: &str, standing: &Standing) -> Result<Tried> {
        let cutoff = standing.ranked().first().and_then(|best| best.speed_up()).map(|best| best * CLEAR_LOSS);
        let effort = if self.subject.is_on_emulator() { Effort::Count } else { Effort::Screen { cutoff } };
        let entrants: Vec<&str> = standing.default_is_timed().then_some("").into_iter().chain([settings]).collect();
        let Measured { samples, stopped_early, counters, estimate } =
            match self.run(&entrants, standing.pass, effort)? {
                Ok(measured) => measured,
                Err((fault, cause)) => return Ok(Tried::new(settings, fault.because(cause))),
            };
        let Some(own) = samples.last() else {
            return Ok(Tried { counters, estimate, ..Tried::new(settings, Outcome::Verified) });
        };
        let speed_up = entrants[0].is_empty().then(|| Estimate::of_ratio(&samples[0], own, Design::InTurns).value);
        Ok(Tried::new(settings, Outcome::Timed { seconds: median(own), speed_up, runs: own.len(), stopped_early }))
    }

    /// Holds finals until the one that leads is confirmed.
    fn decide(&mut self, standing: &mut Standing, seconds: f64, report: Report) -> Result<()> {
        loop {
            self.hold_final(standing, seconds, report)?;
            let Some(leader) = standing.leader().map(String::from) else { return Ok(()) };
            let Err((fault, cause)) = self.run(&[&leader], standing.pass, Effort::Confirm)? else { return Ok(()) };
            self.file(standing, Tried::new(&leader, fault.because(cause)), report)?;
        }
    }

    fn hold_final(&mut self, standing: &mut Standing, seconds: f64, report: Report) -> Result<()> {
        loop {
            let ranked = standing.ranked();
            let best = ranked.iter().map(|tried| &*tried.settings).filter(|settings| !settings.is_empty());
            let best: Vec<&str> = best.take(FINALISTS).collect();
            let was_in_final = |settings: &&str| standing.finalists.iter().any(|found| found.settings == *settings);
            if best.iter().all(was_in_final) {
                return Ok(());
            }
            // Another machine may have measured them, so they need not be compiled here yet.
            self.prepare(&best, standing.pass)?;
            let entrants: Vec<&str> = standing.default_is_timed().then_some("").into_iter().chain(best).collect();
            let cause = match self.run(&entrants, standing.pass, Effort::Final { seconds })? {
                Ok(Measured { samples, .. }) => {
                    let sampled: Vec<_> = entrants.into_iter().zip(samples.iter().map(Vec::as_slice)).collect();
                    return self.record(standing, Event::Final { finalists: judge(&sampled) });
                }
                Err((_, cause)) => cause,
            };
            let Some(culprit) = self.find_culprit(&entrants, standing.pass, seconds)? else {
                report(Progress::Warning(format!("the final failed, so nothing is chosen: {cause}")));
                return Ok(());
            };
            self.file(standing, culprit, report)?;
        }
    }

    /// The first that fails a final of its own.
    fn find_culprit(&mut self, entrants: &[&str], pass: Pass, seconds: f64) -> Result<Option<Tried>> {
        for &settings in entrants {
            let effort = Effort::Final { seconds: 2.0 * seconds / entrants.len() as f64 };
            if let Err((fault, cause)) = self.run(&[settings], pass, effort)? {
                return Ok(Some(Tried::new(settings, fault.because(cause))));
            }
        }
        Ok(None)
    }

    /// A pass that had no final keeps what is stored for it.
    fn combine(&mut self, key: &Key, standings: &[(Standing, usize)], report: Report) -> Result<Option<Settings>> {
        let choices: Vec<_> = standings.iter().filter_map(|(found, _)| Some((found.pass, found.chosen()?))).collect();
        if choices.is_empty() {
            return Ok(None);
        }
        let stored = winners::load(key).ok().flatten().filter(|winner| winner.key == *key);
        let mut winner: Settings = stored.and_then(|winner| winner.settings.parse().ok()).unwrap_or_default();
        if winner.iter().any(|(name, _)| Pass::of(name) == Pass::Both) {
            winner = Settings::default();
        }
        for &(pass, chosen) in &choices {
            winner.retain(|name| !pass.includes(Pass::of(name)));
            chosen.settings.parse::<Settings>()?.iter().for_each(|(name, value)| winner.set(name, value.clone()));
        }
        let text = winner.to_string();
        if choices.iter().any(|(_, confirmed)| confirmed.settings == text) {
            return Ok(Some(winner));
        }
        let is_allowed = text.is_empty() || self.options.request.allows(self.subject, &winner)?;
        let attempt = match is_allowed {
            true => self.run(&[&text], Pass::Both, Effort::Confirm)?,
            false => Err((Fault::Dropped, "they break --require".into())),
        };
        if let Err((_, cause)) = &attempt {
            report(Progress::Warning(format!("the passes' choices fail together ({text}), so none wins: {cause}")));
        }
        Ok(attempt.ok().map(|_| winner))
    }

    /// Kernels that are faster by one clock can be slower by another: events, for one, leave out the cost of launching.
    fn try_other_clocks(&mut self, winner: &Settings) -> Result<Vec<ClockKind>> {
        let own = self.subject.clock_kind();
        let settings = winner.to_string();
        let has_others = self.subject.device().is_cuda() && !settings.is_empty();
        let effort = Effort::Final { seconds: SECONDS_FOR_ANOTHER_CLOCK };
        let mut held = Vec::new();
        for clock in ClockKind::ALL.into_iter().filter(|&clock| has_others && clock != own) {
            match self.run_by(clock, &["", &settings], Pass::Both, effort) {
                Ok(Ok(Measured { samples, .. })) => held.extend((!loses(&samples[1], &samples[0])).then_some(clock)),
                // The winner has passed its check, so it has nothing to lose to if it runs alone.
                Ok(Err(_)) => {
                    let alone = self.run_by(clock, &[&settings], Pass::Both, effort);
                    held.extend(matches!(alone, Ok(Ok(_))).then_some(clock));
                }
                // This clock cannot time this shape.
                Err(Error::Invalid(_)) => {}
                Err(other) => return Err(other),
            }
        }
        Ok(held)
    }

    fn run(&mut self, entrants: &[&str], pass: Pass, effort: Effort) -> Result<Verdict> {
        self.run_by(self.subject.clock_kind(), entrants, pass, effort)
    }

    fn run_by(&mut self, clock: ClockKind, entrants: &[&str], pass: Pass, effort: Effort) -> Result<Verdict> {
        // The emulator has a limit of its own in CPU time, and names the line. It should get there first.
        let limit = self.options.time_limit * if self.subject.is_on_emulator() { 4.0 } else { 1.0 };
        let job = Job {
            settings: entrants.iter().map(|settings| settings.parse()).collect::<Result<_>>()?,
            pass,
            effort,
            clock,
        };
        self.worker.run(job, limit + self.subject.allowance())
    }

    fn record(&self, standing: &mut Standing, event: Event) -> Result<()> {
        let logged = if self.subject.is_emulated() { event.without_times() } else { Some(event.clone()) };
        if let (Some(log), Some(event)) = (&self.log, logged) {
            log.append(&Entry { key: standing.key.clone(), pass: standing.pass, event })?;
        }
        standing.add(event);
        Ok(())
    }

    fn file(&self, standing: &mut Standing, tried: Tried, report: Report) -> Result<()> {
        let kind = if tried.settings.is_empty() { Event::Default } else { Event::Candidate };
        self.record(standing, kind(tried.clone()))?;
        let tried = &if self.subject.is_emulated() { tried.without_times() } else { tried };
        report(Progress::Tried { standing, tried });
        Ok(())
    }
}
