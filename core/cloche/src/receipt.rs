//! The account of one sandbox's run, written when it is closed.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use cloche_protocol::detached::now;
use cloche_workspace::real_path;
use serde_json::{Value, json};

use crate::connection::History;
use crate::programs::Reach;
use crate::settings::Settings;
use crate::{Error, Result, Sandbox, SandboxBuilder, Standing, invalid, sha256};

const VERSION: u32 = 1;
/// Of the changed files that it lists. Ignored ones give way.
const FILE_LIMIT: usize = 10_000;

/// What is known from the start.
pub(crate) struct Receipt {
    file: File,
    facts: Value,
}

impl SandboxBuilder {
    /// Writes a receipt of the run to this file, as JSON, when the sandbox is closed. Until then the file is empty.
    pub fn receipt(mut self, file: impl Into<PathBuf>) -> Self {
        self.receipt = Some(file.into());
        self
    }

    /// It blocks.
    pub(crate) fn open_receipt(&self, reach: &Reach) -> Result<Option<Receipt>> {
        let Some(path) = &self.receipt else { return Ok(None) };
        if reach.can_write(path) {
            let message = format!("the guest could forge the receipt {}", crate::quoted(path));
            return Err(invalid(message, "put it outside the folders that the guest can write to"));
        }
        let mut others = self
            .log
            .iter()
            .chain(&self.policy_file)
            .chain(&self.network.upstream_cas)
            .chain(self.secret_files());
        if path == Path::new("/dev/stdout") {
            return Err(invalid(
                "the receipt cannot go to stdout, which is the command's",
                "name a file, or `/dev/stderr`",
            ));
        } else if path != Path::new("/dev/stderr") && others.any(|other| real_path(other) == real_path(path))
        {
            let message =
                format!("the receipt would replace {}, which the sandbox also uses", crate::quoted(path));
            return Err(invalid(message, "give it a file of its own"));
        }
        let unusable = |error| {
            invalid(
                format!("cannot write the receipt {}: {error}", crate::quoted(path)),
                "name a file in a folder that you can write to",
            )
        };
        let file = cloche_platform::files::create_without_following(path).map_err(unusable)?;
        let image = self.image.as_deref().unwrap_or(crate::images::HOST);
        Ok(Some(Receipt {
            file,
            facts: json!({ "version": VERSION, "started": now(), "image": image, "snapshot": self.snapshot }),
        }))
    }
}

impl Receipt {
    /// The hash covers what the guest is granted at its start, but no value of a secret, a variable or a login.
    pub fn of(mut self, Settings { spec, image, review, .. }: &Settings) -> Self {
        let folders: Vec<_> =
            spec.folders.iter().filter(|folder| folder.guest != cloche_protocol::agent::COPY_PATH).collect();
        let secrets: Vec<_> = spec.gateway.all_secrets().map(|secret| &secret.terms).collect();
        let (gateway, workspace) =
            (&spec.gateway, review.as_ref().map(|(review, is_writable)| (review.terms(), is_writable)));
        let changes: Vec<_> = gateway.changes.iter().map(ToString::to_string).collect();
        let proxies = [&gateway.proxies.for_http, &gateway.proxies.for_others];
        let proxies = proxies.map(|proxy| proxy.iter().flatten().map(|proxy| &proxy.address).next());
        let cas: Vec<_> = gateway.upstream_cas.iter().map(|ca| (&ca.contents, &ca.hosts)).collect();
        let variables: BTreeSet<_> = spec.env.iter().map(|(name, _)| name).collect();
        let network = json!([
            gateway.policy,
            changes,
            gateway.asking,
            gateway.ports,
            proxies,
            gateway.proxies.except,
            cas
        ]);
        let policy = json!([network, secrets, variables, folders, workspace]).to_string();
        self.facts["policy_hash"] = format!("sha256:{}", sha256(&policy)).into();
        self.facts["image_digest"] =
            image.as_ref().map(|image| format!("sha256:{}", image.files.id())).into();
        self.facts["writable_folders"] = folders
            .iter()
            .filter(|folder| !folder.writable.is_empty())
            .map(|folder| folder.host.clone())
            .collect();
        self
    }

    /// It blocks.
    pub fn write(mut self, sandbox: &Sandbox, exit_status: Option<u8>, outcome: &Result<()>) -> Result<()> {
        let (info, History { reached, amendments, has_gaps }) =
            (sandbox.info(), sandbox.connection().history());
        let hosts: BTreeSet<_> =
            reached.iter().map(|reached| format!("{}:{}", reached.host, reached.port)).collect();
        let secrets: BTreeSet<_> = reached.iter().flat_map(|reached| &reached.secret).collect();
        let denial = |denial: crate::Denial| json!({ "host": denial.host, "port": denial.port, "reason": denial.reason, "request": denial.request });
        let mut changes = sandbox.change_set().map(|set| set.changes()).transpose()?.unwrap_or_default();
        changes.retain(|change| !change.is_folder());
        let not_kept = sandbox.change_set().map_or(&[][..], |set| &set.not_kept);
        let is_complete = !has_gaps && changes.len() <= FILE_LIMIT;
        if changes.len() > FILE_LIMIT {
            changes
                .sort_by_key(|change| matches!(change.standing, Standing::Ignored(_) | Standing::Dropped(_)));
        }
        let files = changes.into_iter().take(FILE_LIMIT).map(|change| {
            let standing = match change.standing {
                Standing::Pending => "pending",
                Standing::Ignored(_) => "ignored",
                _ => "left_out",
            };
            json!({ "path": change.path.to_string_lossy(), "kind": change.kind, "standing": standing })
        });
        let more = json!({
            "sandbox": info.id,
            "ended": now(),
            "engine": info.engine,
            "jail": info.jail,
            "policy_changes": amendments,
            "hosts": hosts,
            "secrets": secrets,
            "denials": sandbox.denials().into_iter().map(denial).collect::<Value>(),
            "is_complete": is_complete,
            "change_set": sandbox.change_set().map(|set| &set.id),
            "files": files.collect::<Value>(),
            "not_kept": not_kept,
            "protected_changes": sandbox.protected_changes().iter().map(ToString::to_string).collect::<Value>(),
            "exit_status": exit_status,
            "error": outcome.as_ref().err().map(ToString::to_string),
        });
        more.as_object().into_iter().flatten().for_each(|(key, value)| self.facts[key] = value.clone());
        let text = cloche_policy::printable_json(&format!("{:#}", self.facts));
        writeln!(self.file, "{text}").map_err(|error| Error::io("write the receipt", error))
    }
}
