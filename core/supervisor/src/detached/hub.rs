//! Shares one sandbox between its clients, and decides when it stops.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;

use cloche_protocol::command::{Channel, CommandId, CommandSpec, ToCommand};
use cloche_protocol::control::{CommandEvent, FromSupervisor, SandboxInfo, ToSupervisor};
use cloche_protocol::detached::{self, Answer, Detachment, Question, Status};
use cloche_protocol::files::{FileTask, GRACE};
use cloche_protocol::gateway::Report;
use cloche_protocol::transport::Outbox;
use cloche_protocol::{Error, ErrorCode};
use tokio::time::{Duration, Instant};

use super::background::{Backgrounds, Post};
use crate::reports::Reporter;

pub type ClientId = u64;
/// A command, or a question, as its client knows it.
pub type Stream = (ClientId, CommandId);

const CREATOR: ClientId = 1;
const SIGTERM: i32 = 15;

pub struct Hub {
    /// Dropping it ends the sandbox.
    to_sandbox: Option<Outbox>,
    clients: HashMap<ClientId, Client>,
    last_id: u64,
    /// Commands that end with their client, by the guest's id, and the other way round.
    owners: HashMap<CommandId, Stream>,
    commands: HashMap<Stream, CommandId>,
    backgrounds: Backgrounds,
    changers: VecDeque<ClientId>,
    askers: HashMap<u64, (Stream, Sequel)>,
    /// The folder of the snapshot that it starts from, until it is ready.
    origin: Option<PathBuf>,
    /// The denials and warnings so far, which the gateway bounds.
    reports: Vec<Report>,
    info: Option<SandboxInfo>,
    is_detached: bool,
    status: Status,
    has_news: bool,
    idle_timeout: Option<Duration>,
    last_active: Instant,
    end_of_life: Option<Instant>,
    patience: Duration,
    /// The one client that may still start commands.
    reserver: Option<ClientId>,
    stopping: Option<Stopping>,
}

struct Client {
    outbox: Outbox,
    follower: Option<Reporter>,
}

/// What is left to do once the sandbox has done what it was asked.
enum Sequel {
    Nothing,
    Paused(bool),
    SaveProcesses(PathBuf),
}

struct Stopping {
    why: &'static str,
    step: Step,
    deadline: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Step {
    /// By the command that ends the others, and flushes the disk.
    Settling(CommandId),
    /// That could not start, as the others leave it no room. So they are ended from here first.
    Terminating,
    Killing,
}

impl Hub {
    pub fn new(terms: &Detachment, origin: Option<PathBuf>, to_sandbox: Outbox) -> Self {
        let (clients, owners, commands, backgrounds, changers, askers, reports) = Default::default();
        Self {
            to_sandbox: Some(to_sandbox),
            clients,
            last_id: 0,
            owners,
            commands,
            backgrounds,
            changers,
            askers,
            origin,
            reports,
            info: None,
            is_detached: false,
            status: Status { version: 1, started: detached::now(), ..Status::default() },
            has_news: false,
            idle_timeout: terms.idle_timeout,
            last_active: Instant::now(),
            end_of_life: terms.max_age.and_then(|age| Instant::now().checked_add(age)),
            patience: terms.guest_timeout,
            reserver: None,
            stopping: None,
        }
    }

    /// Whether it takes new clients.
    pub fn is_open(&self) -> bool {
        self.is_detached
    }

    pub fn admit(&mut self, outbox: Outbox) -> ClientId {
        if let Some(info) = &self.info {
            self.reports.iter().for_each(|report| outbox.send(&FromSupervisor::Report(report.clone())));
            outbox.send(&FromSupervisor::Ready(info.clone()));
        }
        let id = self.fresh_id();
        self.clients.insert(id, Client { outbox, follower: None });
        id
    }

