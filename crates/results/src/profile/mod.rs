//! A profile, as a person reads it.

pub mod counts;
pub mod estimates;

use std::path::Path;

use lltm_protocol::{KernelProfile, Profile};
use serde::Deserialize;

use crate::{
    Error, Result, files,
    table::{Style, Table},
    text::printable,
};

const MOST_BYTES: u64 = 64 << 20;
/// No count of a real launch is larger, and sums of such counts cannot overflow.
const LARGEST_COUNT: u64 = 1 << 56;

/// One paragraph.
pub enum Part {
    Text(String),
    Table(Table),
    /// A list.
    Remarks(Vec<String>),
}

/// `name (3x)`, for one that was launched three times.
fn label(kernel: &KernelProfile) -> String {
    if kernel.launches == 1 { kernel.name.clone() } else { format!("{} ({}x)", kernel.name, kernel.launches) }
}

pub fn own_kernels(profile: &Profile) -> impl Iterator<Item = &KernelProfile> {
    profile.kernels.iter().filter(|kernel| !kernel.is_library())
}

pub fn parts(profile: &Profile) -> Vec<Part> {
    let failure = |cause: &String| format!("The counts may be partial, and nothing is estimated: {}", printable(cause));
    let mut parts = Vec::from_iter(profile.failure.as_ref().map(failure).map(Part::Text));
    if own_kernels(profile).next().is_none() {
        parts.push(Part::Text("No kernel was launched, other than a library's.".into()));
    } else {
        parts.push(Part::Table(counts::kernels(profile)));
        parts.extend(Some(counts::machine_code(profile)).filter(|table| !table.rows.is_empty()).map(Part::Table));
        let waste = counts::waste(profile);
        parts.push(if waste.is_empty() { Part::Text("No line wastes much.".into()) } else { Part::Remarks(waste) });
    }
    if let Some(card) = profile.card.filter(|_| !profile.kernels.is_empty()) {
        parts.push(Part::Text(format!("Times are {}.", estimates::disclaimer(card))));
        parts.push(Part::Table(estimates::table(profile)));
        parts.extend(Some(estimates::causes(profile)).filter(|causes| !causes.is_empty()).map(Part::Remarks));
    }
    parts
}

/// Two profiles' totals, each with its name, and which is likely faster if both are for one card.
pub fn comparison(sides: [(&str, &Profile); 2]) -> Vec<Part> {
    let card = sides[0].1.card.filter(|&card| sides[1].1.card == Some(card));
    let verdict = card.map(|card| Part::Remarks(vec![estimates::verdict(card, sides)]));
    [Part::Table(counts::side_by_side(sides))].into_iter().chain(verdict).collect()
}

/// What a reader must know of these profiles, to be said once after them.
pub fn caveat(profiles: &[&Profile]) -> Part {
    let kernels = || profiles.iter().flat_map(|profile| own_kernels(profile));
    let mut lines = Vec::new();
    if kernels().any(|kernel| kernel.is_sampled) {
        lines.push("Counts are scaled up from a few blocks, and the program's results are not valid.".into());
    }
    let has_failed = profiles.iter().any(|profile| profile.failure.is_some());
    if !has_failed && kernels().any(|kernel| kernel.resources.is_none()) {
        lines.push("Some kernels are counted in PTX alone: ptxas or nvdisasm is missing.".into());
    }
    lines.push(match profiles.iter().find_map(|profile| profile.card) {
        Some(card) => estimates::accuracy(card),
        None if has_failed => "These are counts, and none of them is a time.".into(),
        None => "These are counts, and none of them is a time. --card adds an estimate.".into(),
    });
    Part::Text(lines.join("\n"))
}

/// All of it, for a terminal.
pub fn text(profile: &Profile) -> String {
    let render = |part| match part {
        Part::Text(text) => text,
        Part::Table(table) => table.render(Style::Terminal),
        Part::Remarks(remarks) => remarks.iter().map(|remark| printable(remark)).collect::<Vec<_>>().join("\n"),
    };
    parts(profile).into_iter().chain([caveat(&[profile])]).map(render).collect::<Vec<_>>().join("\n\n")
}

#[derive(Deserialize)]
struct Header {
    format: String,
    /// Any value, so that a profile with a bad one is still refused as a profile.
    #[serde(default)]
    version: serde_json::Value,
}

fn header(text: &str) -> Option<Header> {
    serde_json::from_str(text).ok().filter(|header: &Header| header.format == Profile::FORMAT)
}

pub fn is_profile(path: &Path) -> bool {
    files::read_text(path, MOST_BYTES).is_ok_and(|text| header(&text).is_some())
}

pub fn read(path: &Path) -> Result<Profile> {
    let text = files::read_text(path, MOST_BYTES)?;
    let known = Profile::default().version;
    let refuse = |cause: String| Error::file(path, printable(&cause));
    match header(&text) {
        None => return Err(refuse("not a whole profile: expected the JSON that `profile --json` writes".into())),
        Some(Header { version, .. }) if version.as_u64().is_some_and(|version| version > known.into()) => {
            return Err(refuse(format!(
                "version {version} is newer than {known}, which this lltm-bench reads; upgrade it"
            )));
        }
        Some(_) => {}
    }
    let profile: Profile = serde_json::from_str(&text).map_err(|cause| refuse(format!("not a profile: {cause}")))?;
    let mut sum = lltm_protocol::Counters::default();
    for kernel in &profile.kernels {
        let counters = kernel.lines.iter().map(|line| line.counters).chain([kernel.counters]);
        sum = counters.fold(sum, |sum, counters| sum.zip(counters, |a, b| a.saturating_add(b).min(LARGEST_COUNT)));
        let is_timed = kernel.estimate.as_ref().map_or(profile.card.is_none(), |found| found.estimated_seconds > 0.0);
        if !is_timed {
            return Err(refuse(format!("kernel {} lacks an estimate above 0", kernel.name)));
        }
    }
    if sum.zip(sum, |count, _| count % LARGEST_COUNT) != sum {
        return Err(refuse(format!("its counts add up to more than {LARGEST_COUNT}")));
    }
    Ok(profile)
}
