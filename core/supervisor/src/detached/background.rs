//! Commands that outlive their clients. They never wait for a reader: their recent output is kept, and
//! a client that falls behind misses what is older.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use cloche_policy::printable;
use cloche_protocol::command::{Channel, CommandId, CommandSpec, ToCommand};
use cloche_protocol::control::CommandEvent;
use cloche_protocol::detached::BackgroundProcess;
use cloche_protocol::frame::{encode, read_one};
use cloche_protocol::snapshot::{FRAME_LIMIT, PROCESSES};
use cloche_protocol::window::{CHUNK, Owed, Window, cost};
use cloche_protocol::{ByteBuf, Error, ErrorCode};

use super::hub::Stream;

/// Of each process.
const OUTPUT_KEPT: usize = 1 << 20;
const RUNNING_LIMIT: usize = 64;
const ENDED_KEPT: usize = 16;

/// A process in a snapshot.
type Saved = (CommandId, BackgroundProcess, Vec<(Channel, ByteBuf)>);

#[derive(Debug, PartialEq)]
pub enum Post {
    Guest(CommandId, ToCommand),
    Client(Stream, CommandEvent),
}

#[derive(Default)]
pub struct Backgrounds {
    all: BTreeMap<CommandId, Background>,
    post: Vec<Post>,
}

struct Background {
    facts: BackgroundProcess,
    has_started: bool,
    ending: Option<CommandEvent>,
    recent: Recent,
    owed: Owed,
    stdin: Window,
    /// Bounded by its writers' windows, which are refunded as it leaves.
    input: VecDeque<(Stream, ToCommand)>,
    readers: HashMap<Stream, Reader>,
}

#[derive(Default)]
struct Reader {
    /// In bytes, from the start of the output.
    position: u64,
    window: Window,
}

/// Each piece after its position.
#[derive(Default)]
struct Recent {
    pieces: VecDeque<(u64, Channel, Vec<u8>)>,
    end: u64,
    cost: usize,
}

impl Backgrounds {
    pub fn add(
        &mut self,
        id: CommandId,
        stream: Stream,
        name: String,
        spec: &CommandSpec,
    ) -> Result<(), Error> {
        let running = || self.all.values().filter(|process| process.ending.is_none());
        let name = if name.is_empty() { id.to_string() } else { name };
        if running().any(|process| process.facts.name == name) {
            let message = format!("the background process `{name}` is still running");
            return Err(Error::new(
                ErrorCode::InvalidArgument,
                message,
                "choose another name, or end that one",
            ));
        } else if running().count() >= RUNNING_LIMIT {
            let message = format!("a sandbox runs at most {RUNNING_LIMIT} background processes");
            return Err(Error::new(ErrorCode::LimitReached, message, "end some of them"));
        }
        let ended = self.all.iter().rev().filter(|(_, process)| process.ending.is_some());
        let outdated =
            ended.enumerate().filter(|(age, (_, old))| *age >= ENDED_KEPT || old.facts.name == name);
        for id in outdated.map(|(_, (id, _))| *id).collect::<Vec<_>>() {
            let Some(Background { readers, ending: Some(ending), .. }) = self.all.remove(&id) else {
                continue;
            };
            self.post.extend(readers.into_keys().map(|stream| Post::Client(stream, ending.clone())));
        }
        let words: Vec<&[u8]> = spec.arguments.iter().map(|argument| &argument[..]).collect();
        let facts = BackgroundProcess::new(name, printable(&words.join(&b' '), 200), spec.terminal.is_some());
        self.all.insert(
            id,
            Background { readers: [(stream, Reader::default())].into(), ..Background::new(facts) },
        );
        Ok(())
    }