    pub fn dismiss(&mut self, client: ClientId) {
        self.clients.remove(&client);
        self.reserver.take_if(|reserver| *reserver == client);
        self.backgrounds.leave(|(its, _)| its == client);
        let orphans: Vec<_> = self.commands.extract_if(|(its, _), _| *its == client).collect();
        for (_, id) in orphans {
            self.owners.remove(&id);
            let ending = [
                ToCommand::Kill,
                ToCommand::CloseOutput(Channel::Stdout),
                ToCommand::CloseOutput(Channel::Stderr),
            ];
            ending.into_iter().for_each(|message| self.send(&ToSupervisor::Command(id, message)));
            self.last_active = Instant::now();
        }
        if client == CREATOR && !self.is_detached {
            self.to_sandbox = None;
        }
    }

    pub fn client_sent(&mut self, client: ClientId, message: ToSupervisor) {
        match message {
            ToSupervisor::Command(theirs, ToCommand::Start(spec)) => self.start((client, theirs), spec, None),
            ToSupervisor::Background(theirs, name, spec) => self.start((client, theirs), spec, Some(name)),
            ToSupervisor::Command(theirs, message) => match self.commands.get(&(client, theirs)) {
                Some(id) => self.send(&ToSupervisor::Command(*id, message)),
                None => self.backgrounds.client_sent((client, theirs), message),
            },
            ToSupervisor::Attach(theirs, name) => self.backgrounds.attach((client, theirs), &name),
            ToSupervisor::Leave(theirs) => self.backgrounds.leave(|stream| stream == (client, theirs)),
            ToSupervisor::Change(_) => {
                self.changers.push_back(client);
                self.send(&message);
            }
            ToSupervisor::Follow => {
                let id = self.info.as_ref().map(|info| info.id.clone()).unwrap_or_default();
                if let Some(client) = self.clients.get_mut(&client) {
                    client.follower.get_or_insert_with(|| Reporter::new(id, client.outbox.clone()));
                }
                self.send(&message);
            }
            ToSupervisor::Ask(theirs, question) => self.ask((client, theirs), question),
        }
        self.post();
    }

    pub fn sandbox_sent(&mut self, message: FromSupervisor) {
        match message {
            FromSupervisor::Ready(ref info) => {
                (self.status.ports, self.info) = (info.ports.clone(), Some(info.clone()));
                self.last_active = Instant::now();
                if let Some(folder) = self.origin.take().filter(|_| info.is_resumed) {
                    self.last_id = self.last_id.max(self.backgrounds.load(&folder));
                }
                self.tell(CREATOR, &message);
            }
            FromSupervisor::Command(id, event) => self.command_did(id, event),
            FromSupervisor::Changed(_) => {
                self.changers.pop_front().into_iter().for_each(|client| self.tell(client, &message));
            }
            FromSupervisor::Answer(id, answer) => {
                let Some(((client, theirs), sequel)) = self.askers.remove(&id) else { return };
                let answer = answer.and_then(|answer| self.follow_up(&answer, sequel).map(|()| answer));
                self.tell(client, &FromSupervisor::Answer(theirs, answer));
            }
            FromSupervisor::Report(report @ Report::Decided(_)) => {
                let followers = self.clients.values_mut().filter_map(|client| client.follower.as_mut());
                followers.for_each(|follower| follower.send(report.clone()));
            }
            FromSupervisor::Report(ref report) => {
                self.clients.values().for_each(|client| client.outbox.send(&message));
                self.reports.push(report.clone());
            }
            FromSupervisor::Ended(_) => {}
        }
        self.post();
    }

    /// The status, if it must be stored. No answer leaves before the caller next waits, so `ls` agrees with each.
    pub fn news(&mut self) -> Option<&Status> {
        std::mem::take(&mut self.has_news).then_some(&self.status)
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.to_sandbox.as_ref().filter(|_| self.is_detached)?;
        let deadline = self.stopping.as_ref().map(|stopping| stopping.deadline);
        deadline.or_else(|| self.end_of_life.into_iter().chain(self.end_of_idling()).min())
    }

