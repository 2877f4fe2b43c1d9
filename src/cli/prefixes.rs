//! Keeps every abbreviation of a flag that has ever worked, when a new flag would make it ambiguous.

use clap::Command;

/// The flags that each release added to existing commands, oldest first.
const ADDITIONS: [&[&str]; 1] = [&[
    "module",
    "reference",
    "set",
    "python",
    "dtype",
    "tf32",
    "from",
    "versus",
    "threshold",
    "processes",
    "worker",
    "inputs",
]];

/// Gives each such abbreviation, as a hidden alias, to the flag that it stood for.
pub fn keep_released(program: Command) -> Command {
    program.mut_subcommands(|mut command| {
        for (release, added) in ADDITIONS.iter().enumerate() {
            let is_older = |flag: &&str| !ADDITIONS[release..].concat().contains(flag);
            let prefixes = added.iter().flat_map(|flag| (1..flag.len()).map(|length| &flag[..length]));
            for prefix in prefixes {
                let has_prefix = |long: &str| is_older(&long) && long.starts_with(prefix);
                let older = command.get_arguments().filter(|flag| flag.get_long().is_some_and(has_prefix));
                if let [only] = &older.collect::<Vec<_>>()[..]
                    && !only.get_all_aliases().unwrap_or_default().contains(&prefix)
                {
                    let id = only.get_id().clone();
                    command = command.mut_arg(id, |flag| flag.alias(prefix));
                }
            }
        }
        command
    })
}