    /// Writes those that are running to a snapshot's folder.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        let running = self.all.iter().filter(|(_, process)| process.has_started && process.ending.is_none());
        let saved: Vec<Saved> =
            running.map(|(id, process)| (*id, process.facts.clone(), process.recent.all())).collect();
        cloche_platform::files::create_read_only(&folder.join(PROCESSES))?.write_all(&encode(&saved))
    }

    /// Takes them from a snapshot, which may be anyone's, and gives the highest id.
    pub fn load(&mut self, folder: &Path) -> CommandId {
        let saved = File::open(folder.join(PROCESSES))
            .and_then(|mut file| read_one::<Vec<Saved>>(&mut file, FRAME_LIMIT));
        for (id, facts, output) in
            saved.unwrap_or_default().into_iter().filter(|(id, ..)| *id < 1 << 60).take(RUNNING_LIMIT)
        {
            let [name, command, started] =
                [facts.name, facts.command, facts.started].map(|text| printable(text.as_bytes(), 210));
            let mut process = Background::new(BackgroundProcess::new(name, command, facts.has_terminal));
            (process.facts.started, process.has_started) = (started, true);
            output.iter().for_each(|(channel, bytes)| process.recent.push(*channel, bytes.to_vec()));
            self.all.insert(id, process);
        }
        self.all.keys().max().copied().unwrap_or(0)
    }

    pub fn attach(&mut self, stream: Stream, name: &str) {
        match self.named(name).map(|(id, _)| id) {
            Ok(id) => self.with(id, |process, post| {
                process.readers.insert(stream, Reader::default());
                post.extend(process.has_started.then_some(Post::Client(stream, CommandEvent::Started)));
            }),
            Err(error) => self.post.push(Post::Client(stream, CommandEvent::Failed(error))),
        }
    }

    /// What a leaver wrote is still delivered, if it is no more than a window for all of them together.
    pub fn leave(&mut self, is_leaving: impl Fn(Stream) -> bool) {
        for process in self.all.values_mut() {
            process.readers.retain(|stream, _| !is_leaving(*stream));
            let mut room = Window::default();
            process.input.retain(|(stream, message)| {
                process.readers.contains_key(stream) || room.spend(length(message)).is_ok()
            });
        }
    }

    pub fn client_sent(&mut self, stream: Stream, message: ToCommand) {
        let Some((&id, _)) = self.all.iter().find(|(_, process)| process.readers.contains_key(&stream))
        else {
            return;
        };
        self.with(id, |process, post| match message {
            ToCommand::OutputCredit(credit) => {
                process.readers.entry(stream).and_modify(|reader| _ = reader.window.refund(credit));
            }
            ToCommand::Stdin(_) | ToCommand::CloseStdin => process.input.push_back((stream, message)),
            ToCommand::Signal(_) | ToCommand::Resize(_) | ToCommand::Kill => {
                post.push(Post::Guest(id, message))
            }
            // One reader does not speak for the others.
            ToCommand::CloseOutput(_) | ToCommand::Start(_) => {}
        });
    }

    pub fn command_did(&mut self, id: CommandId, event: CommandEvent) {
        let has_failed = matches!(event, CommandEvent::Failed(_));
        self.with(id, |process, post| match event {
            CommandEvent::Output(channel, bytes) => {
                post.extend(
                    process
                        .owed
                        .consumed(bytes.len())
                        .map(|credit| Post::Guest(id, ToCommand::OutputCredit(credit))),
                );
                process.recent.push(channel, bytes.into_vec());
            }
            CommandEvent::StdinCredit(credit) => _ = process.stdin.refund(credit),
            CommandEvent::Exited { .. } => {
                (process.facts.exit_code, process.ending) = (event.status(), Some(event))
            }
            CommandEvent::Started | CommandEvent::Stopped { .. } | CommandEvent::Failed(_) => {
                process.has_started = true;
                post.extend(process.readers.keys().map(|stream| Post::Client(*stream, event.clone())));
            }
        });
        if has_failed {
            self.all.remove(&id);
        }
    }

    pub fn list(&self) -> Vec<BackgroundProcess> {
        self.all.values().map(|process| process.facts.clone()).collect()
    }

    pub fn output(&self, name: &str) -> Result<Vec<(Channel, ByteBuf)>, Error> {
        Ok(self.named(name)?.1.recent.all())
    }

    pub fn running(&self) -> impl Iterator<Item = CommandId> {
        self.all.iter().filter(|(_, process)| process.ending.is_none()).map(|(id, _)| *id)
    }

    pub fn take_post(&mut self) -> Vec<Post> {
        std::mem::take(&mut self.post)
    }

    /// The empty name is the newest.
    fn named(&self, name: &str) -> Result<(CommandId, &Background), Error> {
        let found = self.all.iter().rfind(|(_, process)| name.is_empty() || process.facts.name == name);
        found.map(|(id, process)| (*id, process)).ok_or_else(|| {
            let which = if name.is_empty() {
                String::new()
            } else {
                format!(" `{}`", printable(name.as_bytes(), 100))
            };
            let hint = "`cloche ps NAME` lists them, and `cloche exec --detach` starts one";
            Error::new(
                ErrorCode::InvalidArgument,
                format!("the sandbox has no background process{which}"),
                hint,
            )
        })
    }

    /// After the change, sends all that the windows have room for.
    fn with(&mut self, id: CommandId, change: impl FnOnce(&mut Background, &mut Vec<Post>)) {
        let (Some(process), post) = (self.all.get_mut(&id), &mut self.post) else { return };
        change(process, post);
        while process.input.front().is_some_and(|(_, message)| {
            !matches!(message, ToCommand::Stdin(_)) || process.stdin.spend(length(message)).is_ok()
        }) && let Some((stream, message)) = process.input.pop_front()
        {
            if let ToCommand::Stdin(bytes) = &message {
                post.push(Post::Client(stream, CommandEvent::StdinCredit(cost(bytes.len()))));
            }
            post.push(Post::Guest(id, message));
        }
        process.readers.retain(|stream, reader| {
            while let Some((channel, bytes)) = process.recent.read(reader) {
                post.push(Post::Client(*stream, CommandEvent::Output(channel, bytes.to_vec().into())));
            }
            let ending = process.ending.clone().filter(|_| reader.position == process.recent.end);
            ending.map(|ending| post.push(Post::Client(*stream, ending))).is_none()
        });
    }
}

