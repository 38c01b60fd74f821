//! Passes commands between the owner and the guest, holding the guest to the protocol and to
//! time. It does no I/O: messages and the time come in, and actions go out.

use std::collections::{BTreeSet, HashMap};

use cloche_protocol::agent::{FromAgent, ToAgent};
use cloche_protocol::command::{COMMAND_LIMIT, CommandId, CommandSpec, Exit, FromCommand, ToCommand};
use cloche_protocol::control::CommandEvent;
use cloche_protocol::frame::HOST_LIMIT;
use cloche_protocol::window::{CHUNK, LAST_OUTPUT, Overrun, Window};
use cloche_protocol::{Error, ErrorCode};
use tokio::time::{Duration, Instant};

use crate::failure::{Failure, Launch};

#[derive(Debug, PartialEq)]
pub enum Action {
    Guest(ToAgent),
    Owner(CommandId, CommandEvent),
    /// An exit that the guest puts down to a lack of memory.
    OwnerOutOfMemory(CommandId, Exit),
}

pub struct Relay {
    patience: Duration,
    commands: HashMap<CommandId, Command>,
    most_at_once: usize,
    deadlines: BTreeSet<(Instant, CommandId)>,
    last_heard: Instant,
    /// When the unanswered ping was sent.
    pinged: Option<Instant>,
    /// Since when. No time passes for its commands meanwhile.
    paused: Option<Instant>,
    actions: Vec<Action>,
}

struct Command {
    stage: Stage,
    stdin: Window,
    output: Window,
    /// When it times out or, once killed or stopped, when it must have ended.
    deadline: Option<Instant>,
    /// What is left until then, while a stopped command waits for its reader.
    time_held: Option<Duration>,
    killed: bool,
    timed_out: bool,
}

enum Stage {
    Starting(Launch),
    Running,
    Stopped { out_of_memory: bool, output_left: usize },
}

impl Command {
    fn time_left(&self, now: Instant) -> Option<Duration> {
        self.deadline.map(|deadline| deadline.saturating_duration_since(now)).or(self.time_held)
    }

    fn has_stopped(&self) -> bool {
        matches!(self.stage, Stage::Stopped { .. })
    }
}

impl Relay {
    pub fn new(patience: Duration) -> Self {
        let (commands, deadlines) = Default::default();
        Self {
            patience,
            commands,
            most_at_once: 0,
            deadlines,
            last_heard: Instant::now(),
            pinged: None,
            paused: None,
            actions: Vec::new(),
        }
    }

    /// The most bytes that the guest may leave unread. Windows alone are no bound, as it can return credit without reading.
    /// A command's share holds its start and its window, behind the window of one that has ended.
    pub fn backlog_limit(&self) -> usize {
        HOST_LIMIT * (1 + self.most_at_once)
    }

    pub fn is_paused(&self) -> bool {
        self.paused.is_some()
    }

    pub fn set_paused(&mut self, is_paused: bool, now: Instant) {
        let Some(since) = std::mem::replace(&mut self.paused, is_paused.then_some(now)) else { return };
        for (deadline, id) in self.deadlines.clone() {
            self.set_deadline(id, deadline.checked_add(now - since));
        }
        (self.last_heard, self.pinged) = (now, self.pinged.map(|_| now));
    }

    /// What is left of its time limit, if it has not ended.
    pub fn time_left(&self, id: CommandId, now: Instant) -> Option<Option<Duration>> {
        Some(self.commands.get(&id)?.time_left(self.paused.unwrap_or(now)))
    }

    /// Takes over a command that was running when the guest was saved.
    pub fn adopt(&mut self, id: CommandId, timeout: Option<Duration>, now: Instant) {
        let _ = self.admit(id, &CommandSpec { timeout, ..CommandSpec::default() }, now);
        self.commands.entry(id).and_modify(|command| command.stage = Stage::Running);
    }

