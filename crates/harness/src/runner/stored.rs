//! Judges the answers that `--inputs` holds beside its inputs, as from a run of the user's own.

use std::path::Path;

use crate::{
    Result,
    check::{Passes, Trial},
    op::{NamedTensors, Part},
    tensors::{self, Selection},
};

#[derive(Debug, Default)]
pub struct StoredAnswers {
    pub right: Vec<String>,
    /// What is wrong with each of the wrong ones.
    pub faults: Vec<String>,
    /// Why each of the others is not judged.
    pub unjudged: Vec<String>,
    /// Keys that are neither inputs nor answers.
    pub ignored: Vec<String>,
}

pub fn judge(path: &Path, trial: &Trial) -> Result<StoredAnswers> {
    let reference = &trial.first;
    let case = &trial.first.case;
    let is_input = |key: &str| case.tensors().any(|(name, _)| name == key);
    let expected = |key: &str| reference.expected().iter().find(|answer| answer.name == key && !is_input(key));
    let Selection { tensors: stored, mut others } = tensors::select(path, |key| expected(key).is_some())?;
    let holds_all = |group: &NamedTensors| group.iter().all(|(name, _)| others.iter().any(|key| key == name));
    let has_inputs = holds_all(&case.inputs);
    let has_incoming = holds_all(&case.incoming);
    others.retain(|key| !is_input(key));

    let mut answers = StoredAnswers { ignored: others, ..StoredAnswers::default() };
    for (answer, found) in stored.iter().filter_map(|(key, found)| Some((expected(key)?, found))) {
        let name = &answer.name;
        let is_forward = answer.part == Part::Forward;
        if trial.passes == if is_forward { Passes::Backward } else { Passes::Forward } {
            continue;
        }
        if !has_inputs || !(is_forward || has_incoming) {
            let lack = if has_inputs { "incoming gradients" } else { "parameters" };
            answers.unjudged.push(format!("its `{name}` is not judged, since the file lacks the {lack} behind it"));
            continue;
        }
        let is_finer = found.is_floating_point() && found.kind().elt_size_in_bytes() > answer.kind.elt_size_in_bytes();
        match crate::check::compare(Some(&found.f_to_kind(if is_finer { answer.kind } else { found.kind() })?), answer)
        {
            Ok(_) => answers.right.push(name.clone()),
            Err(stop) => answers.faults.push(stop.into_fault()?.message),
        }
    }
    Ok(answers)
}
