//! Tunable settings as `NAME=VALUE` pairs, for any implementation.

use std::{collections::BTreeMap, fmt, str::FromStr};

use crate::{Error, Result};

/// Something that can be set, and the values that are worth trying. The first is its default.
#[derive(Debug, Clone, PartialEq)]
pub struct Parameter {
    pub name: String,
    pub values: Vec<String>,
}

impl Parameter {
    pub fn new(name: &str, values: impl IntoIterator<Item = impl ToString>) -> Self {
        Self { name: name.into(), values: values.into_iter().map(|value| value.to_string()).collect() }
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Settings(pub BTreeMap<String, String>);

impl Settings {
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
        kept.0.retain(|name, _| parameters.iter().any(|parameter| parameter.name == *name));
        kept
    }

    /// What the named setting stands for among `choices`; the first, if it is not set.
    pub fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let value = self.0.get(name).map_or(choices[0].0, String::as_str);
        choices.iter().find(|choice| choice.0 == value).map(|choice| choice.1).ok_or_else(|| {
            let allowed: Vec<&str> = choices.iter().map(|choice| choice.0).collect();
            Error::Invalid(format!("{name}={value}: expected one of {}", allowed.join(", ")))
        })
    }

    /// The named setting; none if it is not set, or is `auto`.
    pub fn number(&self, name: &str, allowed: std::ops::RangeInclusive<i64>) -> Result<Option<i64>> {
        let Some(value) = self.0.get(name).filter(|value| *value != "auto") else { return Ok(None) };
        value.parse().ok().filter(|number| allowed.contains(number)).map(Some).ok_or_else(|| {
            let (least, most) = allowed.into_inner();
            Error::Invalid(format!("{name}={value}: expected a whole number from {least} to {most}"))
        })
    }
}

impl FromStr for Settings {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let pair = |text: &str| match text.split_once('=') {
            Some((name, value)) => Ok((name.trim().to_owned(), value.trim().to_owned())),
            None => Err(Error::Invalid(format!("`{text}`: expected NAME=VALUE"))),
        };
        text.split(',').filter(|text| !text.is_empty()).map(pair).collect::<Result<_>>().map(Self)
    }
}

impl fmt::Display for Settings {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&self.0.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(","))
    }
}
