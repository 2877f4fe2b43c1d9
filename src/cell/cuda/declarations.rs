//! Reads what a kernel file declares: its contract, parameters, conditions and launches. See `kernels/lltm.h`.

use std::ops::Range;

use super::{
    expression::{Expression, tokens},
    geometry::{Launch, SHAPE_VARIABLES},
};

const CONTRACT_VERSION: i64 = 1;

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
    pub forward: Vec<Launch>,
    pub backward: Vec<Launch>,
    has_contract: bool,
}

impl Declarations {
    /// An error starts with `LINE: `, to follow `FILE:`.
    pub fn parse(text: &str) -> Result<Self, String> {
        let code = code_only(text);
        let mut declarations = Self::default();
        for (offset, word) in tokens(&code) {
            if ["LLTM_CONTRACT", "LLTM_PARAM", "LLTM_REQUIRE", "LLTM_FORWARD", "LLTM_BACKWARD"].contains(&word) {
                declarations.has_contract |= word == "LLTM_CONTRACT";
                let added =
                    arguments(&code, offset + word.len()).and_then(|found| declarations.add(word, &code, &found));
                added.map_err(|cause| format!("{}: {word}: {cause}", line_of(&code, offset)))?;
            }
        }
        Ok(declarations)
    }

    pub fn require_whole(&self) -> Result<(), String> {
        for (missing, example) in [
            (self.forward.is_empty(), "forward entry point; add LLTM_FORWARD(kernel, block(...), grid(...));"),
            (self.backward.is_empty(), "backward entry point; add LLTM_BACKWARD(kernel, block(...), grid(...));"),
            (!self.has_contract, "contract version; add LLTM_CONTRACT(1);"),
        ] {
            if missing {
                return Err(format!("no {example} (`lltm-bench new-kernel` writes a file to start from)"));
            }
        }
        Ok(())
    }

    pub fn defaults(&self) -> Vec<i64> {
        self.constants.iter().map(|constant| constant.values[0]).collect()
    }

    fn add(&mut self, word: &str, code: &str, places: &[Range<usize>]) -> Result<(), String> {
        let given: Vec<&str> = places.iter().map(|place| code[place.clone()].trim()).collect();
        let number =
            |text: &&str| text.parse::<i32>().map(i64::from).map_err(|_| format!("`{text}` is not a whole number"));
        let names: Vec<&str> = self.constants.iter().map(|constant| constant.name.as_str()).collect();
        match (word, given.as_slice()) {
            ("LLTM_CONTRACT", [version]) => {
                if !(1..=CONTRACT_VERSION).contains(&number(version)?) {
                    return Err(format!("this lltm-bench knows version {CONTRACT_VERSION}, not {version}; upgrade it"));
                }
            }
            ("LLTM_PARAM", [name, values @ ..]) if !values.is_empty() => {
                let values = values.iter().map(number).collect::<Result<_, _>>()?;
                self.constants.push(Constant { name: (*name).into(), values, place: places[1].clone() });
            }
            ("LLTM_REQUIRE", [condition]) => {
                self.conditions.push(((*condition).into(), Expression::parse(condition, &names)?))
            }
            ("LLTM_FORWARD" | "LLTM_BACKWARD", [kernel, block, grid, shared @ ..]) if shared.len() <= 1 => {
                let variables = [&SHAPE_VARIABLES[..], &names].concat();
                let launch = Launch {
                    kernel: (*kernel).into(),
                    block: sizes("block", block, 3, &names)?,
                    grid: sizes("grid", grid, 3, &variables)?,
                    shared: shared
                        .first()
                        .map(|text| sizes("shared", text, 1, &variables))
                        .transpose()?
                        .unwrap_or_default(),
                };
                if word == "LLTM_FORWARD" { &mut self.forward } else { &mut self.backward }.push(launch);
            }
            _ => return Err("wrong number of arguments; lltm.h shows the form".into()),
        }
        Ok(())
    }
}

/// The expressions of `name(a, b, ...)`.
fn sizes(name: &str, text: &str, most: usize, variables: &[&str]) -> Result<Vec<Expression>, String> {
    let places =
        text.starts_with(name).then(|| arguments(text, name.len())).transpose()?.filter(|found| found.len() <= most);
    let places = places.ok_or_else(|| format!("expected {name}(...) with at most {most} sizes, not `{text}`"))?;
    places.into_iter().map(|place| Expression::parse(&text[place], variables)).collect()
}

/// The comma-separated parts of the brackets that open at `start`.
fn arguments(code: &str, start: usize) -> Result<Vec<Range<usize>>, String> {
    let (mut places, mut depth, mut from) = (Vec::new(), 0, start);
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
