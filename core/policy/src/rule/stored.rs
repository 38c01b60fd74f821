//! A rule as it is sent and stored. One with no long form is its text alone.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Rule, RuleError};
use crate::Terms;

#[derive(Deserialize, Serialize)]
#[serde(untagged, deny_unknown_fields)]
pub enum Stored {
    Short(String),
    Long { rule: String, terms: Box<Terms> },
}

impl TryFrom<Stored> for Rule {
    type Error = RuleError;

    fn try_from(stored: Stored) -> Result<Self, RuleError> {
        match stored {
            Stored::Short(rule) => rule.parse(),
            Stored::Long { rule, terms } => rule.parse::<Self>()?.with_terms(*terms),
        }
    }
}

impl From<Rule> for Stored {
    fn from(rule: Rule) -> Self {
        match rule.terms {
            None => Self::Short(rule.text),
            Some(terms) => Self::Long { rule: rule.text, terms: Arc::unwrap_or_clone(terms).into() },
        }
    }
}
