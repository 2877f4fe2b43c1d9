//! Tunable settings as `NAME=VALUE` pairs, for any implementation.

use std::{collections::BTreeMap, fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Value {
    /// Left to the implementation.
    Auto,
    Number(i64),
    Word(String),
}

impl Value {
    pub fn parse(text: &str) -> Self {
        match (text, text.parse()) {
            ("auto", _) => Self::Auto,
            (_, Ok(number)) => Self::Number(number),
            _ => Self::Word(text.into()),
        }
    }

    pub fn number(&self) -> Option<i64> {
        if let Self::Number(number) = self { Some(*number) } else { None }
    }

    pub fn is_word(&self, word: &str) -> bool {
        matches!(self, Self::Word(own) if own == word)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Auto => out.write_str("auto"),
            Self::Number(number) => number.fmt(out),
            Self::Word(word) => out.write_str(word),
        }
    }
}

/// Something that can be set, and the values that are worth trying. The first is its default.
#[derive(Debug, Clone, PartialEq)]
pub struct Parameter {
    pub name: String,
    pub values: Vec<Value>,
}

impl Parameter {
    pub fn new(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { name: name.into(), values: values.into_iter().map(|value| Value::parse(&value.to_string())).collect() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Settings(BTreeMap<String, Value>);

impl Settings {
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.get(name)
    }

    pub fn set(&mut self, name: &str, value: Value) {
        self.0.insert(name.into(), value);
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (name.as_str(), value))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn retain(&mut self, keeps: impl Fn(&str) -> bool) {
        self.0.retain(|name, _| keeps(name));
    }

    pub fn require_known(&self, parameters: &[Parameter]) -> Result<()> {
        let names: Vec<&str> = parameters.iter().map(|parameter| parameter.name.as_str()).collect();
        match self.0.keys().find(|name| !names.contains(&name.as_str())) {
            None => Ok(()),
            Some(name) if names.is_empty() => Err(Error::Invalid(format!("`{name}` cannot be set: nothing can"))),
            Some(name) => Err(Error::Invalid(format!("`{name}` cannot be set; these can: {}", names.join(", ")))),
        }
    }

    pub fn only(&self, parameters: &[Parameter]) -> Self {
        let mut kept = self.clone();
        kept.retain(|name| parameters.iter().any(|parameter| parameter.name == name));
        kept
    }

    /// What the named setting stands for among `choices`; the first, if it is not set.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let Some(value) = self.get(name) else { return Ok(choices[0].1) };
        choices.iter().find(|(text, _)| Value::parse(text) == *value).map(|&(_, meaning)| meaning).ok_or_else(|| {
            let allowed: Vec<&str> = choices.iter().map(|&(text, _)| text).collect();
            Error::Invalid(format!("{name}={value}: expected one of {}", allowed.join(", ")))
        })
    }

    /// The named setting; none if it is not set, or is `auto`.
    pub fn number(&self, name: &str, allowed: RangeInclusive<i64>) -> Result<Option<i64>> {
        match self.get(name) {
            None | Some(Value::Auto) => Ok(None),
            Some(Value::Number(number)) if allowed.contains(number) => Ok(Some(*number)),
            Some(value) => {
                let (least, most) = allowed.into_inner();
                Err(Error::Invalid(format!("{name}={value}: expected a whole number from {least} to {most}")))
            }
        }
    }
}

impl FromIterator<(String, Value)> for Settings {
    fn from_iter<Pairs: IntoIterator<Item = (String, Value)>>(pairs: Pairs) -> Self {
        Self(pairs.into_iter().collect())
    }
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let pair = |text: &str| match text.split_once('=') {
            Some((name, value)) => Ok((name.trim().to_owned(), Value::parse(value.trim()))),
            None => Err(Error::Invalid(format!("`{text}`: expected NAME=VALUE"))),
        };
        text.split(',').filter(|text| !text.is_empty()).map(pair).collect()
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(","))
    }
}