    /// Its deadline has come.
    pub fn tick(&mut self) {
        if self.step() == Some(Step::Terminating) {
            self.tell_commands(|| ToCommand::Kill);
            self.go_on_to(Step::Killing, self.patience);
        } else if self.stopping.is_some() {
            self.to_sandbox = None;
        } else if self.end_of_life.is_some_and(|end| end <= Instant::now()) {
            self.stop("it reached its maximum age");
        } else {
            self.stop("it was idle for too long");
        }
    }

    /// The engine is gone.
    pub fn end(mut self, lived: Result<(), Error>, record: impl FnOnce(&Status)) {
        let why = self.stopping.as_ref().map_or("its start was cut short", |stopping| stopping.why);
        self.status.ended = Some(lived.as_ref().map_or_else(Error::to_string, |()| why.into()));
        record(&self.status);
        let hint = "start it again: `cloche start NAME`";
        let error = lived.err().unwrap_or(Error::new(
            ErrorCode::Closed,
            format!("the sandbox has stopped: {why}"),
            hint,
        ));
        self.clients.values().for_each(|client| client.outbox.send(&FromSupervisor::Ended(error.clone())));
    }

    fn start(&mut self, stream: Stream, spec: Box<CommandSpec>, name: Option<String>) {
        let id = self.fresh_id();
        let admitted = match name {
            _ if self.is_closed_to(stream.0) => Err(stopping()),
            Some(name) => self.backgrounds.add(id, stream, name, &spec),
            None => {
                self.owners.insert(id, stream);
                self.commands.insert(stream, id);
                Ok(())
            }
        };
        match admitted {
            Ok(()) => self.send(&ToSupervisor::Command(id, ToCommand::Start(spec))),
            Err(error) => {
                self.tell(stream.0, &FromSupervisor::Command(stream.1, CommandEvent::Failed(error)))
            }
        }
    }

    fn command_did(&mut self, id: CommandId, event: CommandEvent) {
        let has_failed = matches!(event, CommandEvent::Failed(_));
        let is_last = has_failed || matches!(event, CommandEvent::Exited { .. });
        match self.owners.get(&id) {
            Some((client, theirs)) => self.tell(*client, &FromSupervisor::Command(*theirs, event)),
            None => self.backgrounds.command_did(id, event),
        }
        if is_last {
            self.owners.remove(&id).and_then(|stream| self.commands.remove(&stream));
            self.last_active = Instant::now();
            let has_commands = self.running().next().is_some();
            match self.step() {
                Some(Step::Settling(command)) if command == id && has_failed && has_commands => {
                    self.tell_commands(|| ToCommand::Signal(SIGTERM));
                    self.go_on_to(Step::Terminating, GRACE);
                }
                Some(Step::Settling(command)) if command == id => self.to_sandbox = None,
                Some(Step::Terminating | Step::Killing) if !has_commands => {
                    let step = self.settle();
                    self.go_on_to(step, GRACE + self.patience);
                }
                _ => {}
            }
        }
    }

    fn ask(&mut self, stream: Stream, question: Question) {
        let answer = match question {
            Question::Detach => {
                (self.is_detached, self.has_news) = (true, true);
                Ok(Answer::Done)
            }
            Question::Stop => return self.stop("it was stopped"),
            Question::Processes => Ok(Answer::Processes(self.backgrounds.list())),
            Question::Output(name) => self.backgrounds.output(&name).map(Answer::Output),
            _ if self.is_closed_to(stream.0) => Err(stopping()),
            Question::Reserve => {
                self.reserver = Some(stream.0);
                Ok(Answer::Done)
            }
            question => return self.pass_on(stream, question),
        };
        self.tell(stream.0, &FromSupervisor::Answer(stream.1, answer));
    }

