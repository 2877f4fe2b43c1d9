//! Reads what a kernel file declares: its contract, parameters, conditions and launches. See `kernels/lltm.h`.

use std::ops::Range;

use super::geometry::{Direction, Launch, Scope, VARIABLES, VARIABLES_IN_VERSION_1};
use crate::cell::Dtype;
use crate::expression::{Expression, MOST_TOKENS, tokens};

const CONTRACT_VERSION: i64 = 2;
/// Each macro, and the version of the contract that brought it.
const WORDS: [(&str, Word, i64); 10] = [
    ("LLTM_CONTRACT", Word::Contract, 1),
    ("LLTM_PARAM", Word::Parameter, 1),
    ("LLTM_REQUIRE", Word::Requirement, 1),
    ("LLTM_FORWARD", Word::Launch(Direction::Forward, Scope::Step), 1),
    ("LLTM_BACKWARD", Word::Launch(Direction::Backward, Scope::Step), 1),
    ("LLTM_SIZE", Word::Size, 2),
    ("LLTM_GATES_FORWARD", Word::Launch(Direction::Forward, Scope::Gates), 2),
    ("LLTM_GATES_BACKWARD", Word::Launch(Direction::Backward, Scope::Gates), 2),
    ("LLTM_SEQUENCE_FORWARD", Word::Launch(Direction::Forward, Scope::Sequence), 2),
    ("LLTM_SEQUENCE_BACKWARD", Word::Launch(Direction::Backward, Scope::Sequence), 2),
];
const NEEDS_VERSION_2: &str = "it needs LLTM_CONTRACT(2) before it";

#[derive(Clone, Copy)]
enum Word {
    Contract,
    Parameter,
    Requirement,
    Size,
    Launch(Direction, Scope),
}

#[derive(Debug, Clone)]
pub struct Constant {
    pub name: String,
    /// The default comes first.
    pub values: Vec<i64>,
    /// Where the default stands in the text.
    pub place: Range<usize>,
}

#[derive(Debug, Clone, Default)]
pub struct Declarations {
    pub constants: Vec<Constant>,
    pub conditions: Vec<(String, Expression)>,
    pub launches: Vec<Launch>,
    /// Each name of an `LLTM_SIZE`, and its text with earlier names replaced.
    sizes: Vec<(String, String)>,
    version: Option<i64>,
}

impl Declarations {
    /// An error starts with `LINE: `, to follow `FILE:`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let code = code_only(text);
        let mut declarations = Self::default();
        for (offset, token) in tokens(&code) {
            let Some(&(_, word, since)) = WORDS.iter().find(|(name, ..)| *name == token) else { continue };
            let added = match since > declarations.version() {
                true => Err(NEEDS_VERSION_2.into()),
                false => arguments(&code, offset + token.len()).and_then(|found| declarations.add(word, &code, &found)),
            };
            added.map_err(|cause| format!("{}: {token}: {cause}", line_of(&code, offset)))?;
        }
        Ok(declarations)
    }

    fn version(&self) -> i64 {
        self.version.unwrap_or(1)
    }

    pub fn require_whole(&self) -> Result<(), String> {
        let lacks_backward = self.dtypes(Direction::Backward).is_empty() && self.version() == 1;
        for (missing, example) in [
            (
                self.dtypes(Direction::Forward).is_empty(),
                "forward entry point; add LLTM_FORWARD(kernel, block(...), grid(...));",
            ),
            (
                lacks_backward,
                "backward entry point; add LLTM_BACKWARD(kernel, block(...), grid(...)); or LLTM_CONTRACT(2);",
            ),
            (self.version.is_none(), "contract version; add LLTM_CONTRACT(1);"),
        ] {
            if missing {
                return Err(format!("no {example} (`lltm-bench new-kernel` writes a file to start from)"));
            }
        }
        Ok(())
    }

    /// Those in which it can do a step.
    pub fn dtypes(&self, direction: Direction) -> Vec<Dtype> {
        let steps = || self.launches.iter().filter(|one| one.direction == direction && one.scope != Scope::Sequence);
        Dtype::ALL.into_iter().filter(|dtype| steps().any(|launch| launch.dtypes.contains(dtype))).collect()
    }

    pub fn defaults(&self) -> Vec<i64> {
        self.constants.iter().map(|constant| constant.values[0]).collect()
    }

    fn parameter_names(&self) -> Vec<&str> {
        self.constants.iter().map(|constant| constant.name.as_str()).collect()
    }

    fn variable_names(&self) -> Vec<&str> {
        let is_known = |place: usize| self.version() > 1 || place < VARIABLES_IN_VERSION_1;
        let variables = VARIABLES.into_iter().enumerate().map(|(place, name)| if is_known(place) { name } else { "" });
        variables.chain(self.parameter_names()).collect()
    }

    fn add(&mut self, word: Word, code: &str, places: &[Range<usize>]) -> Result<(), String> {
        let given: Vec<&str> = places.iter().map(|place| code[place.clone()].trim()).collect();
        let number =
            |text: &&str| text.parse::<i32>().map(i64::from).map_err(|_| format!("`{text}` is not a whole number"));
        match (word, given.as_slice()) {
            (Word::Contract, [version]) => {
                if !(1..=CONTRACT_VERSION).contains(self.version.insert(number(version)?)) {
                    return Err(format!("this lltm-bench knows version {CONTRACT_VERSION}, not {version}; upgrade it"));
                }
            }
            (Word::Parameter | Word::Size, [name, ..]) if self.version() > 1 && self.is_taken(name) => {
                return Err(format!("the name `{name}` is taken"));
            }
            (Word::Parameter, [name, values @ ..]) if !values.is_empty() => {
                let values = values.iter().map(number).collect::<Result<_, _>>()?;
                self.constants.push(Constant { name: (*name).into(), values, place: places[1].clone() });
            }
            (Word::Requirement, [condition]) => {
                self.conditions.push(((*condition).into(), Expression::parse(condition, &self.parameter_names())?))
            }
            (Word::Size, [name, text]) => {
                self.expression(text)?;
                self.sizes.push(((*name).into(), format!("({})", self.expanded(text))));
            }
            (Word::Launch(direction, scope), [kernel, parts @ ..]) => {
                self.launches.push(self.launch(kernel, direction, scope, parts)?)
            }
            _ => return Err(WRONG_COUNT.into()),
        }
        Ok(())
    }

    fn is_taken(&self, name: &str) -> bool {
        self.variable_names().contains(&name) || self.sizes.iter().any(|(size, _)| size == name)
    }

    fn expanded(&self, text: &str) -> String {
        let size = |token: &str| self.sizes.iter().find(|(name, _)| name == token).map(|(_, text)| text.as_str());
        // One more than is allowed is enough to be refused.
        tokens(text).take(MOST_TOKENS + 1).map(|(_, token)| size(token).unwrap_or(token)).collect::<Vec<_>>().join(" ")
    }

    fn expression(&self, text: &str) -> Result<Expression, String> {
        Expression::parse(&self.expanded(text), &self.variable_names())
    }

    fn launch(&self, kernel: &str, direction: Direction, scope: Scope, parts: &[&str]) -> Result<Launch, String> {
        let (types, parts) = parts.split_at(usize::from(parts.first().is_some_and(|part| part.starts_with("types"))));
        let [block, grid, options @ ..] = parts else { return Err(WRONG_COUNT.into()) };
        if let Some(newer) = types.iter().chain(options).find(|part| self.version() == 1 && !part.starts_with("shared"))
        {
            return Err(format!("`{newer}` is not in version 1: {NEEDS_VERSION_2}"));
        }
        let dtype = |name| Dtype::named(name).ok_or_else(|| format!("`{name}` is not one of f32, f64, f16 and bf16"));
        let names = types.first().map_or(Ok(vec!["f32", "f64"]), |types| items("types", types, Dtype::ALL.len()))?;
        let in_parameters = |text| Expression::parse(text, &self.parameter_names());
        let mut launch = Launch {
            kernel: kernel.into(),
            direction,
            scope,
            dtypes: names.into_iter().map(dtype).collect::<Result<_, _>>()?,
            is_cooperative: false,
            block: items("block", block, 3)?.into_iter().map(in_parameters).collect::<Result<_, _>>()?,
            grid: items("grid", grid, 3)?.into_iter().map(|text| self.expression(text)).collect::<Result<_, _>>()?,
            shared: None,
            workspace: None,
            condition: None,
        };
        for option in options {
            let name = tokens(option).next().map_or("", |(_, name)| name);
            let place = match name {
                "shared" => &mut launch.shared,
                "workspace" => &mut launch.workspace,
                "when" => &mut launch.condition,
                _ if *option == "cooperative" => {
                    launch.is_cooperative = true;
                    continue;
                }
                _ => {
                    return Err(format!(
                        "expected shared(...), workspace(...), when(...) or cooperative, not `{option}`"
                    ));
                }
            };
            if place.replace(self.expression(items(name, option, 1)?[0])?).is_some() {
                return Err(format!("{name}(...) is given twice"));
            }
        }
        Ok(launch)
    }
}