    /// `screen` may refuse a command before the guest sees it.
    pub fn owner_sent(
        &mut self,
        id: CommandId,
        message: ToCommand,
        now: Instant,
        screen: impl Fn(&CommandSpec) -> Result<(), Error>,
    ) {
        let passes = match (&message, self.commands.get_mut(&id)) {
            (ToCommand::Start(spec), None) => match screen(spec).and_then(|()| self.admit(id, spec, now)) {
                Ok(()) => true,
                Err(error) => return self.actions.push(Action::Owner(id, CommandEvent::Failed(error))),
            },
            // Its end and this message crossed.
            (_, None) | (ToCommand::Start(_), Some(_)) => false,
            (ToCommand::Kill, Some(_)) => return self.kill(id, now),
            (ToCommand::Stdin(bytes), Some(command)) => command.stdin.spend(bytes.len()).is_ok(),
            (ToCommand::OutputCredit(credit), Some(command)) => command.output.refund(*credit).is_ok(),
            (_, Some(_)) => true,
        };
        if passes {
            self.time_last_output(id, now, |left| left);
            self.actions.push(Action::Guest(ToAgent::Command(id, message)));
        }
    }

    pub fn guest_sent(&mut self, message: FromAgent, now: Instant) -> Result<(), Failure> {
        self.last_heard = now;
        let out_of_turn = || Failure::Violation("it sent a message out of turn".into());
        let (id, message) = match message {
            FromAgent::Pong => return self.pinged.take().map(drop).ok_or_else(out_of_turn),
            FromAgent::WriteLost => return Err(crate::failure::write_lost().into()),
            FromAgent::Ready | FromAgent::Held | FromAgent::Calls(..) | FromAgent::NoPlace { .. } => {
                return Err(out_of_turn());
            }
            FromAgent::Stopped { id, by_signal, out_of_memory } => {
                let command =
                    self.commands.get_mut(&id).filter(|command| matches!(command.stage, Stage::Running));
                let command = command.ok_or_else(out_of_turn)?;
                command.stage = Stage::Stopped { out_of_memory, output_left: 2 * (LAST_OUTPUT + CHUNK) };
                // It gets the time that it would have had if it ran on, and no more: this may be a lie.
                let after_kill = if command.killed { Duration::ZERO } else { self.patience };
                self.time_last_output(id, now, |left| Some(left?.saturating_add(after_kill)));
                self.actions.push(Action::Owner(id, CommandEvent::Stopped { by_signal }));
                return Ok(());
            }
            FromAgent::Command(id, message) => (id, message),
        };
        let command = self.commands.get_mut(&id).ok_or_else(out_of_turn)?;
        let mut is_last = false;
        let action = match (message, &command.stage) {
            (FromCommand::Started, Stage::Starting(_)) => {
                command.stage = Stage::Running;
                Action::Owner(id, CommandEvent::Started)
            }
            (FromCommand::Failed(failure), Stage::Starting(launch)) => {
                is_last = true;
                Action::Owner(id, CommandEvent::Failed(launch.explain(failure)))
            }
            (FromCommand::Output(channel, bytes), Stage::Running | Stage::Stopped { .. }) => {
                command.output.spend(bytes.len())?;
                if let Stage::Stopped { output_left, .. } = &mut command.stage {
                    *output_left = output_left.checked_sub(bytes.len()).ok_or(Overrun)?;
                }
                Action::Owner(id, CommandEvent::Output(channel, bytes))
            }
            (FromCommand::StdinCredit(credit), Stage::Running | Stage::Stopped { .. }) => {
                command.stdin.refund(credit)?;
                Action::Owner(id, CommandEvent::StdinCredit(credit))
            }
            (
                FromCommand::Exited(exit @ (Exit::Code(_) | Exit::Signal(1..=64))),
                Stage::Stopped { out_of_memory, .. },
            ) => {
                is_last = true;
                if *out_of_memory && !command.killed {
                    Action::OwnerOutOfMemory(id, exit)
                } else {
                    Action::Owner(
                        id,
                        CommandEvent::Exited { exit, timed_out: command.timed_out, out_of_memory: None },
                    )
                }
            }
            _ => return Err(out_of_turn()),
        };
        if is_last {
            self.set_deadline(id, None);
            self.commands.remove(&id);
        }
        self.time_last_output(id, now, |left| left);
        self.actions.push(action);
        Ok(())
    }

