//! The rules as one connection, or one request, meets them.

use std::sync::{Arc, Mutex, Weak};

use cloche_policy::{Rule, printable};
use cloche_protocol::agent::Caller;

use crate::lock;
use crate::state::State;

#[derive(Default)]
pub struct View {
    /// Its executable, as the guest tells it, and the names that rules have for that.
    program: Option<(String, Vec<String>)>,
    /// What was approved for it alone.
    once: Vec<Rule>,
    /// What it last made, and from what.
    latest: Mutex<Option<(Weak<State>, Arc<State>)>>,
}

impl View {
    pub fn of(caller: Option<Caller>) -> Self {
        let program = caller.map(|Caller { path, names }| (printable(path.as_bytes(), 300), names));
        Self { program, ..Self::default() }
    }

    pub fn with(self, once: Vec<Rule>) -> Self {
        Self { once, latest: Mutex::default(), ..self }
    }

    pub fn program(&self) -> Option<&str> {
        self.program.as_ref().map(|(path, _)| &**path)
    }

    pub fn on(&self, state: Arc<State>) -> Arc<State> {
        if self.program.is_none() && self.once.is_empty() {
            return state;
        }
        let mut latest = lock(&self.latest);
        if let Some((_, seen)) = latest.as_ref().filter(|(from, _)| from.as_ptr() == Arc::as_ptr(&state)) {
            return seen.clone();
        }
        let mut seen = State::clone(&state);
        if let Some((path, names)) = &self.program {
            seen.policy.narrow_to_program(path, names);
        }
        seen.policy.allow.extend(self.once.iter().cloned());
        latest.insert((Arc::downgrade(&state), seen.into())).1.clone()
    }
}
