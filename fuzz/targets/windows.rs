//! The supervisor's relay of commands, beside a model of it. A guest is ended exactly when it speaks out of turn or
//! overruns a window, an owner that reads never leaves it without room, and no guest outlasts a deadline.
//!
//! Each line is `VERB ID NUMBER TIMES`, in which only the verb's first letter counts. The guest's are capitals.

#![no_main]

mod support;

use std::collections::{BTreeMap, VecDeque};

use cloche_protocol::agent::{FromAgent, ToAgent};
use cloche_protocol::command::{
    COMMAND_LIMIT, Channel, CommandId, CommandSpec, Exit, FromCommand, StartFailure, ToCommand,
};
use cloche_protocol::control::CommandEvent;
use cloche_protocol::files::FileTask;
use cloche_protocol::frame::GUEST_LIMIT;
use cloche_protocol::window::{Owed, Window};
use cloche_supervisor::fuzzing::{Action, Failure, Relay};
use tokio::time::{Duration, Instant};

use self::support::input::{lines, number};

const PATIENCE: Duration = Duration::from_secs(20);
const OVERHEAD: usize = 64;

struct Model {
    relay: Relay,
    now: Instant,
    /// The time for which the sandbox has not been paused. The deadlines are in it.
    age: Duration,
    heard: Duration,
    is_pinged: bool,
    commands: BTreeMap<CommandId, Command>,
}

struct Command {
    stage: Stage,
    window: usize,
    /// The cost of the output, and of the input, whose credit has not come back.
    output: usize,
    input: usize,
    /// The lengths of the pieces that the owner holds.
    unread: VecDeque<usize>,
    owed: Owed,
    /// The bytes since it stopped.
    last_output: usize,
    must_end_by: Duration,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Starting,
    Running,
    Stopped,
}

libfuzzer_sys::fuzz_target!(|script: &[u8]| {
    let (relay, (age, heard, is_pinged, commands)) = (Relay::new(PATIENCE), Default::default());
    let mut model = Model { relay, now: Instant::now(), age, heard, is_pinged, commands };
    let steps = lines(script).flat_map(|[verb, id, amount, times]| {
        let [id, amount, times] = [id, amount, times].map(|word| number(word, 10));
        (0..times.max(1)).map(move |turn| (verb.first().copied(), id, amount, turn))
    });
    // Floods are slow, so only a few inputs may fill a window with empty messages, or start too many commands.
    let most = if script.starts_with(b"flood\n") && script.len() < 48 { 4200 } else { 200 };
    let _ = steps.take(most).try_for_each(|(verb, id, amount, turn)| model.step(verb, id, amount, turn));
});

impl Model {
    fn step(&mut self, verb: Option<u8>, id: CommandId, amount: u64, turn: u64) -> Result<(), Failure> {
        let (credit, seconds) = (amount as usize, Duration::from_secs(amount));
        let (data, of) = (|| vec![0; credit % GUEST_LIMIT].into(), |message| FromAgent::Command(id, message));
        match verb.unwrap_or_default() {
            b'c' => self.start(id.wrapping_add(turn), None, (amount > 0).then_some(seconds)),
            b'd' => self.start(id, Some(FileTask::Read), None),
            b't' => self.start(id, Some(FileTask::Tunnel), None),
            b'i' => self.owner_sends(id, ToCommand::Stdin(data())),
            b'g' => self.owner_sends(id, ToCommand::OutputCredit(credit)),
            b'k' => self.owner_sends(id, ToCommand::Kill),
            b'r' => self.read(id),
            b'p' => self.pause(amount > 0),
            b'w' => self.wait(seconds.min(100 * PATIENCE))?,
            b'B' => self.guest_sends(of(FromCommand::Started))?,
            b'F' => self.guest_sends(of(FromCommand::Failed(StartFailure::Other(amount as i32))))?,
            b'O' => self.guest_sends(of(FromCommand::Output(Channel::Stdout, data())))?,
            b'C' => self.guest_sends(of(FromCommand::StdinCredit(credit)))?,
            b'S' => {
                self.guest_sends(FromAgent::Stopped { id, by_signal: false, out_of_memory: amount > 0 })?
            }
            b'E' => self.guest_sends(of(FromCommand::Exited(Exit::Code(amount as u8))))?,
            b'K' => self.guest_sends(of(FromCommand::Exited(Exit::Signal(amount as u8))))?,
            b'P' => self.guest_sends(FromAgent::Pong)?,
            b'R' => self.guest_sends(FromAgent::Ready)?,
            _ => {}
        }
        self.tick()
    }

    fn start(&mut self, id: CommandId, task: Option<FileTask>, timeout: Option<Duration>) {
        let window = if task == Some(FileTask::Read) { 1 << 20 } else { 256 << 10 };
        let spec = CommandSpec { task, timeout, ..CommandSpec::default() };
        let owed = Window::of(&spec).owed();
        self.relay.owner_sent(id, ToCommand::Start(spec.into()), self.now, |_| Ok(()));
        let has_passed = self.relay.actions().any(|action| matches!(action, Action::Guest(_)));
        let has_room = self.commands.len() < COMMAND_LIMIT && !self.commands.contains_key(&id);
        assert_eq!(has_passed, has_room && !self.relay.is_paused());
        if !has_passed {
            return;
        } else if self.commands.is_empty() {
            self.heard = self.age;
        }
        let must_end_by = timeout.unwrap_or(Duration::MAX).saturating_add(self.age + PATIENCE);
        let (stage, (output, input, unread, last_output)) = (Stage::Starting, Default::default());
        self.commands
            .insert(id, Command { stage, window, output, input, unread, owed, last_output, must_end_by });
    }

