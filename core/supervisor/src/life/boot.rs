//! From a jailed engine to an agent that is ready, with its files and its variables.

use cloche_image::{host, stored};
use cloche_protocol::agent::{Entry, FromAgent, Opening, Setup};
use cloche_protocol::control::{Engine, JailGap, SandboxInfo};
use cloche_protocol::{ByteBuf, Error, Hello, VERSION};
use tokio::time::Duration;

use super::Sandbox;
use super::serving::Guest;
use crate::failure::{self, Failure};

impl Sandbox {
    #[tracing::instrument(skip_all)]
    pub(super) async fn boot(&mut self, guest: &mut Guest<'_>) -> Result<SandboxInfo, Failure> {
        let woken = self.woken.take();
        if woken.is_none() {
            self.machine.give_orders().await;
        }
        let session = std::mem::replace(&mut self.session, Ok(None));
        let (notice, session) = (session.as_ref().err().cloned(), session.unwrap_or_default());
        let (is_resumed, has_greeted) = (session.is_some(), woken.is_some());
        let files = self.prepared_files.take().or_else(|| (!is_resumed).then(|| self.files()));

        let confinement = match woken {
            Some(confinement) => confinement,
            None => self.machine.confinement().await.inspect(|_| tracing::debug!("the engine is jailed"))?,
        };
        match session {
            Some(session) => self.revive(session, guest).await?,
            None => {
                if !has_greeted {
                    check_version(guest.receive().await?)?;
                }
                self.set_up(files.unwrap_or_default(), guest);
            }
        }
        match guest.receive().await? {
            FromAgent::Ready => {}
            FromAgent::NoPlace { path, cause } => {
                return Err(failure::no_place(&path, &cause, self.image.is_some()).into());
            }
            _ => return Err(Failure::Violation("it spoke before it was ready".into())),
        }
        tracing::debug!("the guest is ready");

        let gap = confinement.missing.map(|why| JailGap { problem: why.problem, fix: why.fix });
        let mut info = SandboxInfo::new(self.id.clone(), self.choice.kind, self.choice.notice.take(), gap);
        (info.ports, info.is_resumed) = (self.gateway.ports(), is_resumed);
        info.notices.extend(notice);
        Ok(info)
    }

    pub(super) fn files(&self) -> Vec<(String, Entry)> {
        let (certificates, has_one_user) = (self.gateway.certificates(), self.choice.kind == Engine::Process);
        let mut files = match &self.image {
            Some(image) => stored::files(&certificates, image, has_one_user),
            None if self.premises.is_some() => Vec::new(),
            None => host::files(&certificates),
        };
        // A guest that has run before may have added users.
        if self.is_used() {
            files.retain(|(path, _)| !["/etc/passwd", "/etc/group"].contains(&path.as_str()));
        }
        files
    }

    fn is_used(&self) -> bool {
        self.machine.spec().origin.is_some() || self.kept.as_ref().is_some_and(|kept| !kept.is_new)
    }

    pub(super) fn whole_env(&self) -> Vec<(String, ByteBuf)> {
        if let Some(premises) = &self.premises {
            return premises.env(self.env.clone());
        }
        let owned = |(name, value): (&str, &str)| (name.to_owned(), ByteBuf::from(value));
        host::env().map(owned).chain(self.env.clone()).collect()
    }

    fn set_up(&mut self, files: Vec<(String, Entry)>, guest: &Guest<'_>) {
        let env = self.whole_env();
        tracing::debug!("the agent has started");
        let setup = Setup {
            since_epoch: since_epoch(),
            keeps_disk: self.kept.is_some(),
            is_used: self.is_used(),
            hostname: host::HOSTNAME.into(),
            mtu: self.choice.mtu(),
            share: self.choice.share(),
            workspace: self.workspace.take(),
            has_disk: self.limits.disk_mib.is_some(),
            has_image: self.image.is_some(),
            files,
            folders: std::mem::take(&mut self.folders),
            env,
        };
        guest.outbox.send(&Opening::Setup(setup.into()));
    }
}

pub fn check_version(Hello { protocol }: Hello) -> Result<(), Error> {
    if protocol == VERSION { Ok(()) } else { Err(Error::version_mismatch("guest agent", protocol)) }
}

pub fn since_epoch() -> Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}
