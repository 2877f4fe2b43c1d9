//! The cases that a check puts for a user's reference.

use std::rc::Rc;

use super::{Examination, Exception, Observer, Outcome, activity::announce};
use crate::{
    Result,
    check::{Passes, Trial},
    op::Op,
    worker::python::{UserOp, Variation},
};

#[derive(Clone, Copy)]
pub struct AnyOpSuite<'a> {
    pub op: &'a Rc<UserOp>,
    pub passes: Passes,
    pub seed: u64,
    /// No ragged sizes are tried.
    pub has_fixed_shape: bool,
    pub observer: &'a dyn Observer,
}

impl AnyOpSuite<'_> {
    /// Returns what every verdict should say of the cases.
    pub fn put(&self, examination: &mut Examination) -> Result<Vec<String>> {
        let variations = self.op.variations()?;
        let planned = variations.len() + usize::from(!self.has_fixed_shape);
        let steps = self.observer.begin("checking", planned);
        let mut notes = Vec::new();
        for (done, variation) in variations.iter().enumerate() {
            steps.reach(done, planned);
            // A module may have the reference's sizes built in.
            let may_refuse = done == 0 && !self.op.shrunk().is_empty();
            let exception = if may_refuse { Exception::Refuses } else { Exception::Fails };
            if self.put_one(variation, exception, examination)? == Some(Outcome::Refused) {
                notes.push("--fixed-shape keeps the reference's own sizes.".into());
            }
        }
        if !self.op.shrunk().is_empty() {
            let values: Vec<String> = self.op.shrunk().iter().map(|(name, value)| format!("{name}={value}")).collect();
            let values = values.join(",");
            let values = if values.contains(['(', '[']) { format!("'{values}'") } else { values };
            notes.push(format!(
                "The sizes were shrunk to fit a check's time and memory. To repeat them: --set {values}"
            ));
        }
        if self.op.is_random_in_training() {
            notes.push("The reference is random in training mode, so only eval mode is judged.".into());
        }
        if !self.op.can_judge_ties() {
            notes.push("Ties are not tried, since the reference may order equal values either way.".into());
        }
        if !self.has_fixed_shape && !examination.is_over() {
            steps.reach(variations.len(), planned);
            notes.extend(self.put_ragged(examination)?);
        }
        Ok(notes)
    }

    /// All sizes change at once. If that is refused, each changes alone.
    fn put_ragged(&self, examination: &mut Examination) -> Result<Option<String>> {
        let choices = announce(self.observer, "looking for ragged sizes", || self.op.ragged())??;
        let Some((together, alone)) = choices.split_first() else {
            return Ok(Some("No other sizes were tried, since the reference names none that can change.".into()));
        };
        if matches!(
            self.put_one(together, Exception::Refuses, examination)?,
            Some(Outcome::Refused | Outcome::NotJudged)
        ) {
            alone.iter().try_for_each(|choice| self.put_one(choice, Exception::Refuses, examination).map(drop))?;
        }
        Ok(None)
    }

    fn put_one(
        &self,
        variation: &Variation,
        exception: Exception,
        examination: &mut Examination,
    ) -> Result<Option<Outcome>> {
        if examination.is_over() {
            return Ok(None);
        }
        let case = self.op.case(variation, self.seed)?;
        let label = format!("{}{variation}", self.op.label(&case));
        let rigour = self.op.rigour_for(variation);
        let passes = self.op.passes_for(variation, self.passes);
        announce(self.observer, &format!("checking {label}"), || {
            examination.offer(&Trial::new(self.op.clone(), case, rigour, passes)?, &label, exception)
        })?
    }
}
