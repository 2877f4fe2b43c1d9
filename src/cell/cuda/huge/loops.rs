//! Reads and rewrites PTX, so that a block of a huge launch ends soon and still reaches its largest indices.

use std::collections::HashMap;

/// A loop with more rounds than this grows with the shape. Shorter ones may fill tables that others depend on.
const LONG: i32 = 256;
const UNLIMITED: i32 = i32::MAX;
const ROUNDS_ONCE_LONG: i32 = 2;
/// Of the compiler's own labels. Loops in inline assembly are left alone.
const LABEL_PREFIX: &str = "$L__BB";

/// A thread runs each long loop in full once, and only its first rounds after that. Nested loops then cost the sum of
/// their lengths and not the product, and each of them still reaches its end.
pub fn shorten(ptx: &str) -> String {
    functions(ptx).map(shorten_function).collect()
}

/// For x, y and z, whether the kernel reads the size of its grid, as a grid-stride loop does.
pub fn reads_grid_size(ptx: &str, entry: &str) -> [bool; 3] {
    let header = format!(".entry {entry}(");
    let may_run = |function: &&str| function.contains(&header) || !function.contains(".entry ");
    ["x", "y", "z"].map(|axis| functions(ptx).filter(may_run).any(|text| text.contains(&format!("%nctaid.{axis}"))))
}

/// Each with the declarations that come before it.
fn functions(ptx: &str) -> impl Iterator<Item = &str> {
    ptx.split_inclusive("\n\n}\n")
}

struct Branch<'a> {
    line: usize,
    /// As in `%p1` or `!%p1`.
    condition: Option<&'a str>,
    label: &'a str,
    target: usize,
}

fn branches<'a>(lines: &[&'a str]) -> Vec<Branch<'a>> {
    let label = |(line, text): (usize, &&'a str)| Some((text.trim().strip_suffix(':')?, line));
    let labels: HashMap<&str, usize> = lines.iter().enumerate().filter_map(label).collect();
    let branch = |(line, text): (usize, &&'a str)| {
        let words: Vec<&str> = text.split_whitespace().collect();
        let (condition, label) = match words[..] {
            ["bra" | "bra.uni", label] => (None, label),
            [guard, "bra" | "bra.uni", label] => (guard.strip_prefix('@'), label),
            _ => return None,
        };
        let label = label.strip_suffix(';').filter(|label| label.starts_with(LABEL_PREFIX))?;
        Some(Branch { line, condition, label, target: *labels.get(label)? })
    };
    lines.iter().enumerate().filter_map(branch).collect()
}

impl Branch<'_> {
    /// Whether not taking it leaves a loop: it goes back, and nothing else leads into the lines that it spans.
    fn ends_a_loop(&self, all: &[Branch]) -> bool {
        let enters = |other: &Branch| {
            let from_before = other.line < self.target && (self.target + 1..=self.line).contains(&other.target);
            let from_after = other.line > self.line && (self.target..=self.line).contains(&other.target);
            from_before || from_after
        };
        self.target < self.line && !all.iter().any(enters)
    }
}

fn shorten_function(function: &str) -> String {
    let lines: Vec<&str> = function.split_inclusive('\n').collect();
    let Some(opening) = lines.iter().position(|line| *line == "{\n") else { return function.into() };
    let mut rewritten: Vec<String> = lines.iter().map(|&line| line.into()).collect();
    let branches = branches(&lines);
    for branch @ &Branch { line, label, .. } in &branches {
        let Some(condition) = branch.condition.filter(|_| branch.ends_a_loop(&branches)) else { continue };
        let left = format!("%rounds_left_{line}");
        let holds = format!("%holds_{line}");
        rewritten[opening] += &format!(".reg .s32 {left};\n.reg .pred {holds};\nmov.s32 {left}, {UNLIMITED};\n");
        rewritten[line] = format!(
            "sub.s32 {left}, {left}, 1;
            setp.gt.and.s32 {holds}, {left}, 0, {condition};
            @{holds} bra {label};
            setp.lt.s32 {holds}, {left}, {};
            selp.s32 {left}, {ROUNDS_ONCE_LONG}, {UNLIMITED}, {holds};\n",
            UNLIMITED - LONG
        );
    }
    rewritten.concat()
}

#[cfg(test)]
mod tests {
    use super::{reads_grid_size, shorten};

    fn entry(name: &str, body: &str) -> String {
        format!(
            ".entry {name}()\n{{\n{}\n\n}}\n",
            body.replace("; ", ";\n").replace(": ", ":\n").replace('#', "$L__BB")
        )
    }

    #[test]
    fn only_a_branch_that_ends_a_loop_is_rewritten() {
        for (body, loops) in [
            ("#1: #2: @%p bra #2; @%q bra #1;", 2),
            ("#1: @%skips bra #1; @%p bra #1;", 1),
            ("@%p bra #1; #1: ret;", 0),
            ("bra #2; #1: ret; #2: @%p bra #1;", 0),
            ("#1: @%p bra #3; #2: @%q bra #1; #3: bra.uni #2;", 0),
        ] {
            assert_eq!(shorten(&entry("k", body)).matches("selp").count(), loops, "{body}");
        }
    }

    #[test]
    fn another_kernels_stride_does_not_count() {
        let ptx = entry("first", "mov.u32 %r, %nctaid.y;") + &entry("second", "ret;");
        assert_eq!(reads_grid_size(&ptx, "first"), [false, true, false]);
        assert_eq!(reads_grid_size(&ptx, "second"), [false; 3]);
    }
}
