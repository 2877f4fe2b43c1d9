//! The same command in more processes, whose samples join this one's.

use super::{Observer, ResultFiles, Saver};
use crate::{
    Error, Result,
    report::Record,
    worker::{Line, Prints, Timeouts, Worker, this_command},
};

/// Measures here, and then in each other process. What is finished is saved, and warned of, in any case.
///
/// The others get this process's arguments and `--worker`, for which they must call [`serve`].
pub fn gather(
    count: usize,
    saver: &mut Saver,
    observer: &dyn Observer,
    measure: impl FnOnce(&mut Saver) -> Result<()>,
) -> Result<()> {
    if count == 1 {
        return measure(saver);
    }
    saver.with_warnings_last(|saver| {
        measure(saver)?;
        let steps = observer.begin("processes", count);
        for done in 1..count {
            if has_failure(saver.records()) {
                break;
            }
            steps.reach(done, count);
            let mut worker = Worker::start(this_command("--worker"), Prints::Hidden)?;
            // It has the time limits of this process for all that can hang.
            saver.absorb(worker.ask(&(), Timeouts::of(f64::INFINITY)).map_err(Error::from)?)?;
        }
        Ok(())
    })
}

/// The side of a later process.
pub fn serve(observer: &dyn Observer, measure: impl FnOnce(&mut Saver) -> Result<()>) -> Result<()> {
    let line = Line::<()>::connect()?;
    let mut saver = Saver::new(ResultFiles::default(), 0, observer);
    line.next_order();
    let outcome = measure(&mut saver).or_else(|error| if has_failure(saver.records()) { Ok(()) } else { Err(error) });
    line.answer(outcome.map(|()| saver.records()).map_err(Into::into));
    Ok(())
}

fn has_failure(records: &[Record]) -> bool {
    records.iter().any(|record| record.failed.is_some())
}