    /// Acts on whatever is due.
    pub fn tick(&mut self, now: Instant) -> Result<(), Failure> {
        if self.is_paused() {
            return Ok(());
        }
        while let Some(&(_, id)) = self.deadlines.first().filter(|(deadline, _)| *deadline <= now) {
            match self.commands.get_mut(&id) {
                Some(command) if !command.killed && !command.has_stopped() => command.timed_out = true,
                _ => return Err(Failure::IgnoredKill(self.patience)),
            }
            self.kill(id, now);
        }
        if self.silence_deadline().is_some_and(|deadline| deadline <= now) {
            if self.pinged.replace(now).is_some() {
                return Err(Failure::Silent(self.patience));
            }
            self.actions.push(Action::Guest(ToAgent::Ping));
        }
        Ok(())
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        let deadlines =
            self.deadlines.first().map(|(deadline, _)| *deadline).into_iter().chain(self.silence_deadline());
        deadlines.min().filter(|_| !self.is_paused())
    }

    pub fn actions(&mut self) -> impl Iterator<Item = Action> {
        self.actions.drain(..)
    }

    /// Silence matters only while someone waits, so an idle sandbox is never woken.
    fn silence_deadline(&self) -> Option<Instant> {
        let before_ping = self.patience / 4;
        (!self.commands.is_empty()).then(|| match self.pinged {
            None => self.last_heard + before_ping,
            Some(pinged) => pinged.max(self.last_heard + before_ping) + (self.patience - before_ping),
        })
    }

    fn admit(&mut self, id: CommandId, spec: &CommandSpec, now: Instant) -> Result<(), Error> {
        if self.is_paused() {
            return Err(paused());
        } else if self.commands.len() >= COMMAND_LIMIT {
            let message = format!("a sandbox runs at most {COMMAND_LIMIT} commands at once");
            return Err(Error::new(
                ErrorCode::LimitReached,
                message,
                "wait for some to end, or use more sandboxes",
            ));
        }
        if self.commands.is_empty() {
            self.last_heard = now;
        }
        let [stdin, output] = [Window::of(spec); 2];
        let stage = Stage::Starting(Launch::of(spec));
        let (deadline, time_held, killed, timed_out) = Default::default();
        self.commands.insert(id, Command { stage, stdin, output, deadline, time_held, killed, timed_out });
        self.most_at_once = self.most_at_once.max(self.commands.len());
        self.set_deadline(id, spec.timeout.and_then(|timeout| now.checked_add(timeout)));
        Ok(())
    }

    fn kill(&mut self, id: CommandId, now: Instant) {
        let Some(command) = self.commands.get_mut(&id).filter(|command| !command.killed) else { return };
        command.killed = true;
        let patience = self.patience;
        if command.has_stopped() {
            self.time_last_output(id, now, |left| Some(left.unwrap_or(patience).min(patience)));
        } else {
            // The end of a pause adds all of its length.
            self.set_deadline(id, Some(self.paused.unwrap_or(now) + patience));
        }
        self.actions.push(Action::Guest(ToAgent::Command(id, ToCommand::Kill)));
    }

    /// A stopped command's time passes only while its reader leaves it room. `change` is given what is left.
    fn time_last_output(
        &mut self,
        id: CommandId,
        now: Instant,
        change: impl FnOnce(Option<Duration>) -> Option<Duration>,
    ) {
        let Some(command) = self.commands.get_mut(&id).filter(|command| command.has_stopped()) else {
            return;
        };
        let now = self.paused.unwrap_or(now);
        let (left, has_room) = (change(command.time_left(now)), command.output.room() > 0);
        command.time_held = left.filter(|_| !has_room);
        self.set_deadline(id, left.filter(|_| has_room).and_then(|left| now.checked_add(left)));
    }

    fn set_deadline(&mut self, id: CommandId, deadline: Option<Instant>) {
        let Some(command) = self.commands.get_mut(&id) else { return };
        if let Some(old) = std::mem::replace(&mut command.deadline, deadline) {
            self.deadlines.remove(&(old, id));
        }
        self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
    }
}

