//! All that differs between hosts. The other host-side crates make no system call that `std` and
//! tokio do not offer everywhere.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("cloche runs on x86-64 Linux hosts only");

#[cfg(target_os = "linux")]
mod linux;

#[cfg(target_os = "linux")]
pub use linux::*;

/// Something that this machine cannot do, and how to change that.
#[derive(Clone, Debug, serde::Deserialize, serde::Serialize, thiserror::Error)]
#[error("{problem}")]
pub struct Unavailable {
    pub problem: String,
    pub fix: String,
}

impl Unavailable {
    pub fn new(problem: impl Into<String>, fix: impl Into<String>) -> Self {
        Self { problem: problem.into(), fix: fix.into() }
    }

    /// The same, as the cause of something larger.
    pub fn within(self, context: &str) -> Self {
        Self { problem: format!("{context}, and {}", self.problem), ..self }
    }
}