const WRONG_COUNT: &str = "wrong number of arguments; lltm.h shows the form";

/// The parts of `name(a, b, ...)`.
fn items<'a>(name: &str, text: &'a str, most: usize) -> Result<Vec<&'a str>, String> {
    let places =
        text.starts_with(name).then(|| arguments(text, name.len())).transpose()?.filter(|found| found.len() <= most);
    let places = places.ok_or_else(|| format!("expected {name}(...) with at most {most} sizes, not `{text}`"))?;
    Ok(places.into_iter().map(|place| text[place].trim()).collect())
}

/// The comma-separated parts of the brackets that open at `start`.
fn arguments(code: &str, start: usize) -> Result<Vec<Range<usize>>, String> {
    let mut places = Vec::new();
    let mut depth = 0;
    let mut from = start;
    for (offset, token) in tokens(&code[start..]) {
        let at = start + offset;
        match (token, depth) {
            ("(", 0) => (depth, from) = (1, at + 1),
            (_, 0) => break,
            ("," | ")", 1) => {
                places.push(std::mem::replace(&mut from, at + 1)..at);
                if token == ")" {
                    return Ok(places);
                }
            }
            ("(", _) => depth += 1,
            (")", _) => depth -= 1,
            _ => {}
        }
    }
    Err("its brackets do not match".into())
}

fn line_of(text: &str, offset: usize) -> usize {
    text[..offset].matches('\n').count() + 1
}

/// The text with comments, strings and preprocessor lines blanked. Offsets and lines stay as they were.
fn code_only(text: &str) -> String {
    let mut code = String::with_capacity(text.len());
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let line_end = || rest.match_indices('\n').map(|found| found.0).find(|&end| !rest[..end].ends_with('\\'));
        let blank = match first {
            '#' => line_end(),
            '/' if rest.starts_with("//") => line_end(),
            '/' if rest.starts_with("/*") => rest[2..].find("*/").map(|end| end + 4),
            '"' => rest[1..].find(['"', '\n']).map(|end| end + 2),
            _ => Some(0),
        };
        let length = blank.unwrap_or(rest.len());
        if length == 0 {
            code.push(first);
        }
        code.extend(rest[..length].bytes().map(|byte| if byte == b'\n' { '\n' } else { ' ' }));
        rest = &rest[length.max(first.len_utf8())..];
    }
    code
}