pub fn paused() -> Error {
    Error::new(ErrorCode::SandboxStopped, "the sandbox is paused", "let it go on: `cloche resume NAME`")
}

#[cfg(test)]
mod tests {
    use cloche_protocol::command::Channel;
    use cloche_protocol::files::FileTask;
    use cloche_protocol::window::{CHUNK, FILE_WINDOW, WINDOW, cost};

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn running(timeout: Option<Duration>) -> (Relay, Instant) {
        let (mut relay, now) = (Relay::new(20 * SECOND), Instant::now());
        relay.owner_sent(
            1,
            ToCommand::Start(CommandSpec { timeout, ..Default::default() }.into()),
            now,
            |_| Ok(()),
        );
        relay.guest_sent(FromAgent::Command(1, FromCommand::Started), now).unwrap();
        relay.actions().count();
        (relay, now)
    }

    fn output(length: usize) -> FromAgent {
        FromAgent::Command(1, FromCommand::Output(Channel::Stdout, vec![0; length].into()))
    }

    #[test]
    fn output_is_held_to_its_window_whatever_its_pieces() {
        for length in [0, 1, CHUNK] {
            let (mut relay, now) = running(None);
            for _ in 0..WINDOW / cost(length) {
                relay.guest_sent(output(length), now).unwrap();
            }
            relay.owner_sent(1, ToCommand::OutputCredit(cost(length)), now, |_| Ok(()));
            relay.guest_sent(output(length), now).unwrap();
            assert!(matches!(relay.guest_sent(output(length), now), Err(Failure::Violation(_))));
        }
    }

    #[test]
    fn a_file_task_has_a_wider_window_and_a_tunnel_has_not() {
        for (task, size) in [(FileTask::Read, FILE_WINDOW), (FileTask::Tunnel, WINDOW)] {
            let (mut relay, now) = (Relay::new(SECOND), Instant::now());
            let spec = CommandSpec { task: Some(task), ..Default::default() };
            relay.owner_sent(1, ToCommand::Start(spec.into()), now, |_| Ok(()));
            relay.guest_sent(FromAgent::Command(1, FromCommand::Started), now).unwrap();
            let taken = (0..99).take_while(|_| relay.guest_sent(output(CHUNK), now).is_ok()).count();
            assert_eq!(taken, size / cost(CHUNK));
        }
    }

    #[test]
    fn messages_out_of_turn_end_the_sandbox() {
        let messages = [
            FromAgent::Ready,
            FromAgent::Pong,
            FromAgent::Stopped { id: 2, by_signal: false, out_of_memory: false },
            FromAgent::Command(2, FromCommand::Started),
            FromAgent::Command(1, FromCommand::Started),
            FromAgent::Command(1, FromCommand::StdinCredit(4096)),
            FromAgent::Command(1, FromCommand::Exited(Exit::Code(0))),
        ];
        for message in messages {
            let (mut relay, now) = running(None);
            assert!(matches!(relay.guest_sent(message, now), Err(Failure::Violation(_))));
        }
    }

    #[test]
    fn a_guest_that_talks_cannot_outlast_a_time_out() {
        let (mut relay, start) = running(Some(SECOND));
        relay.tick(start + SECOND).unwrap();
        assert_eq!(
            relay.actions().collect::<Vec<_>>(),
            [Action::Guest(ToAgent::Command(1, ToCommand::Kill))]
        );
        relay.guest_sent(output(1), start + 20 * SECOND).unwrap();
        relay.tick(start + 20 * SECOND).unwrap();
        assert_eq!(relay.tick(start + 21 * SECOND), Err(Failure::IgnoredKill(20 * SECOND)));
    }

    #[test]
    fn a_pause_does_not_count_against_a_time_out() {
        let (mut relay, start) = running(Some(2 * SECOND));
        relay.set_paused(true, start + SECOND);
        relay.tick(start + 999 * SECOND).unwrap();
        relay.set_paused(false, start + 1000 * SECOND);
        assert_eq!((relay.actions().count(), relay.next_deadline()), (0, Some(start + 1001 * SECOND)));
    }

