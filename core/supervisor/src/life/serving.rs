//! A running sandbox's one loop: the owner's messages, the guest's, and time.

use cloche_platform::Stream;
use cloche_platform::clock::Jumps;
use cloche_protocol::agent::{FromAgent, ToAgent};
use cloche_protocol::command::{CommandId, CommandSpec, ToCommand};
use cloche_protocol::control::{CommandEvent, Engine, FromSupervisor, ToSupervisor};
use cloche_protocol::detached::{Answer, Question};
use cloche_protocol::frame::GUEST_LIMIT;
use cloche_protocol::gateway::Change;
use cloche_protocol::transport::{Outbox, Reader};
use cloche_protocol::{Error, ErrorCode};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, ReadHalf};
use tokio::time::Instant;

use super::boot::since_epoch;
use super::{Owner, Sandbox};
use crate::failure::{self, Failure};
use crate::relay::{Action, Relay};

/// When the memory that the start used is given back. A sandbox that ends sooner is spared the work.
const SETTLED_AFTER: std::time::Duration = std::time::Duration::from_millis(100);

/// The link to the agent, the commands on it, and where their events go.
pub struct Guest<'a> {
    messages: Reader<ReadHalf<Stream>>,
    pub outbox: Outbox,
    pub relay: Relay,
    to_owner: &'a Outbox,
}

impl Guest<'_> {
    pub async fn receive<T: DeserializeOwned>(&mut self) -> Result<T, Failure> {
        receive(&mut self.messages).await
    }
}

pub async fn receive<T: DeserializeOwned>(agent: &mut Reader<impl AsyncRead + Unpin>) -> Result<T, Failure> {
    agent.receive().await.map_err(|error| Failure::Violation(error.to_string()))?.ok_or(Failure::Stopped)
}

