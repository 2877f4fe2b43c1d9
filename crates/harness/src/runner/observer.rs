//! How a run tells its user what is going on.

use crate::Error;

pub trait Observer: Sync {
    fn note(&self, text: &str);

    fn warn(&self, text: &str);

    /// One piece of work has taken this long, and goes on.
    fn still_busy(&self, what: &str, seconds: u64);

    /// Work in about so many steps, which is over when the result is dropped.
    fn begin(&self, what: &str, steps: usize) -> Box<dyn Steps>;

    /// The process is about to end with this error, which cannot be returned.
    fn fatal(&self, error: &Error);
}

pub trait Steps {
    fn reach(&self, done: usize, planned: usize);
}
