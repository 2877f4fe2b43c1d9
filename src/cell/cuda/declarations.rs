//! Reads what a kernel file declares: its contract, parameters, conditions and launches. See `kernels/lltm.h`.

use std::ops::Range;

use super::geometry::{Direction, Launch, Scope, VARIABLES, VARIABLES_IN_VERSION_1};
use crate::cell::Dtype;
use crate::expression::{Expression, tokens};

const CONTRACT_VERSION: i64 = 3;
/// Each macro, and the version of the contract that brought it.
const WORDS: [(&str, Word, i64); 11] = [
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
    ("LLTM_CONSTANT", Word::Constant, 3),
];

fn needs_version(version: i64) -> String {
    format!("it needs LLTM_CONTRACT({version}) before it")
}

#[derive(Clone, Copy)]
enum Word {
    Contract,
    Parameter,
    Requirement,
    Constant,
    Size,
    Launch(Direction, Scope),
}

#[derive(Debug, Clone)]
pub struct DeclaredParameter {
    pub name: String,
    /// The default comes first.
    pub values: Vec<i64>,
    /// Where the default stands in the text.
    pub place: Range<usize>,
}

/// A name for a value, which is worked out for each launch.
#[derive(Debug, Clone)]
pub struct Definition {
    name: String,
    /// Over [`VARIABLES`] and the earlier definitions.
    pub value: Expression,
    /// Whether it is known when the file is compiled.
    is_fixed: bool,
}

#[derive(Debug, Clone, Default)]
pub struct Declarations {
    pub parameters: Vec<DeclaredParameter>,
    pub conditions: Vec<(String, Expression)>,
    pub launches: Vec<Launch>,
    /// Its parameters, constants and sizes, in order.
    pub definitions: Vec<Definition>,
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
                true => Err(needs_version(since)),
                false => arguments(&code, offset + token.len()).and_then(|found| declarations.add(word, &code, &found)),
            };
            added.map_err(|cause| format!("{}: {token}: {cause}", line_of(&code, offset)))?;
        }
        Ok(declarations)
    }

    pub fn version(&self) -> i64 {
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
        self.parameters.iter().map(|parameter| parameter.values[0]).collect()
    }

    fn parameter_names(&self) -> Vec<&str> {
        self.parameters.iter().map(|parameter| parameter.name.as_str()).collect()
    }

    fn variable_names(&self) -> Vec<&str> {
        let is_known = |place: usize| self.version() > 1 || place < VARIABLES_IN_VERSION_1;
        let variables = VARIABLES.into_iter().enumerate().map(|(place, name)| if is_known(place) { name } else { "" });
        variables.chain(self.definitions.iter().map(|definition| definition.name.as_str())).collect()
    }

    fn define(&mut self, name: &str, value: Expression, is_fixed: bool) {
        self.definitions.push(Definition { name: name.into(), value, is_fixed });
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
            (Word::Parameter | Word::Constant | Word::Size, [name, ..])
                if self.version() > 1 && self.variable_names().contains(name) =>
            {
                return Err(format!("the name `{name}` is taken"));
            }
            (Word::Parameter, [name, values @ ..]) if !values.is_empty() => {
                let values: Vec<i64> = values.iter().map(number).collect::<Result<_, _>>()?;
                self.define(name, Expression::Number(values[0]), true);
                self.parameters.push(DeclaredParameter { name: (*name).into(), values, place: places[1].clone() });
            }
            (Word::Requirement, [condition]) => {
                self.conditions.push(((*condition).into(), Expression::parse(condition, &self.parameter_names())?))
            }
            (Word::Constant, [name, text]) => self.define(name, self.fixed_expression(text)?, true),
            (Word::Size, [name, text]) => self.define(name, self.expression(text)?, false),
            (Word::Launch(direction, scope), [kernel, parts @ ..]) => {
                self.launches.push(self.launch(kernel, direction, scope, parts)?)
            }
            _ => return Err(WRONG_COUNT.into()),
        }
        Ok(())
    }

    fn expression(&self, text: &str) -> Result<Expression, String> {
        Expression::parse(text, &self.variable_names())
    }

    /// Over parameters and constants alone.
    fn fixed_expression(&self, text: &str) -> Result<Expression, String> {
        let fixed = self.definitions.iter().map(|own| if own.is_fixed { own.name.as_str() } else { "" });
        Expression::parse(text, &VARIABLES.map(|_| "").into_iter().chain(fixed).collect::<Vec<_>>())
    }

    fn launch(&self, kernel: &str, direction: Direction, scope: Scope, parts: &[&str]) -> Result<Launch, String> {
        let (types, parts) = parts.split_at(usize::from(parts.first().is_some_and(|part| part.starts_with("types"))));
        let [block, grid, options @ ..] = parts else { return Err(WRONG_COUNT.into()) };
        if let Some(newer) = types.iter().chain(options).find(|part| self.version() == 1 && !part.starts_with("shared"))
        {
            return Err(format!("`{newer}` is not in version 1: {}", needs_version(2)));
        }
        let dtype = |name| Dtype::named(name).ok_or_else(|| format!("`{name}` is not one of f32, f64, f16 and bf16"));
        let names = types.first().map_or(Ok(vec!["f32", "f64"]), |types| items("types", types, Dtype::ALL.len()))?;
        let fixed = |text| self.fixed_expression(text);
        let mut launch = Launch {
            kernel: kernel.into(),
            direction,
            scope,
            dtypes: names.into_iter().map(dtype).collect::<Result<_, _>>()?,
            is_cooperative: false,
            block: items("block", block, 3)?.into_iter().map(fixed).collect::<Result<_, _>>()?,
            grid: items("grid", grid, 3)?.into_iter().map(|text| self.expression(text)).collect::<Result<_, _>>()?,
            shared: None,
            workspace: None,
            condition: None,
            cluster: None,
        };
        for option in options {
            let name = tokens(option).next().map_or("", |(_, name)| name);
            let place = match name {
                "shared" => &mut launch.shared,
                "workspace" => &mut launch.workspace,
                "when" => &mut launch.condition,
                "cluster" if self.version() < 3 => return Err(format!("`{option}`: {}", needs_version(3))),
                "cluster" => &mut launch.cluster,
                _ if *option == "cooperative" => {
                    launch.is_cooperative = true;
                    continue;
                }
                _ => {
                    return Err(format!(
                        "expected shared(...), workspace(...), when(...), cluster(...) or cooperative, not `{option}`"
                    ));
                }
            };
            if place.replace(self.expression(items(name, option, 1)?[0])?).is_some() {
                return Err(format!("{name}(...) is given twice"));
            }
        }
        if launch.is_cooperative && launch.cluster.is_some() {
            return Err("a launch may have cluster(...) or cooperative, but not both".into());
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