    fn pass_on(&mut self, stream: Stream, mut question: Question) {
        let sequel = match &mut question {
            Question::Pause => Sequel::Paused(true),
            Question::Resume => Sequel::Paused(false),
            Question::Snapshot(capture) if capture.with_memory => {
                capture.background = self.backgrounds.running().collect();
                Sequel::SaveProcesses(capture.folder.clone())
            }
            _ => Sequel::Nothing,
        };
        let id = self.fresh_id();
        self.askers.insert(id, (stream, sequel));
        self.send(&ToSupervisor::Ask(id, question));
    }

    fn follow_up(&mut self, answer: &Answer, sequel: Sequel) -> Result<(), Error> {
        (self.has_news, self.last_active) = (true, Instant::now());
        if let (Answer::Ports(ports), Some(info)) = (answer, &mut self.info) {
            (info.ports, self.status.ports) = (ports.clone(), ports.clone());
        }
        match sequel {
            Sequel::Nothing => {}
            Sequel::Paused(is_paused) => self.status.is_paused = is_paused,
            // The answer comes before all that the guest did since, so they are as the snapshot has them.
            Sequel::SaveProcesses(folder) => {
                self.backgrounds.save(&folder).map_err(|error| Error::io("write the snapshot", error))?
            }
        }
        Ok(())
    }

    fn stop(&mut self, why: &'static str) {
        if self.stopping.is_none() {
            let step = self.settle();
            self.stopping = Some(Stopping { why, step, deadline: Instant::now() + GRACE + self.patience });
        }
    }

    fn settle(&mut self) -> Step {
        let command = self.fresh_id();
        let (root, task) = (|| b"/".to_vec().into(), Some(FileTask::Settle));
        let spec = CommandSpec {
            arguments: vec![root()],
            directory: Some(root()),
            task,
            user: Some("0".into()),
            ..CommandSpec::default()
        };
        self.send(&ToSupervisor::Ask(command, Question::Resume));
        self.send(&ToSupervisor::Command(command, ToCommand::Start(spec.into())));
        Step::Settling(command)
    }

    fn step(&self) -> Option<Step> {
        self.stopping.as_ref().map(|stopping| stopping.step)
    }

    fn go_on_to(&mut self, step: Step, time: Duration) {
        if let Some(stopping) = &mut self.stopping {
            (stopping.step, stopping.deadline) = (step, Instant::now() + time);
        }
    }

    fn running(&self) -> impl Iterator<Item = CommandId> {
        self.owners.keys().copied().chain(self.backgrounds.running())
    }

    fn tell_commands(&self, message: impl Fn() -> ToCommand) {
        self.running().for_each(|id| self.send(&ToSupervisor::Command(id, message())));
    }

    fn is_closed_to(&self, client: ClientId) -> bool {
        self.stopping.is_some() || self.reserver.is_some_and(|reserver| reserver != client)
    }

    fn end_of_idling(&self) -> Option<Instant> {
        let is_idle = self.running().next().is_none() && self.askers.is_empty() && !self.status.is_paused;
        self.last_active.checked_add(self.idle_timeout.filter(|_| is_idle)?)
    }

    fn post(&mut self) {
        for post in self.backgrounds.take_post() {
            match post {
                Post::Guest(id, message) => self.send(&ToSupervisor::Command(id, message)),
                Post::Client((client, theirs), event) => {
                    self.tell(client, &FromSupervisor::Command(theirs, event))
                }
            }
        }
    }

    fn send(&self, message: &ToSupervisor) {
        self.to_sandbox.iter().for_each(|sandbox| sandbox.send(message));
    }

    fn tell(&self, client: ClientId, message: &FromSupervisor) {
        self.clients.get(&client).into_iter().for_each(|client| client.outbox.send(message));
    }

    fn fresh_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}

fn stopping() -> Error {
    Error::new(ErrorCode::Closed, "the sandbox is stopping", "start it again: `cloche start NAME`")
}
