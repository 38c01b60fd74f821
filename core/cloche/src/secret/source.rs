//! Where a secret's value comes from.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use cloche_protocol::secret::{Renewal, SecretSpec, Terms, Value, missing};
use zeroize::Zeroizing;

use super::SecretStore;
use crate::programs::Reach;
use crate::{Error, ErrorCode, Result, absolute, invalid, quoted, read_small};

const DEFAULT_TTL: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub enum Source {
    Given(Zeroizing<String>),
    Variable(String),
    Store(String),
    /// Both under the secret's own name.
    VariableOrStore,
    File(PathBuf),
    /// Without a folder, it runs in this process's.
    Command {
        arguments: Vec<OsString>,
        folder: Option<PathBuf>,
    },
    /// The URL of a token endpoint. The tokens are in the store, under the secret's own name.
    Oauth(String),
}

impl Source {
    /// Whether there is something to read. A file or a command is taken at its word.
    pub fn is_there(&self, name: &str) -> Result<bool> {
        let is_set = |variable: &str| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        let is_stored = |name: &str| Ok(SecretStore::open()?.path(name)?.exists());
        match self {
            Self::Variable(its) => Ok(is_set(its)),
            Self::Store(its) => is_stored(its),
            Self::VariableOrStore if is_set(name) => Ok(true),
            Self::VariableOrStore | Self::Oauth(_) => is_stored(name),
            Self::Given(_) | Self::File(_) | Self::Command { .. } => Ok(true),
        }
    }

    pub fn read(&self, terms: Terms, ttl: Option<Duration>, reach: &Reach) -> Result<SecretSpec> {
        let name = &*terms.name.clone();
        let spec =
            SecretSpec { terms, value: None, renewal: None, login_file: None, may_log_in: false, seed: None };
        let variable = |variable: &str| {
            std::env::var_os(variable).map(|value| Value::new(name, value.as_encoded_bytes()))
        };
        let value = match self {
            Self::Given(value) => Value::new(name, value.as_bytes()),
            Self::Variable(its) => variable(its)
                .unwrap_or_else(|| Err(missing(name, &format!("the variable {} is not set", quoted(its))))),
            Self::Store(its) => SecretStore::open()?
                .get(its)?
                .ok_or_else(|| missing(name, &format!("the store has no `{its}`"))),
            Self::VariableOrStore => match variable(name) {
                Some(value) => value,
                None => SecretStore::open()?
                    .get(name)?
                    .ok_or_else(|| missing(name, "there is no such variable, and it is not in the store")),
            },
            Self::File(path) => {
                reach.check_hidden(path)?;
                let bytes = read_small(path, "the secret's file").map_err(|error| {
                    Error::new(
                        ErrorCode::SecretMissing,
                        format!("the secret `{name}` has no value: {error}"),
                        error.hint(),
                    )
                })?;
                Value::from_text(name, &Zeroizing::new(bytes))
            }
            Self::Command { arguments, folder } => {
                let renewal = renewal(name, arguments, folder.as_deref(), ttl.unwrap_or(DEFAULT_TTL), reach)?;
                let output = cloche_platform::programs::output_of(renewal.command()).map_err(|error| {
                    let message = format!(
                        "the secret `{name}` has no value: its command failed in {}: {error}",
                        quoted(&renewal.folder)
                    );
                    Error::new(
                        ErrorCode::SecretMissing,
                        message,
                        "run it yourself to see why; its words are not shown, as they may hold the value",
                    )
                })?;
                let value = Some(Value::from_text(name, &output)?);
                return Ok(SecretSpec { value, renewal: Some(renewal), ..spec });
            }
            Self::Oauth(_) => {
                let file = absolute(&SecretStore::open()?.path(name)?)?;
                return Ok(SecretSpec { may_log_in: !file.exists(), login_file: Some(file), ..spec });
            }
        };
        Ok(SecretSpec { value: Some(value?), ..spec })
    }
}

/// The command runs on the host while the guest does, so nothing that it runs may be the guest's to change.
fn renewal(
    name: &str,
    command: &[OsString],
    folder: Option<&Path>,
    ttl: Duration,
    reach: &Reach,
) -> Result<Renewal> {
    let refused =
        |why: String, hint: &str| invalid(format!("the command of the secret `{name}` {why}"), hint);
    let (program, arguments) = command
        .split_first()
        .ok_or_else(|| refused("is empty".into(), "give a program and its arguments"))?;
    let folder = folder
        .map_or_else(std::env::current_dir, |folder| Ok(folder.into()))
        .map_err(|error| Error::io("find the working directory", error))?;
    let program = match Path::new(program) {
        path if path.components().count() > 1 => folder.join(path),
        path => reach.find_program(path).ok_or_else(|| {
            refused(
                format!("needs {}, which is not on PATH", quoted(path)),
                "install it outside the folders that the guest can write to",
            )
        })?,
    };
    let named = arguments.iter().map(|argument| folder.join(argument)).filter(|path| path.is_file());
    let within = || arguments.iter().find(|argument| reach.is_led_to_by(argument)).map(PathBuf::from);
    if let Some(path) =
        std::iter::once(program.clone()).chain(named).find(|path| reach.can_write(path)).or_else(within)
    {
        return Err(refused(
            format!("uses {}, which the guest can write to", quoted(path)),
            "keep it outside the writable folders",
        ));
    }
    // Many programs run code that they find in their working directory.
    let folder =
        if reach.can_write(&folder) || reach.can_write_below(&folder) { PathBuf::from("/") } else { folder };
    Ok(Renewal { program, arguments: arguments.into(), env: reach.environment(), folder, ttl })
}
