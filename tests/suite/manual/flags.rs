//! The flags that the manual spells out, against the program's help.

use std::collections::{BTreeMap, BTreeSet};

use super::{Block, Page, manual};
use crate::support::{bench, expect};

/// The flags that follow one of these names are not ours.
const OTHER_PROGRAMS: [&str; 6] = ["cargo", "nvcc", "pip", "pytest", "sbatch", "srun"];

/// The long flags in each command's help, by the command's name.
struct Help(BTreeMap<String, BTreeSet<String>>);

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric() && !"-_/.".contains(letter)).filter(|word| !word.is_empty())
}

fn as_flag(word: &str) -> Option<&str> {
    word.strip_prefix("--")?.starts_with(char::is_alphabetic).then(|| word.trim_end_matches('.'))
}

impl Help {
    fn read() -> Self {
        let help = |command: &str| expect(&mut bench(&format!("{command} --help")), 0, &[]).stdout;
        let overview = help("");
        let listed = overview.lines().skip_while(|line| *line != "Commands:").skip(1);
        let names = listed.map_while(|line| words(line).next()).filter(|name| *name != "help");
        let flags = |name: &str| {
            let text = help(name);
            // A flag's description may mention those of other commands.
            let options = text.lines().filter(|line| line.trim_start().starts_with('-'));
            options.filter_map(|line| words(line).take(2).find_map(as_flag)).map(String::from).collect()
        };
        Self(names.chain([""]).map(|name| (name.to_owned(), flags(name))).collect())
    }

    /// A flag belongs to the command or program that was last named before it, or else to any command.
    fn unknown_flags(&self, line: &str) -> Vec<String> {
        let mut unknown = Vec::new();
        let mut is_ours = true;
        let mut command = None;
        let mut previous = "lltm-bench";
        for word in words(line) {
            if let Some(flag) = as_flag(word) {
                let is_in = |flags: &BTreeSet<String>| flags.contains(flag);
                if is_ours && !command.map_or_else(|| self.0.values().any(is_in), is_in) {
                    unknown.push(flag.to_owned());
                }
            } else if OTHER_PROGRAMS.contains(&word) || word.starts_with("scripts/") || word.starts_with("benches/") {
                is_ours = false;
            } else if previous == "lltm-bench" && self.0.contains_key(word) {
                is_ours = true;
                command = self.0.get(word);
            } else if word == "lltm-emulate" {
                is_ours = true;
                command = self.0.get("emulate");
            }
            previous = word;
        }
        unknown
    }

    fn unknown_flags_in(&self, page: &Page) -> Vec<String> {
        let lines = page.blocks.iter().flat_map(Block::lines).chain(page.spans.iter().cloned());
        lines.flat_map(|line| self.unknown_flags(&line)).collect()
    }
}

#[test(slow)]
fn every_flag_exists() {
    let help = Help::read();
    let wrong = "`--rounds` and `--runs`; `check --runs` and `all --runs`; `pip install --user`\n\n    \
                 lltm-emulate --scale us -- lltm-bench cuda --scale us --devices 2";
    assert_eq!(help.unknown_flags_in(&Page::parse(wrong)), ["--scale", "--devices", "--rounds", "--runs"]);

    let mut unknown = Vec::new();
    for page in manual() {
        unknown.extend(help.unknown_flags_in(&page).iter().map(|flag| format!("{}: {flag}", page.path.display())));
    }
    assert_eq!(unknown, [""; 0]);
}
