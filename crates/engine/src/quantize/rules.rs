//! Rules, which give some of a model's arrays a format of their own.

use std::str::FromStr;

use einstream_quant::{Format, Per};
use einstream_tensor::{Error, Result};

/// `GLOB=FORMAT`, `GLOB=FORMAT:PER` or `GLOB=copy`.
#[derive(Clone, Debug)]
pub struct Rule {
    pub(super) pattern: glob::Pattern,
    /// `None` copies the arrays as they are.
    pub(super) format: Option<Format>,
    pub(super) per: Option<Per>,
}

impl FromStr for Rule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let Some((glob, choice)) = text.rsplit_once('=') else {
            return Err(Error::request(format!(
                "the rule '{text}' is not GLOB=FORMAT, as in '*embed*=int8:axis:0' or 'head*=copy'"
            )));
        };
        let pattern = glob::Pattern::new(glob).map_err(|error| {
            Error::request(format!("'{glob}' is no valid pattern: {}", error.msg))
        })?;
        if choice.trim() == "copy" {
            return Ok(Self { pattern, format: None, per: None });
        }
        let (format, per) = match choice.split_once(':') {
            Some((format, per)) => (format, Some(per.parse()?)),
            None => (choice, None),
        };
        Ok(Self { pattern, format: Some(format.parse()?), per })
    }
}

/// The first of `rules` that matches `name`.
pub(super) fn rule_for<'r>(rules: &'r [Rule], name: &str) -> Option<&'r Rule> {
    rules.iter().find(|rule| rule.pattern.matches(name))
}
