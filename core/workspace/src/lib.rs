//! The host folders that a guest is given live: which parts it may write, and which are protected.
//!
//! This only plans. The jail enforces the plan with mounts. For a folder that is copied, see [`review`].

#![forbid(unsafe_code)]

#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod git;
mod git_index;
mod git_settings;
mod names;
mod protected;
mod request;
pub mod review;
mod spellings;
mod toolchains;

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use cloche_protocol::folder::Folder;
use cloche_protocol::{Error, ErrorCode, frame};
pub use protected::{Change, ProtectedChange, is_protected_name};
pub use request::{Request, check_fits_host_image, check_no_planted_link, exposed_by, links_to, real_path};
pub use spellings::Spellings;
pub use toolchains::program_folders;

use crate::protected::Survey;

const FOLDER_LIMIT: usize = 64;

/// Files of cloche's own that a folder may hold.
#[derive(Default)]
pub struct OwnFiles {
    /// No folder may expose these: cloche's data, and the files that secrets are read from.
    pub hidden: Vec<PathBuf>,
    /// The volumes that were asked for. They are cloche's data, and nothing on the host runs what is in them.
    pub volumes: Vec<PathBuf>,
    /// Files that cloche reads, such as CAs.
    pub inputs: Vec<PathBuf>,
    pub policy: Option<PathBuf>,
    /// Read-only like the policy, but it is expected to change.
    pub log: Option<PathBuf>,
}

/// The protected paths as they were when the sandbox began.
pub struct Baseline {
    survey: Survey,
    writable: Vec<PathBuf>,
    /// The policy file, and the links that lead to it.
    policy: Vec<PathBuf>,
}

pub struct Plan {
    /// Parents come before what is mounted in them.
    pub folders: Vec<Folder>,
    /// Those of them that were not asked for: the repositories of worktrees.
    pub implied: Vec<String>,
    pub baseline: Baseline,
}

/// Checks the requests, and finds what must be protected.
pub fn plan(requests: &[Request], own: &OwnFiles) -> Result<Plan, Error> {
    if requests.len() > FOLDER_LIMIT {
        return Err(invalid(
            format!("a sandbox takes at most {FOLDER_LIMIT} folders"),
            "give it a parent of several",
        ));
    }
    let mut folders = requests.iter().map(Request::resolve).collect::<Result<Vec<_>, _>>()?;
    let is_users = |folder: &&Folder| !own.volumes.iter().any(|volume| volume == Path::new(&folder.host));
    let repositories: Vec<_> = folders
        .iter()
        .filter(is_users)
        .filter_map(|folder| git::outside_repository(folder, &folders))
        .collect();
    let implied = repositories.iter().map(|repository| repository.host.clone()).collect();
    folders.extend(repositories);
    folders.sort_by(|a, b| Path::new(&a.guest).cmp(Path::new(&b.guest)));
    folders.dedup();
    folders.iter().filter(is_users).try_for_each(|folder| request::check_hides(folder, &own.hidden))?;

    let mut fixed = request::check_nesting(&folders)?;
    let policy: Vec<_> = own
        .policy
        .iter()
        .flat_map(|path| [vec![real_path(path)], request::links_to(path)].concat())
        .collect();
    fixed.extend(policy.clone().into_iter().chain(own.log.as_deref().map(real_path)));
    let parts = |folder: &Folder| folder.writable.iter().map(|part| join(folder, part)).collect::<Vec<_>>();
    let writable: Vec<_> = folders.iter().filter(is_users).flat_map(parts).collect();
    let mut named =
        requests.iter().map(|request| &request.host).chain(&own.hidden).chain(&own.inputs).chain(&own.log);
    named.try_for_each(|path| request::check_no_planted_link(path, &writable))?;
    let survey = Survey::take(&writable, &policy);
    if let Some(gap) = &survey.gap {
        return Err(gap.refusal());
    }

    let pinned = survey
        .pinned
        .iter()
        .map(PathBuf::as_path)
        .chain(fixed.iter().flat_map(|path| path.ancestors().skip(1)));
    let pinned: BTreeSet<_> = pinned.collect();
    let protected: BTreeSet<_> = survey.found.keys().chain(&fixed).map(PathBuf::as_path).collect();
    for folder in folders.iter_mut().filter(|folder| !folder.writable.is_empty()) {
        let within = |paths: &BTreeSet<&Path>| {
            let relative =
                paths.iter().filter_map(|path| path.strip_prefix(&folder.host).ok()).map(Path::as_os_str);
            // What the user named as writable is not protected.
            relative
                .filter(|path| !path.is_empty() && !folder.writable.iter().any(|named| named == path))
                .map(Into::into)
                .collect()
        };
        (folder.protected, folder.pinned) = (within(&protected), within(&pinned));
    }
    Ok(Plan { folders, implied, baseline: Baseline { survey, writable, policy } })
}

/// A guest may have chosen the paths, so they are bytes.
type StoredBaseline = (Vec<(OsString, Option<u64>)>, Vec<OsString>, Vec<OsString>);

impl Baseline {
    /// For a sandbox that outlives this process. Under another release, its hashes may show changes that are none.
    pub fn to_bytes(&self) -> Vec<u8> {
        let bytes = |paths: &[PathBuf]| paths.iter().map(Into::into).collect();
        let found = self.survey.found.iter().map(|(path, state)| (path.into(), *state)).collect();
        let stored: StoredBaseline = (found, bytes(&self.writable), bytes(&self.policy));
        frame::encode(&stored)
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        let limit = bytes.len();
        let (found, writable, policy): StoredBaseline = frame::read_one(&mut bytes, limit).ok()?;
        let (mut survey, paths) =
            (Survey::default(), |bytes: Vec<OsString>| bytes.into_iter().map(Into::into).collect());
        survey.found.extend(found.into_iter().map(|(path, state)| (path.into(), state)));
        Some(Self { survey, writable: paths(writable), policy: paths(policy) })
    }

    /// The host's paths that the guest can write to.
    pub fn writable(&self) -> &[PathBuf] {
        &self.writable
    }

    /// Whether the guest could write to no folder.
    pub fn is_empty(&self) -> bool {
        self.writable.is_empty()
    }

    /// The protected paths that are new or changed. The guest must have ended.
    pub fn changes(&self) -> Vec<ProtectedChange> {
        Survey::take(&self.writable, &self.policy).since(&self.survey)
    }
}

/// A part of a folder, on the host. Joining the empty path would add a slash, which a file refuses.
fn join(folder: &Folder, part: impl AsRef<Path>) -> PathBuf {
    Path::new(&folder.host).components().chain(part.as_ref().components()).collect()
}

fn invalid(message: String, hint: &str) -> Error {
    Error::new(ErrorCode::InvalidArgument, message, hint)
}

fn shown(path: impl AsRef<Path>) -> String {
    format!("`{}`", cloche_policy::printable(path.as_ref().as_os_str().as_encoded_bytes(), 300))
}