    #[test]
    fn a_kill_during_a_pause_gives_no_more_time_than_another() {
        let (mut relay, start) = running(None);
        relay.set_paused(true, start);
        relay.owner_sent(1, ToCommand::Kill, start + 999 * SECOND, |_| Ok(()));
        relay.set_paused(false, start + 1000 * SECOND);
        relay.guest_sent(output(1), start + 1019 * SECOND).unwrap();
        relay.tick(start + 1019 * SECOND).unwrap();
        assert_eq!(relay.tick(start + 1020 * SECOND), Err(Failure::IgnoredKill(20 * SECOND)));
    }

    fn stopped(timeout: Option<Duration>) -> (Relay, Instant) {
        let (mut relay, now) = running(timeout);
        relay.guest_sent(FromAgent::Stopped { id: 1, by_signal: false, out_of_memory: false }, now).unwrap();
        (relay, now)
    }

    #[test]
    fn to_say_that_it_has_stopped_saves_no_command_from_its_time_out_or_a_kill() {
        for timeout in [Some(SECOND), None] {
            let (mut relay, start) = stopped(timeout);
            if timeout.is_none() {
                relay.owner_sent(1, ToCommand::Kill, start + SECOND, |_| Ok(()));
            }
            relay.guest_sent(output(1), start + 20 * SECOND).unwrap();
            relay.tick(start + 20 * SECOND).unwrap();
            assert_eq!(relay.tick(start + 21 * SECOND), Err(Failure::IgnoredKill(20 * SECOND)));
        }
    }

    #[test]
    fn a_command_that_has_stopped_sends_only_what_its_pipes_held() {
        let (mut relay, now) = stopped(None);
        let pieces = (0..99).take_while(|_| {
            relay.owner_sent(1, ToCommand::OutputCredit(cost(CHUNK)), now, |_| Ok(()));
            relay.guest_sent(output(CHUNK), now).is_ok()
        });
        assert_eq!(pieces.count(), 34);
    }

    #[test]
    fn a_command_that_stopped_in_time_may_be_read_late() {
        let (mut relay, start) = stopped(Some(SECOND));
        for _ in 0..4 {
            relay.guest_sent(output(WINDOW / 4 - cost(0)), start).unwrap();
        }
        let late = start + 999 * SECOND;
        relay.tick(late).unwrap();
        relay.owner_sent(1, ToCommand::OutputCredit(WINDOW), late, |_| Ok(()));
        assert_eq!(relay.time_left(1, late), Some(Some(21 * SECOND)));
        relay.guest_sent(FromAgent::Command(1, FromCommand::Exited(Exit::Code(0))), late).unwrap();
        let exited = CommandEvent::Exited { exit: Exit::Code(0), timed_out: false, out_of_memory: None };
        assert_eq!(relay.actions().last(), Some(Action::Owner(1, exited)));
        assert_eq!(relay.next_deadline(), None);
    }

    #[test]
    fn silence_draws_a_ping_and_then_ends_the_sandbox() {
        let (mut relay, start) = running(None);
        relay.tick(start + 5 * SECOND).unwrap();
        assert_eq!(relay.actions().collect::<Vec<_>>(), [Action::Guest(ToAgent::Ping)]);
        relay.guest_sent(FromAgent::Pong, start + 10 * SECOND).unwrap();
        relay.tick(start + 15 * SECOND).unwrap();
        relay.tick(start + 29 * SECOND).unwrap();
        assert_eq!(relay.tick(start + 30 * SECOND), Err(Failure::Silent(20 * SECOND)));
    }

    #[test]
    fn commands_past_the_limit_are_refused() {
        let (mut relay, now) = running(None);
        for id in 2..=COMMAND_LIMIT as u64 + 1 {
            relay.owner_sent(id, ToCommand::Start(Box::default()), now, |_| Ok(()));
        }
        let refused = |action: &Action| matches!(action, Action::Owner(_, CommandEvent::Failed(e)) if e.code() == ErrorCode::LimitReached);
        assert_eq!(relay.actions().position(|action| refused(&action)), Some(COMMAND_LIMIT - 1));
    }
}
