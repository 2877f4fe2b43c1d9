//! The candidates of one pass. The other pass keeps its defaults meanwhile, so a failure has one cause.

use std::{collections::HashSet, str::FromStr};

use super::{Pass, Subject};
use crate::{
    Error, Result,
    expression::Expression,
    op::{Parameter, Settings, Value},
};

const MOST_POINTS: usize = 200_000;

/// Part `index` of `count`, from 1.
#[derive(Debug, Clone, Copy)]
pub struct Shard {
    index: usize,
    count: usize,
}

impl FromStr for Shard {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers = text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
        let shard = numbers.map(|(index, count)| Self { index, count });
        shard.filter(|shard| (1..=shard.count).contains(&shard.index)).ok_or("expected K/N with K from 1 to N")
    }
}

/// What the user asked to search.
#[derive(Debug, Clone, Default)]
pub struct Request {
    /// If there are any, only these vary.
    pub parameters: Vec<Parameter>,
    /// Every candidate of their pass has these.
    pub fixed: Settings,
    pub conditions: Vec<String>,
    pub shard: Option<Shard>,
}

pub struct Point {
    pub settings: String,
    /// Which of its values each parameter has.
    pub choices: Vec<usize>,
}

pub struct Space {
    pub pass: Pass,
    /// Without the default.
    pub points: Vec<Point>,
    /// The default's choices; out of range where its value is not searched.
    pub origin: Vec<usize>,
}

impl Request {
    /// One space for each pass that has something to vary.
    pub fn spaces(&self, subject: &impl Subject) -> Result<Vec<Space>> {
        let known = subject.settable();
        let searched = self.searched(subject)?;
        let conditions = self.parse_conditions(subject, &known)?;
        let is_joint = searched.iter().any(|parameter| Pass::of(&parameter.name) == Pass::Both);
        let passes: &[Pass] = match (subject.mode().has_backward(), is_joint) {
            (false, _) => &[Pass::Forward],
            (true, true) => &[Pass::Both],
            (true, false) => &[Pass::Forward, Pass::Backward],
        };
        let mut spaces = Vec::new();
        for &pass in passes {
            let is_own = |found: &&Parameter| passes.len() == 1 || pass == Pass::of(&found.name);
            let own: Vec<&Parameter> = searched.iter().filter(is_own).collect();
            let mut seen = HashSet::from([String::new()]);
            let mut points = Vec::new();
            for choices in combinations(&own, pass)? {
                let changed = own.iter().zip(&choices).map(|(found, &choice)| (&found.name, &found.values[choice]));
                let changed = changed.filter(|(name, value)| default_of(&known, name) != Some(value));
                let mut settings: Settings = changed.map(|(name, value)| (name.clone(), value.clone())).collect();
                subject.remove_idle(&mut settings);
                if holds(&conditions, &known, &settings, subject)? && seen.insert(settings.to_string()) {
                    points.push(Point { settings: settings.to_string(), choices });
                }
            }
            if points.is_empty() {
                continue;
            }
            if let Some(Shard { index, count }) = self.shard {
                points = points.into_iter().skip(index - 1).step_by(count).collect();
            }
            let place_of_default = |found: &&Parameter| {
                let is_default = |value| default_of(&known, &found.name) == Some(value);
                found.values.iter().position(is_default).unwrap_or(usize::MAX)
            };
            spaces.push(Space { pass, points, origin: own.iter().map(place_of_default).collect() });
        }
        Ok(spaces)
    }

    /// Whether the settings meet every condition.
    pub fn allows(&self, subject: &impl Subject, settings: &Settings) -> Result<bool> {
        let known = subject.settable();
        holds(&self.parse_conditions(subject, &known)?, &known, settings, subject)
    }

    fn searched(&self, subject: &impl Subject) -> Result<Vec<Parameter>> {
        let fixed = self.fixed.iter().map(|(name, value)| Parameter::new(name, [value]));
        let mut searched: Vec<Parameter> = self.parameters.iter().cloned().chain(fixed).collect();
        for (index, Parameter { name, values }) in searched.iter().enumerate() {
            if searched[..index].iter().any(|earlier| earlier.name == *name) {
                return Err(Error::Invalid(format!("`{name}` is given twice; list its values in one --param")));
            }
            values.iter().try_for_each(|value| subject.validate(name, value))?;
        }
        let others = if self.parameters.is_empty() { subject.tunable() } else { subject.implied_by(&searched) };
        for parameter in others {
            if searched.iter().all(|given| given.name != parameter.name) {
                searched.push(parameter);
            }
        }
        // The order of the flags must not change which shard has a candidate.
        searched.sort_by(|first, second| first.name.cmp(&second.name));
        Ok(searched)
    }

    fn parse_conditions(&self, subject: &impl Subject, known: &[Parameter]) -> Result<Vec<Condition<'_>>> {
        let variables = subject.variables();
        let sizes = variables.iter().map(|(name, _)| name.as_str());
        let names: Vec<&str> = sizes.chain(known.iter().map(|found| &*found.name)).collect();
        let parsed = self.conditions.iter().map(|text| match Expression::parse(text, &names) {
            Ok(expression) => Ok(Condition { text, expression }),
            Err(cause) => Err(Error::Invalid(format!("--require `{text}`: {cause}"))),
        });
        parsed.collect()
    }
}

struct Condition<'a> {
    text: &'a str,
    expression: Expression,
}

fn default_of<'a>(known: &'a [Parameter], name: &str) -> Option<&'a Value> {
    known.iter().find(|parameter| parameter.name == name)?.values.first()
}

/// A word such as `auto` counts as 0.
fn holds(conditions: &[Condition], known: &[Parameter], settings: &Settings, subject: &impl Subject) -> Result<bool> {
    let sizes = subject.variables().into_iter().map(|(_, size)| size);
    let number = |found: &Parameter| settings.get(&found.name).unwrap_or(&found.values[0]).number().unwrap_or(0);
    let values: Vec<i64> = sizes.chain(known.iter().map(number)).collect();
    for Condition { text, expression } in conditions {
        let fault = || {
            let with = if settings.is_empty() { "the defaults".into() } else { settings.to_string() };
            Error::Invalid(format!("--require `{text}` divides by zero or overflows at {} with {with}", subject.size()))
        };
        if expression.evaluate(&values).ok_or_else(fault)? == 0 {
            return Ok(false);
        }
    }
    Ok(true)
}

fn combinations(parameters: &[&Parameter], pass: Pass) -> Result<impl Iterator<Item = Vec<usize>>> {
    let lengths: Vec<usize> = parameters.iter().map(|parameter| parameter.values.len()).collect();
    let count: f64 = lengths.iter().map(|&length| length as f64).product();
    if count > MOST_POINTS as f64 {
        let pass = pass.name();
        return Err(Error::Invalid(format!("{pass} has {count} combinations, and the limit is {MOST_POINTS}")));
    }
    Ok((0..count as usize).map(move |mut rest| {
        let next_choice = |length: &usize| {
            let choice = rest % length;
            rest /= length;
            choice
        };
        lengths.iter().map(next_choice).collect()
    }))
}