impl Background {
    fn new(facts: BackgroundProcess) -> Self {
        let (recent, owed, stdin, input, readers) = Default::default();
        Self { facts, has_started: false, ending: None, recent, owed, stdin, input, readers }
    }
}

impl Recent {
    fn all(&self) -> Vec<(Channel, ByteBuf)> {
        self.pieces.iter().map(|(_, channel, bytes)| (*channel, bytes.clone().into())).collect()
    }

    fn push(&mut self, channel: Channel, bytes: Vec<u8>) {
        let position = self.end;
        self.end += bytes.len() as u64;
        match self.pieces.back_mut() {
            _ if bytes.is_empty() => {}
            Some((_, last, piece)) if *last == channel && piece.len() + bytes.len() <= CHUNK / 4 => {
                self.cost += bytes.len();
                piece.extend(bytes);
            }
            _ => {
                self.cost += cost(bytes.len());
                self.pieces.push_back((position, channel, bytes));
            }
        }
        while self.cost > OUTPUT_KEPT {
            self.cost -= self.pieces.pop_front().map_or(self.cost, |(_, _, piece)| cost(piece.len()));
        }
    }

    fn read(&self, reader: &mut Reader) -> Option<(Channel, &[u8])> {
        let next =
            self.pieces.partition_point(|(start, _, piece)| start + piece.len() as u64 <= reader.position);
        let (start, channel, piece) = self.pieces.get(next)?;
        let skipped = reader.position.saturating_sub(*start) as usize;
        let length = Some((piece.len() - skipped).min(reader.window.room())).filter(|length| *length > 0)?;
        reader.window.spend(length).ok()?;
        reader.position = start + (skipped + length) as u64;
        Some((*channel, &piece[skipped..][..length]))
    }
}

