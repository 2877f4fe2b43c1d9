//! The verdicts of a check as JSON.

use serde_json::{Value, json};

use super::{CaseReport, Failure, Outcome, Verdict};
use crate::{
    Error,
    op::{Defect, kind_name},
};

const FORMAT: &str = "lltm-check";
const VERSION: u64 = 1;

/// `error` is what the command ends with.
pub fn check_report(verdicts: &[Verdict], error: Option<&Error>) -> Value {
    let outcome = match error {
        None => Outcome::Ok,
        Some(Error::Failed(_)) => Outcome::Failed,
        Some(_) => Outcome::NotJudged,
    };
    json!({
        "format": FORMAT,
        "version": VERSION,
        "verdict": outcome,
        "reason": error.map(Error::to_string),
        "implementations": verdicts.iter().map(implementation).collect::<Vec<_>>(),
        "findings": verdicts.iter().flat_map(findings).collect::<Vec<_>>(),
    })
}

fn implementation(verdict: &Verdict) -> Value {
    json!({
        "name": verdict.name,
        "verdict": verdict.outcome(),
        "reason": verdict.why_not_judged,
        "emulated": verdict.is_emulated,
        "has_backward": verdict.has_backward,
        "share_of_tolerance": verdict.largest_error,
        "kernels": verdict.kernels,
        "notes": verdict.caveats,
        "cases": verdict.cases.iter().map(case).collect::<Vec<_>>(),
    })
}

fn case(CaseReport { label, dimensions, kind, outcome, reason }: &CaseReport) -> Value {
    let sizes = dimensions.sizes.iter().cloned().chain(dimensions.steps.map(|steps| ("steps".into(), steps)));
    json!({
        "label": label,
        "sizes": sizes.collect::<Value>(),
        "dtype": kind.map(kind_name),
        "verdict": outcome,
        "reason": reason,
    })
}

/// In the form of the virtual GPU's findings, with the implementation and the case.
fn findings(verdict: &Verdict) -> Vec<Value> {
    let finding = |kind: &str, severity: &str, message: &str, origin: &str, count: usize, case: Option<&str>| {
        let (file, line) = place(origin).unzip();
        json!({
            "kind": kind,
            "severity": severity,
            "message": message,
            "kernel": verdict.kernels.iter().flatten().find(|name| message.contains(&format!("kernel {name}"))).map_or("", String::as_str),
            "file": file.unwrap_or_default(),
            "line": line.unwrap_or_default(),
            "count": count,
            "test": null,
            "implementation": verdict.name,
            "case": case,
        })
    };
    let faults = verdict.failures.iter().map(|Failure { label, fault, count }| {
        let origin = match &fault.defect {
            Defect::Kernel { origin, .. } | Defect::Exception { origin } => origin,
            _ => "",
        };
        finding(&kind_of(&fault.defect), "fault", &fault.message, origin, *count, Some(label))
    });
    let doubt = verdict.why_not_judged.iter().map(|reason| finding("not-judged", "not judged", reason, "", 1, None));
    faults.chain(doubt).collect()
}

fn kind_of(defect: &Defect) -> String {
    match defect {
        Defect::Kernel { kind, .. } => kind.name(),
        Defect::Answer(_) => "wrong-answer",
        Defect::Guard => "stray-write",
        Defect::Launch => "launch",
        Defect::Stream => "unfinished-result",
        Defect::Ownership => "borrowed-result",
        Defect::NoBackward => "no-backward",
        Defect::Exception { .. } => "exception",
        Defect::Death { .. } => "crash",
        Defect::Hang => "hang",
    }
    .into()
}

/// The first `FILE:LINE` of an origin.
fn place(origin: &str) -> Option<(&str, u64)> {
    origin.match_indices(':').find_map(|(colon, _)| {
        let digits = origin[colon + 1..].split(|letter: char| !letter.is_ascii_digit()).next()?;
        Some((&origin[..colon], digits.parse().ok()?))
    })
}
