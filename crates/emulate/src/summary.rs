//! What a run's findings come to: its closing summary, its JSON and its verdict.

use lltm_protocol::{FaultKind, Severity, journal::Finding};
use serde::Serialize;

use crate::{Error, Journal, Result};

/// The findings of one run.
pub struct Summary {
    /// Worst first, and otherwise in the order in which they were found.
    kept: Vec<Finding>,
    ignored: usize,
    lost: u64,
    is_strict: bool,
}

#[derive(Serialize)]
struct StoredFinding<'a> {
    kind: &'static str,
    severity: Severity,
    message: &'a str,
    kernel: &'a str,
    file: &'a str,
    line: u32,
    count: u64,
    test: Option<&'a str>,
}

#[derive(Serialize)]
struct Stored<'a> {
    format: &'static str,
    version: u32,
    findings: Vec<StoredFinding<'a>>,
    ignored: usize,
    lost: u64,
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

fn headline(finding: &Finding) -> &str {
    finding.fault.message.lines().next().unwrap_or_default()
}

impl Summary {
    pub fn new(journal: &Journal, is_strict: bool) -> Self {
        let mut kept: Vec<Finding> = journal.findings.iter().filter(|finding| !finding.is_ignored).cloned().collect();
        kept.sort_by_key(|finding| std::cmp::Reverse(finding.fault.severity));
        Self { ignored: journal.findings.len() - kept.len(), kept, lost: journal.lost, is_strict }
    }

    fn with(&self, severity: Severity) -> impl Iterator<Item = &Finding> {
        self.kept.iter().filter(move |finding| finding.fault.severity == severity)
    }

    /// It is empty if nothing was found. The command may have hidden its stderr, so each cause is named again.
    pub fn text(&self) -> String {
        if self.kept.is_empty() && self.ignored == 0 {
            return String::new();
        }
        // Only now is it known that nobody read these.
        let unread = self.kept.iter().filter(|finding| finding.fault.kind == FaultKind::UnreadError);
        let mut text: String = unread.map(|finding| format!("lltm-emulate: {finding}\n")).collect();
        let mut totals = vec![
            counted(self.with(Severity::Fault).count(), "fault"),
            counted(self.with(Severity::Warning).count(), "warning"),
        ];
        let others = [
            (self.with(Severity::NotJudged).count(), "not judged"),
            (self.ignored, "left out by --ignore"),
            (self.lost as usize, "more that could not be kept"),
        ];
        totals.extend(others.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")));
        text += &format!("summary: {}\n", totals.join(", "));
        for finding in &self.kept {
            let fault = &finding.fault;
            let mut details = vec![fault.kind.name().to_owned()];
            details.extend((!fault.file.is_empty()).then(|| format!("{}:{}", fault.file, fault.line)));
            details.extend((fault.count > 1).then(|| format!("{} times", fault.count)));
            details.extend(finding.test.clone());
            text += &format!("  {} [{}]: {}\n", finding.heading(), details.join(", "), headline(finding));
        }
        text
    }

    pub fn stored(&self) -> impl Serialize {
        let findings = self.kept.iter().map(|Finding { fault, test, .. }| StoredFinding {
            kind: fault.kind.name(),
            severity: fault.severity,
            message: &fault.message,
            kernel: &fault.kernel,
            file: &fault.file,
            line: fault.line,
            count: fault.count,
            test: test.as_deref(),
        });
        Stored {
            format: "lltm-findings",
            version: 1,
            findings: findings.collect(),
            ignored: self.ignored,
            lost: self.lost,
        }
    }

    pub fn verdict(&self) -> Result<()> {
        if let Some(fault) = self.with(Severity::Fault).next() {
            let subject = if fault.heading() == "kernel fault" { "a kernel" } else { "the program" };
            Err(Error::Failed(format!("{subject} had a fault: {}", headline(fault))))
        } else if let Some(warning) = self.with(Severity::Warning).next().filter(|_| self.is_strict) {
            Err(Error::Failed(format!("with --strict, a warning is a fault: {}", headline(warning))))
        } else if let Some(limitation) = self.with(Severity::NotJudged).next() {
            let cause =
                if limitation.fault.kind == FaultKind::Limit { "not judged" } else { "not supported by the emulator" };
            Err(Error::Invalid(format!("{cause}: {}", headline(limitation))))
        } else {
            Ok(())
        }
    }
}