impl Sandbox {
    /// Returns `Ok` when the owner is done with the sandbox.
    pub(super) async fn serve(
        &mut self,
        agent: Stream,
        owner: &mut Owner<impl AsyncRead + Unpin>,
        to_owner: &Outbox,
    ) -> Result<(), Failure> {
        let ((messages, to_guest), patience) = (tokio::io::split(agent), self.patience);
        let (messages, outbox) = (Reader::new(messages, GUEST_LIMIT), Outbox::spawn(to_guest).0);
        let guest = &mut Guest { messages, outbox, relay: Relay::new(patience), to_owner };
        let jumps = Jumps::watch().map_err(|error| Error::io("watch the clock", error))?;
        let info = tokio::select! {
            booted = tokio::time::timeout(patience, self.boot(guest)) => booted.map_err(|_| Failure::NoBoot(patience))??,
            _ = owner.next::<ToSupervisor>() => return Ok(()),
        };
        self.supplies.due(&self.gateway).iter().for_each(|file| guest.outbox.send(file));
        to_owner.send(&FromSupervisor::Ready(info));
        tokio::spawn(async {
            tokio::time::sleep(SETTLED_AFTER).await;
            cloche_platform::memory::trim();
        });

        loop {
            let deadline = guest.relay.next_deadline();
            tokio::select! {
                // What has arrived counts first: this process may have been the one that was slow.
                biased;
                message = owner.next() => match message {
                    Some(ToSupervisor::Follow) => self.gateway.follow(),
                    Some(ToSupervisor::Change(change)) => {
                        owner.messages.wipe();
                        to_owner.send(&FromSupervisor::Changed(self.change(change, &guest.outbox)));
                    }
                    Some(ToSupervisor::Command(id, message)) => self.command(id, message, guest),
                    Some(ToSupervisor::Ask(number, question)) => {
                        to_owner.send(&FromSupervisor::Answer(number, self.answer(question, guest).await?));
                    }
                    // The rest are for a detached sandbox's hub.
                    _ => return Ok(()),
                },
                () = jumps.next() => self.set_clock(guest),
                message = guest.receive() => self.heard(message?, guest)?,
                (port, named) = self.gateway.next_unknown_caller() => guest.outbox.send(&ToAgent::WhoCalls(port, named)),
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now)), if deadline.is_some() => {}
            }
            // After every event, so that a guest cannot put off a time-out by talking.
            guest.relay.tick(Instant::now())?;
            self.pass_on(guest)?;
        }
    }

    pub(super) fn heard(&self, message: FromAgent, guest: &mut Guest<'_>) -> Result<(), Failure> {
        match message {
            FromAgent::Calls(port, caller) => self.gateway.learn_caller(port, caller),
            message => guest.relay.guest_sent(message, Instant::now())?,
        }
        Ok(())
    }

    pub(super) fn pass_on(&self, guest: &mut Guest<'_>) -> Result<(), Failure> {
        for action in guest.relay.actions() {
            match action {
                Action::Guest(message) => guest.outbox.send(&message),
                Action::Owner(id, event) => guest.to_owner.send(&FromSupervisor::Command(id, event)),
                Action::OwnerOutOfMemory(id, exit) => {
                    let error = failure::out_of_memory(self.limits.memory_mib)
                        .with_console(self.machine.console().tail());
                    let event = CommandEvent::Exited { exit, timed_out: false, out_of_memory: Some(error) };
                    guest.to_owner.send(&FromSupervisor::Command(id, event));
                }
            }
        }
        if guest.outbox.backlog_bytes() > guest.relay.backlog_limit() {
            return Err(Failure::Violation("it stopped reading".into()));
        }
        Ok(())
    }

    fn command(&mut self, id: CommandId, mut message: ToCommand, guest: &mut Guest<'_>) {
        if let ToCommand::Start(command) = &mut message {
            self.supplies.add_variables(&self.gateway, command);
            // Over days, a guest's clock drifts.
            if self.kept.is_some() {
                self.set_clock(guest);
            }
        }
        let screen = |spec: &CommandSpec| failure::refuse_exposure(&self.gateway, &spec.env, &spec.arguments);
        guest.relay.owner_sent(id, message, Instant::now(), screen);
    }

    fn set_clock(&self, guest: &Guest<'_>) {
        if self.choice.kind != Engine::Process && !guest.relay.is_paused() {
            guest.outbox.send(&ToAgent::SetClock(since_epoch()));
        }
    }

    async fn answer(
        &mut self,
        question: Question,
        guest: &mut Guest<'_>,
    ) -> Result<Result<Answer, Error>, Failure> {
        let done = |()| Answer::Done;
        Ok(match question {
            Question::Publish(port) => {
                self.gateway.publish(port).map(|()| Answer::Ports(self.gateway.ports()))
            }
            Question::Unpublish(port) => {
                self.gateway.unpublish(port).map(|()| Answer::Ports(self.gateway.ports()))
            }
            Question::Pause => self.set_paused(true, guest).map(done),
            Question::Resume => self.set_paused(false, guest).map(done),
            Question::Snapshot(order) if self.kept.is_some() => self.capture(order, guest).await?.map(done),
            _ => Err(Error::new(ErrorCode::InvalidArgument, "the sandbox is not detached", "detach it")),
        })
    }

    fn set_paused(&self, pauses: bool, guest: &mut Guest<'_>) -> Result<(), Error> {
        if pauses != guest.relay.is_paused() {
            self.machine.set_paused(pauses)?;
            guest.relay.set_paused(pauses, Instant::now());
            self.set_clock(guest);
        }
        Ok(())
    }

    fn change(&mut self, change: Change, to_guest: &Outbox) -> Result<(), Error> {
        let file = if let Change::AddSecret(secret) = &change {
            if let Some((name, _)) = self.env.iter().find(|(_, value)| secret.is_in(value)) {
                return Err(Error::secret_exposed(&format!("the variable `{name}`"), &secret.terms.name));
            }
            self.supplies.checked_file(&secret.terms)?
        } else {
            None
        };
        self.gateway.apply(change)?;
        self.supplies.add_files(file);
        self.supplies.due(&self.gateway).iter().for_each(|file| to_guest.send(file));
        Ok(())
    }
}
