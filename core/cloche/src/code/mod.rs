//! Code that runs in an interpreter which lives on between calls.
//!
//! The interpreter runs one of `drivers/`. The driver's stdin has the marker in hex on a line, then a line
//! of JSON for each call; an empty line is an interrupt. It replies with [`frames`] amid the code's output.

#[cfg_attr(feature = "fuzzing", doc(hidden))]
mod collector;
mod contexts;
mod frames;
mod interpreter;

use std::fmt;
use std::time::Duration;

#[cfg(feature = "fuzzing")]
pub use collector::Collector;
pub(crate) use contexts::Contexts;

/// What [`Code`] is written in.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Language {
    /// The guest's `python3`, 3.8 or later.
    Python,
    /// JavaScript, in the guest's `node`, 18 or later.
    Node,
}

/// Source for [`Sandbox::run_code`](crate::Sandbox::run_code), and how to run it. A string converts into
/// Python.
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Code {
    language: Language,
    source: String,
    context: String,
    timeout: Option<Duration>,
    output_limit: usize,
}

/// What came of [`Code`]. The guest chose all of it: treat it as untrusted.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct CodeResult {
    /// What the code and its subprocesses wrote to stdout, with what is not UTF-8 replaced.
    pub stdout: String,
    /// The same for stderr.
    pub stderr: String,
    /// The `repr` or `util.inspect` of the last expression, unless that is `None` or `undefined`.
    pub value: Option<String>,
    /// What the code raised, or why the interpreter ended.
    pub error: Option<CodeError>,
    /// Plots, and the value if it is an image.
    pub images: Vec<CodeImage>,
    /// Whether it was interrupted for running past its time limit.
    pub timed_out: bool,
    /// Whether any output, value, error or image was cut or left out.
    pub truncated: bool,
    /// Whether the interpreter ended. The next call gets a fresh one.
    pub state_lost: bool,
}

/// An exception that the code did not catch.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CodeError {
    /// Its type, such as `ZeroDivisionError`.
    pub name: String,
    /// Its text.
    pub message: String,
    /// All of it, as the language prints it.
    pub traceback: String,
    /// The innermost line of this call's source that led to it, from 1.
    pub line: Option<u32>,
}

/// An image that the code showed.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CodeImage {
    /// `image/png`, `image/jpeg` or `image/svg+xml`.
    pub media_type: String,
    /// The contents of such a file.
    pub data: Vec<u8>,
}

impl Code {
    /// Source in this language.
    pub fn new(language: Language, source: impl Into<String>) -> Self {
        Self {
            language,
            source: source.into(),
            context: "default".into(),
            timeout: None,
            output_limit: 1 << 20,
        }
    }

    /// Python source.
    pub fn python(source: impl Into<String>) -> Self {
        Self::new(Language::Python, source)
    }

    /// JavaScript source.
    pub fn node(source: impl Into<String>) -> Self {
        Self::new(Language::Node, source)
    }

    /// Which of the language's interpreters runs it, by default `default`. Calls to one take turns.
    pub fn context(mut self, name: impl Into<String>) -> Self {
        self.context = name.into();
        self
    }

    /// After this long, interrupts the code and keeps the state. By default it is the sandbox's time limit.
    /// The interpreter's start and the wait for a turn do not count.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// The most that is kept of each of stdout, stderr and the value, by default 1 MiB. The code runs on.
    pub fn output_limit(mut self, bytes: usize) -> Self {
        self.output_limit = bytes;
        self
    }
}

impl From<&str> for Code {
    fn from(source: &str) -> Self {
        Self::python(source)
    }
}

impl From<&String> for Code {
    fn from(source: &String) -> Self {
        Self::python(source)
    }
}

impl From<String> for Code {
    fn from(source: String) -> Self {
        Self::python(source)
    }
}

impl fmt::Display for Language {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Python => "Python",
            Self::Node => "Node",
        })
    }
}