fn length(message: &ToCommand) -> usize {
    if let ToCommand::Stdin(bytes) = message { bytes.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use cloche_protocol::command::Exit;
    use cloche_protocol::window::WINDOW;

    use super::*;

    fn started() -> Backgrounds {
        let mut backgrounds = Backgrounds::default();
        backgrounds.add(9, (1, 1), "job".into(), &CommandSpec::default()).unwrap();
        backgrounds.command_did(9, CommandEvent::Started);
        backgrounds.take_post();
        backgrounds
    }

    /// Reads to the end, as a client does.
    fn drain(backgrounds: &mut Backgrounds, stream: Stream) -> (Vec<u8>, bool) {
        let (mut read, mut has_ended) = (Vec::new(), false);
        while let posts @ [_, ..] = &backgrounds.take_post()[..] {
            for post in posts {
                match post {
                    Post::Client(to, CommandEvent::Output(_, bytes)) if *to == stream => {
                        read.extend(&bytes[..]);
                        backgrounds.client_sent(stream, ToCommand::OutputCredit(cost(bytes.len())));
                    }
                    Post::Client(to, CommandEvent::Exited { .. }) => has_ended |= *to == stream,
                    _ => {}
                }
            }
        }
        (read, has_ended)
    }

    #[test]
    fn a_late_reader_gets_the_newest_output_and_then_the_end() {
        for piece in [1, 1000, CHUNK] {
            let (mut backgrounds, all) =
                (started(), (0..3u32 << 19).map(|n| (n % 251) as u8).collect::<Vec<_>>());
            backgrounds.leave(|_| true);
            for piece in all.chunks(piece) {
                backgrounds.command_did(9, CommandEvent::Output(Channel::Stdout, piece.to_vec().into()));
            }
            backgrounds.command_did(
                9,
                CommandEvent::Exited { exit: Exit::Code(3), timed_out: false, out_of_memory: None },
            );
            backgrounds.attach((2, 1), "job");
            let (read, has_ended) = drain(&mut backgrounds, (2, 1));
            assert!(
                has_ended
                    && all.ends_with(&read)
                    && (OUTPUT_KEPT - 2 * CHUNK..=OUTPUT_KEPT).contains(&read.len())
            );
            assert_eq!(backgrounds.list()[0].exit_code, Some(3));
        }
    }

    #[test]
    fn two_writers_share_the_guests_one_window() {
        let mut backgrounds = started();
        backgrounds.attach((2, 1), "");
        for client in [1, 1, 1, 2, 2, 2] {
            backgrounds.client_sent((client, 1), ToCommand::Stdin(vec![0; CHUNK].into()));
        }
        let sent = |backgrounds: &mut Backgrounds| {
            backgrounds.take_post().iter().filter(|post| matches!(post, Post::Guest(..))).count()
        };
        assert_eq!(sent(&mut backgrounds), WINDOW / cost(CHUNK));
        backgrounds.command_did(9, CommandEvent::StdinCredit(3 * cost(CHUNK)));
        assert_eq!(sent(&mut backgrounds), 3);
    }

    #[test]
    fn the_fullest_state_fits_a_snapshot_and_a_larger_one_is_not_read() {
        let (mut fullest, folder) = (Backgrounds::default(), tempfile::tempdir().unwrap());
        for id in 1..=RUNNING_LIMIT as CommandId {
            fullest.add(id, (1, id), String::new(), &CommandSpec::default()).unwrap();
            fullest.leave(|_| true);
            fullest.command_did(id, CommandEvent::Started);
            // Pieces that cannot be joined take the most room in a frame.
            for channel in [Channel::Stdout, Channel::Stderr].repeat(OUTPUT_KEPT / 256) {
                fullest.command_did(id, CommandEvent::Output(channel, vec![0; 256].into()));
            }
        }
        fullest.save(folder.path()).unwrap();
        let mut loaded = Backgrounds::default();
        assert_eq!(loaded.load(folder.path()), RUNNING_LIMIT as CommandId);
        assert!(loaded.output("1").unwrap() == fullest.output("1").unwrap());

        for (size, highest) in [(FRAME_LIMIT - 1000, 7), (FRAME_LIMIT, 0)] {
            let saved: [Saved; 1] =
                [(7, loaded.list().remove(0), vec![(Channel::Stdout, vec![0; size].into())])];
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join(PROCESSES), encode(&saved)).unwrap();
            assert_eq!(Backgrounds::default().load(folder.path()), highest);
        }
    }
}