    fn owner_sends(&mut self, id: CommandId, message: ToCommand) {
        let may_pass = self.commands.get_mut(&id).map_or(Some(false), |command| match &message {
            ToCommand::Stdin(data) => Some(spend(&mut command.input, data.len(), command.window)),
            ToCommand::OutputCredit(credit) => Some(refund(&mut command.output, *credit)),
            _ => {
                command.must_end_by = command.must_end_by.min(self.age + PATIENCE);
                None
            }
        });
        self.relay.owner_sent(id, message, self.now, |_| Ok(()));
        let passed = self.relay.actions().count();
        assert!(may_pass.is_none_or(|may_pass| passed == usize::from(may_pass)));
    }

    /// Reads all, as the library does.
    fn read(&mut self, id: CommandId) {
        let Some(command) = self.commands.get_mut(&id) else { return };
        let credits: Vec<_> =
            command.unread.drain(..).filter_map(|piece| command.owed.consumed(piece)).collect();
        let (window, before) = (command.window, command.output);
        assert!(before.saturating_sub(credits.iter().sum()) <= window / 2, "the guest is left to wait");
        for credit in credits {
            // Less is due if the script has given credit of its own.
            let due = credit.min(self.commands[&id].output);
            self.owner_sends(id, ToCommand::OutputCredit(due));
        }
    }

    fn guest_sends(&mut self, message: FromAgent) -> Result<(), Failure> {
        let (is_fair, is_pong) = (self.takes(&message), message == FromAgent::Pong);
        let outcome = self.relay.guest_sent(message, self.now);
        assert_eq!(outcome.is_ok(), is_fair, "{outcome:?}");
        self.heard = self.age;
        let actions: Vec<_> = self.relay.actions().collect();
        assert_eq!(actions.len(), usize::from(is_fair && !is_pong));
        if let [Action::Owner(id, CommandEvent::Output(_, data))] = &actions[..] {
            self.commands.get_mut(id).unwrap().unread.push_back(data.len());
        }
        outcome
    }

    fn takes(&mut self, message: &FromAgent) -> bool {
        let id = match message {
            FromAgent::Pong => return std::mem::take(&mut self.is_pinged),
            FromAgent::Command(id, _) | FromAgent::Stopped { id, .. } => id,
            _ => return false,
        };
        let Some(command) = self.commands.get_mut(id) else { return false };
        let FromAgent::Command(_, message) = message else {
            return std::mem::replace(&mut command.stage, Stage::Stopped) == Stage::Running;
        };
        match (command.stage, message) {
            (stage, FromCommand::Started) => {
                command.stage = Stage::Running;
                stage == Stage::Starting
            }
            (Stage::Starting, FromCommand::Failed(_))
            | (Stage::Stopped, FromCommand::Exited(Exit::Code(_) | Exit::Signal(1..=64))) => {
                self.commands.remove(id).is_some()
            }
            (Stage::Starting, _) => false,
            (stage, FromCommand::Output(_, data)) => {
                command.last_output += if stage == Stage::Stopped { data.len() } else { 0 };
                spend(&mut command.output, data.len(), command.window) && command.last_output <= 34 << 16
            }
            (_, FromCommand::StdinCredit(credit)) => refund(&mut command.input, *credit),
            _ => false,
        }
    }

    fn pause(&mut self, is_paused: bool) {
        if self.relay.is_paused() {
            self.heard = self.age;
        }
        self.relay.set_paused(is_paused, self.now);
    }

    /// Wakes the relay only when it asks to be woken.
    fn wait(&mut self, time: Duration) -> Result<(), Failure> {
        let end = self.now + time;
        while self.now < end {
            let next = self.relay.next_deadline().map_or(end, |deadline| deadline.min(end));
            if !self.relay.is_paused() {
                self.age += next - self.now;
                let waits_for_reader = |command: &&mut Command| {
                    command.stage == Stage::Stopped && command.output + OVERHEAD >= command.window
                };
                for command in self.commands.values_mut().filter(waits_for_reader) {
                    command.must_end_by = command.must_end_by.saturating_add(next - self.now);
                }
            }
            self.now = next;
            assert!(self.commands.is_empty() || self.age <= self.heard + PATIENCE, "silence is let pass");
            assert!(
                self.commands.values().all(|command| self.age <= command.must_end_by),
                "a command outlasts its end"
            );
            self.tick()?;
        }
        Ok(())
    }

    fn tick(&mut self) -> Result<(), Failure> {
        self.relay.tick(self.now).inspect_err(|failure| {
            let is_late = |command: &Command| self.age >= command.must_end_by;
            let is_silent = self.age >= self.heard + PATIENCE;
            assert!(is_silent || self.commands.values().any(is_late), "ended too soon: {failure:?}");
        })?;
        self.is_pinged |= self.relay.actions().any(|action| action == Action::Guest(ToAgent::Ping));
        assert!(self.relay.next_deadline().is_none_or(|next| next > self.now), "the supervisor would spin");
        Ok(())
    }
}

fn spend(held: &mut usize, length: usize, window: usize) -> bool {
    let fits = *held + length + OVERHEAD <= window;
    *held += if fits { length + OVERHEAD } else { 0 };
    fits
}

fn refund(held: &mut usize, credit: usize) -> bool {
    let is_due = (OVERHEAD..=*held).contains(&credit);
    *held -= if is_due { credit } else { 0 };
    is_due
}
