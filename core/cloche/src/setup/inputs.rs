//! What a step is given from the host.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cloche_protocol::secret::SecretSpec;

use super::SetupStep;
use crate::{Error, ErrorCode, Result, invalid, quoted};

/// Its `Debug` form is part of the result's name.
#[derive(Debug)]
pub struct Inputs {
    pub script: String,
    pub env: Vec<(String, OsString)>,
    pub files: BTreeMap<String, StepFile>,
}

#[derive(Debug)]
pub struct StepFile {
    pub contents: Vec<u8>,
    pub is_executable: bool,
}

impl Inputs {
    /// `env` is the task's.
    pub fn read(step: &SetupStep, mut env: Vec<(String, OsString)>) -> Result<Self> {
        for name in &step.pass_env {
            let value = std::env::var_os(name).ok_or_else(|| {
                let message = format!("the setup step's variable {} is not set", quoted(name));
                invalid(message, "export it, or take it out of the step's `pass_env`")
            })?;
            env.push((name.clone(), value));
        }
        Ok(Self { script: step.script.clone(), env, files: read_files(&step.files)? })
    }

    /// A step's sandbox has none of the task's secrets, so its supervisor cannot tell. What it keeps, the task reads.
    pub fn refuse_exposure(&self, secrets: &[SecretSpec]) -> Result<()> {
        let env = self.env.iter().map(|(name, value)| ("variable", &**name, value.as_encoded_bytes()));
        let files = self.files.iter().map(|(name, file)| ("file", &**name, &file.contents[..]));
        for (kind, name, bytes) in env.chain(files).chain([("key", "run", self.script.as_bytes())]) {
            if let Some(secret) = crate::secret::held_in(bytes, secrets) {
                return Err(Error::new(
                    ErrorCode::SecretExposed,
                    format!(
                        "the setup step's {kind} {} holds the value of the secret `{secret}`, which no guest must see",
                        quoted(name),
                    ),
                    "leave it out: a step cannot use a secret",
                ));
            }
        }
        Ok(())
    }
}

/// Each under its name in the guest.
fn read_files(paths: &[PathBuf]) -> Result<BTreeMap<String, StepFile>> {
    let mut inputs = BTreeMap::new();
    for path in paths {
        let refuse =
            |why: &str, hint| Err(invalid(format!("the setup step's file {} {why}", quoted(path)), hint));
        // A guest may have made a link on the way, to have a file of the host's copied in. It cannot have in `/`.
        if cloche_workspace::links_to(path).iter().any(|link| link.parent() != Some(Path::new("/"))) {
            return refuse("is a link, or is reached through one", "name the file that it leads to");
        }
        if path.exists() && !path.is_file() {
            return refuse("is no ordinary file", "name each file that the step needs");
        }
        let name = path.file_name().unwrap_or_default().to_string_lossy().into();
        let contents = crate::read_up_to(path, "the setup step's file", 16)?;
        let is_executable = path.metadata().is_ok_and(|file| cloche_platform::files::is_executable(&file));
        if inputs.insert(name, StepFile { contents, is_executable }).is_some() {
            return refuse("has the same name as another", "rename one, or give each a step of its own");
        }
    }
    Ok(inputs)
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_file_is_refused_behind_a_link_or_under_a_taken_name() {
        let site = tempfile::tempdir().unwrap();
        let root = site.path().canonicalize().unwrap();
        std::fs::create_dir(root.join("real")).unwrap();
        std::fs::write(root.join("real/list"), "x").unwrap();
        std::os::unix::fs::symlink("real", root.join("link")).unwrap();
        let read =
            |paths: &[&str]| super::read_files(&paths.iter().map(|path| root.join(path)).collect::<Vec<_>>());
        assert_eq!(read(&["real/list"]).unwrap()["list"].contents, b"x");
        for (paths, why) in
            [(&["link/list"][..], "a link"), (&["real"], "no ordinary"), (&["real/list"; 2], "same name")]
        {
            assert!(read(paths).unwrap_err().to_string().contains(why));
        }
    }
}
