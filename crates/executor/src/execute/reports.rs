//! The words of reports on races and on poison.

use lltm_protocol::Severity;

use super::{
    address_space::Class,
    context::Context,
    findings::Key,
    poisoning::{Origin, Source},
};
use crate::{
    Fault, FaultKind,
    checks::{Cause, Conflict, Engine, PENDING, Record},
};

/// A byte that a lane has touched.
#[derive(Debug, Clone, Copy)]
pub struct Spot {
    pub region: usize,
    /// From the region's start.
    pub offset: u64,
    pub lane: usize,
}

/// PTX does not say whether memory holds integers or floats, so the bits are read as whichever looks natural.
fn describe_value(bytes: &[u8]) -> String {
    let whole = |value: i64| value.unsigned_abs() < 1 << 23;
    match *bytes {
        [a, b, c, d] if whole(i32::from_le_bytes([a, b, c, d]).into()) => i32::from_le_bytes([a, b, c, d]).to_string(),
        [a, b, c, d] => format!("{:?}", f32::from_le_bytes([a, b, c, d])),
        _ => format!("0x{}", bytes.iter().rev().map(|byte| format!("{byte:02x}")).collect::<String>()),
    }
}

/// A note on a store of `new` that races with an earlier access, which left or found `old`.
pub fn compare_values(new: &[u8], old: &[u8], earlier: Record) -> String {
    let [new_text, old_text] = [new, old].map(describe_value);
    match (earlier.writes(), new == old) {
        (false, _) => format!("\n  this writes {new_text} over {old_text}"),
        (true, false) => format!("\n  this writes {new_text}, and the other left {old_text}"),
        (true, true) if earlier.is_update() => {
            format!("\n  both write {new_text} after reading the old value, so one update is lost; use an atomic")
        }
        (true, true) => format!("\n  both write {new_text}, so a card's result does not depend on their order"),
    }
}

impl Context<'_, '_> {
    /// `byte 8 of shared array`, with its kind of memory and a note that identifies it.
    fn describe_spot(&self, spot: Spot) -> (String, &'static str, String) {
        let region = &self.grid.space.regions[spot.region];
        let space = match region.class {
            Class::Global | Class::Arguments => "global",
            Class::Shared { .. } => "shared",
            Class::Local => "local",
        };
        let note = region.allocation.as_ref().map(|allocation| self.grid.space.identify(allocation));
        (format!("byte {} of {}", spot.offset, region.name), space, note.unwrap_or_default())
    }

    fn race_key(&self, pc: usize, conflict: &Conflict, severity: Severity) -> Key {
        let other_pc = Some(self.grid.kernel.program.sites[conflict.earlier.site()].pc);
        Key { severity, other_pc, ..Key::new(FaultKind::Race, pc) }
    }

    /// `at` is the later access.
    fn describe_race(&self, at: &Origin, conflict: &Conflict, spot: Spot, notes: &str) -> Box<Fault> {
        let grid = &*self.grid;
        let sites = &grid.kernel.program.sites;
        let earlier = conflict.earlier;
        let other = &sites[earlier.site()];
        let what = sites
            .iter()
            .filter(|site| site.pc == at.pc)
            .find(|site| site.may_be_global() == (grid.space.regions[spot.region].class == Class::Global));
        let what = what.or(sites.iter().find(|site| site.pc == at.pc)).map_or("access".into(), |site| site.name());
        let other_place = grid.kernel.place(other.pc, 2);
        let by = match (earlier.block, earlier.queue()) {
            (0, _) => format!("by an earlier block, at {other_place}"),
            (_, Some(_)) => format!("at {other_place}"),
            (block, None) => {
                let thread = 32 * earlier.warp() + conflict.earlier_lane as u16;
                format!("by {}", grid.describe(grid.block_index(u64::from(block) - 1), thread, other.pc))
            }
        };
        let other_access = format!("{} {by}", other.name());
        let (place, space, identity) = self.describe_spot(spot);
        let reason = match conflict.cause {
            Cause::ReadOnlyCache => {
                format!("this read goes through the read-only cache, which need not show the {other_access}")
            }
            Cause::NoProxyFence => format!("no fence.proxy.async separates this {what} from the {other_access}"),
            Cause::Observed | Cause::Counted => {
                format!(
                    "no acquire separates this {what} from the {other_access}; a relaxed or volatile read of the flag needs a fence after it"
                )
            }
            Cause::Unordered if earlier.time == PENDING || earlier.queue().is_some() => {
                let wait = match other.engine {
                    Engine::Product => "wgmma.wait_group",
                    Engine::BulkCopy => "wait for its mbarrier or its bulk group",
                    _ => "cp.async.wait_group",
                };
                format!("no {wait} separates this {what} from the {other_access}")
            }
            Cause::Unordered => format!("no barrier separates this {what} from the {other_access}"),
        };
        let cause = format!("race in {space} memory on {place}: {reason}{notes}{identity}");
        let mut fault = grid.fault(at.block, at.thread, at.pc, FaultKind::Race, &cause);
        // Either access may come first, and it is still one defect.
        let mut places = [std::mem::take(&mut fault.origin), other_place];
        places.sort();
        fault.origin = places.join(" and ");
        fault
    }

    /// For the present operation.
    pub fn note_race(&mut self, conflict: &Conflict, spot: Spot, severity: Severity, notes: impl FnOnce() -> String) {
        self.note(self.race_key(self.pc, conflict, severity), |context| {
            let at = context.origin_here(spot.lane, Source::Race { spot, conflict: *conflict, value: 0 });
            context.describe_race(&at, conflict, spot, &notes())
        });
    }

    /// The present operation has used poison, as `usage` says. The operation that made the poison is blamed.
    pub fn note_use(&mut self, origin: Origin, usage: &str) {
        let key = match &origin.source {
            Source::Race { conflict, .. } => self.race_key(origin.pc, conflict, Severity::Fault),
            Source::Unwritten { .. } => Key::new(FaultKind::Uninitialised, origin.pc),
            Source::AbsentLane(_) => Key::new(FaultKind::Divergence, origin.pc),
            Source::DivisionByZero => Key::new(FaultKind::Crash, origin.pc),
        };
        self.note(key, |context| {
            let used = format!("{usage} at {}", context.grid.kernel.place(context.pc, 2));
            let cause = match origin.source {
                Source::Race { spot, ref conflict, value } => {
                    let site = context.grid.kernel.program.sites.iter().find(|site| site.pc == origin.pc);
                    let value = describe_value(&value.to_le_bytes()[..site.map_or(4, |site| site.bytes.min(8)) as usize]);
                    return context.describe_race(&origin, conflict, spot, &format!("\n  it read {value} here, which {used}"));
                }
                Source::Unwritten { spot, .. } => {
                    let (place, space, identity) = context.describe_spot(spot);
                    format!("read of uninitialised {space} memory: {place}\n  the value {used}{identity}")
                }
                Source::AbsentLane(lane) => {
                    format!("divergent warp operation: a shuffle reads lane {lane}, which takes no part in it\n  the value {used}")
                }
                Source::DivisionByZero => format!("integer division by zero\n  the result {used}"),
            };
            context.grid.fault(origin.block, origin.thread, origin.pc, key.kind, &cause)
        });
    }
}
