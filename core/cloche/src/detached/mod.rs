//! Sandboxes that outlive their maker, and are found again by name.

mod handle;
mod history;
pub(crate) mod parts;
mod recipe;
mod sandboxes;
mod start;
mod store;
mod summary;

use std::collections::BTreeMap;
use std::time::Duration;

pub(crate) use history::Verb;
pub(crate) use recipe::{Inherited, Recipe, kept_image, text};
pub(crate) use sandboxes::turn;
pub use sandboxes::{Sandboxes, Stopped};
pub(crate) use start::create;
pub(crate) use store::{Place, Record};
pub use summary::{SandboxState, SandboxStats, StoredSandbox};

use crate::{Result, SandboxBuilder, invalid, quoted};

/// The settings that only a detached sandbox has.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Detached {
    pub is_on: bool,
    pub name: Option<String>,
    pub labels: BTreeMap<String, String>,
    pub idle_timeout: Option<Duration>,
    pub max_age: Option<Duration>,
    pub command: Option<Vec<String>>,
}

impl SandboxBuilder {
    /// Whether the sandbox outlives this process, with a disk that outlasts a stop. Closing or dropping
    /// it then only disconnects: see [`Sandbox::connect`](crate::Sandbox::connect) and [`Sandboxes`].
    pub fn detach(mut self, detach: bool) -> Self {
        self.detached.is_on = detach;
        self
    }

    /// A detached sandbox's name. By default it is its id.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.detached.name = Some(name.into());
        self
    }

    /// Labels a detached sandbox, for listings.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.detached.labels.insert(key.into(), value.into());
        self
    }

    /// Stops a detached sandbox once no command or background process has run for this long.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.detached.idle_timeout = Some(timeout);
        self
    }

    /// Stops a detached sandbox this long after each start, whatever it is doing.
    pub fn max_age(mut self, age: Duration) -> Self {
        self.detached.max_age = Some(age);
        self
    }

    /// At each start of a detached sandbox, runs the [`image_command`](crate::Sandbox::image_command) of these
    /// arguments as the background process `main`.
    pub fn main_command(mut self, arguments: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.detached.command = Some(arguments.into_iter().map(Into::into).collect());
        self
    }
}

impl Detached {
    pub fn check(&self) -> Result<()> {
        if !self.is_on && *self != Self::default() {
            return Err(invalid(
                "only a detached sandbox has a name, labels, an idle time-out, a maximum age or a main command",
                "detach it, as `cloche create` does, or leave those out",
            ));
        }
        for time in self.idle_timeout.into_iter().chain(self.max_age) {
            crate::command::checked_timeout(time)?;
        }
        let is_plain = |text: &str| text.len() <= 1000 && !text.contains(char::is_control);
        match self
            .labels
            .iter()
            .find(|(key, value)| key.is_empty() || key.contains('=') || !is_plain(key) || !is_plain(value))
        {
            None => Ok(()),
            Some((key, _)) => Err(invalid(
                format!("the label {} is not valid", quoted(key)),
                "write `KEY=VALUE`, each of at most 1,000 bytes and with no control character",
            )),
        }
    }
}
