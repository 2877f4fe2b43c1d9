//! Which job is running, and a guess at the time left for all of them.

use std::time::Instant;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::{
    cli::output,
    models::timed::{Job, Subject},
    timing::Runs,
};

/// Guesses the time of jobs to come, taking a run's time to follow the size of its activations.
pub struct Forecast {
    runs: Runs,
    /// The seconds of one run and the activation bytes, each summed over the finished jobs.
    seen: (f64, f64),
}

impl Forecast {
    pub fn new(runs: Runs) -> Self {
        Self { runs, seen: (0.0, 0.0) }
    }

    pub fn learn(&mut self, job: &Job, run_seconds: f64) {
        // The size of a user's module is not known, so its pace says nothing about the built-in ones.
        if !matches!(job.subject, Subject::BuiltIn(_)) && self.seen.1 > 0.0 {
            return;
        }
        self.seen = (self.seen.0 + run_seconds, self.seen.1 + job.activation_bytes());
    }

    /// Nothing until a job has finished.
    fn seconds(&self, job: &Job) -> Option<f64> {
        let run = (self.seen.1 > 0.0).then(|| job.activation_bytes() * self.seen.0 / self.seen.1)?;
        let runs = match self.runs {
            Runs::Exactly(runs) | Runs::Spread(runs) => runs as f64,
            Runs::Budget { seconds, least, most } => (seconds / run).clamp(least as f64, most as f64),
            Runs::UntilTight { seconds, most, .. } => (seconds / run).min(most as f64),
        };
        // One more run warms up.
        Some((runs + 1.0) * run)
    }
}

/// A line on stderr for the running job: redrawn on a terminal, and printed once elsewhere.
pub struct Status {
    bar: ProgressBar,
    heading: String,
    started: Instant,
    this_job: Option<f64>,
    later_jobs: Option<f64>,
    /// When the first run was reported, and how many were done by then.
    first_report: Option<(Instant, usize)>,
}

impl Status {
    pub fn start(jobs: &[&Job], position: usize, forecast: &Forecast) -> Self {
        let style = ProgressStyle::with_template("{wide_msg}").unwrap_or_else(|_| ProgressStyle::default_spinner());
        let status = Self {
            bar: ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear),
            heading: format!("[{}/{}] {}", position + 1, jobs.len(), jobs[position].title()),
            started: Instant::now(),
            this_job: forecast.seconds(jobs[position]),
            later_jobs: jobs[position + 1..].iter().map(|job| forecast.seconds(job)).sum(),
            first_report: None,
        };
        if status.bar.is_hidden() {
            output::note(format!("{}{}", status.heading, status.time_left(status.this_job)));
        }
        status
    }

    /// `runs` is the runs done and planned; there are none during warm-up.
    pub fn update(&mut self, runs: Option<(usize, usize)>) {
        let mut this_job = self.this_job.map(|seconds| (seconds - self.started.elapsed().as_secs_f64()).max(0.0));
        let mut stage = "warming up".to_owned();
        if let Some((done, planned)) = runs {
            stage = format!("{done} of {planned} runs");
            let (since, done_then) = *self.first_report.get_or_insert((Instant::now(), done));
            if done > done_then {
                this_job = Some(since.elapsed().as_secs_f64() * (planned - done) as f64 / (done - done_then) as f64);
            }
        }
        self.bar.set_message(format!("{}: {stage}{}", self.heading, self.time_left(this_job)));
    }

    fn time_left(&self, this_job: Option<f64>) -> String {
        match this_job.zip(self.later_jobs).map(|(now, later)| now + later) {
            None => String::new(),
            Some(seconds) if seconds < 100.0 => format!(", about {:.0} s left", seconds.ceil()),
            Some(seconds) => format!(", about {:.0} min left", seconds / 60.0),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::models::ARCHITECTURES;

    #[test]
    fn the_forecast_scales_with_the_batch_and_follows_the_budget() {
        let job = |batch| Job { subject: Subject::BuiltIn(&ARCHITECTURES[0]), shape: vec![batch, 3, 32, 32] };
        let mut forecast = Forecast::new(Runs::Budget { seconds: 5.0, least: 3, most: 1000 });
        assert_eq!(forecast.seconds(&job(1)), None);
        forecast.learn(&job(1), 0.5);
        assert_eq!(forecast.seconds(&job(2)), Some(5.0 + 1.0));
        assert_eq!(forecast.seconds(&job(32)), Some(4.0 * 16.0));
    }
}
