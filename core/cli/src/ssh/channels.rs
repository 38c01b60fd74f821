//! Each channel of an SSH connection is a command in the guest.

use std::ffi::OsString;
use std::time::Duration;

use cloche::{Command, Error, Event, Process, TerminalSize};
use cloche_platform::machine::from_guest_bytes;
use russh::server::{ChannelOpenHandle, Msg};
use russh::{Channel, ChannelMsg, ChannelOpenFailure, ChannelWriteHalf};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;

use super::server::Login;
use crate::report::FAILED;

const SHELL: &str = r#"SHELL=$(command -v bash || echo /bin/sh); export SHELL; exec "$SHELL" "$@""#;
const SFTP: &str = r#"for server in /usr/lib/openssh /usr/libexec/openssh /usr/lib/ssh /usr/libexec; do
  [ ! -x $server/sftp-server ] || exec $server/sftp-server
done
echo 'cloche: the image has no sftp-server; install it, or use `scp -O` or `cloche cp`' >&2; exit 127"#;
/// Past this many pieces of input that the guest has not taken, each waits a little longer.
const INPUT_AHEAD: usize = 128;
/// With this many, of at most 32 KiB each, the whole connection waits.
const INPUT_LIMIT: usize = 4096;

pub async fn session(login: Login, mut channel: Channel<Msg>) {
    let mut terminal = None;
    let arguments: Vec<OsString> = loop {
        match channel.wait().await {
            Some(ChannelMsg::RequestPty { term, col_width, row_height, .. }) => {
                terminal = Some((term, size(row_height, col_width)))
            }
            Some(ChannelMsg::RequestShell { .. }) => break vec![SHELL.into(), "sh".into()],
            Some(ChannelMsg::Exec { command, .. }) => {
                break vec![SHELL.into(), "sh".into(), "-c".into(), from_guest_bytes(&command)];
            }
            Some(ChannelMsg::RequestSubsystem { name, .. }) if name == "sftp" => break vec![SFTP.into()],
            Some(_) => {}
            None => return,
        }
    };
    let mut command = Command::new(["/bin/sh".into(), "-c".into()].into_iter().chain(arguments));
    if let Some((kind, size)) = terminal {
        command = Some(kind)
            .filter(|kind| !kind.is_empty())
            .into_iter()
            .fold(command.terminal(size), |command, kind| command.env("TERM", kind));
    }
    match spawn(&login, command).await {
        Ok(process) => carry(process, channel).await,
        Err(error) => finish(&channel.split().1, Err(error)).await,
    }
}

/// To an address or a socket's path, as the guest sees them.
pub async fn tunnel(login: Login, channel: Channel<Msg>, to: String, reply: ChannelOpenHandle) {
    if let Ok(mut process) = spawn(&login, Command::tunnel(&to)).await
        // It says on stderr that it has connected, and waits for a byte before it passes anything on.
        && matches!(process.next().await, Ok(Event::Stderr(said)) if said == b"\n")
        && let Some(mut stdin) = process.stdin()
        && stdin.write_all(b"\n").await.is_ok()
    {
        reply.accept().await;
        return carry_with(process, Some(stdin), channel).await;
    }
    reply.reject(ChannelOpenFailure::ConnectFailed).await;
}

async fn spawn(login: &Login, command: Command) -> Result<Process, Error> {
    login.sandbox.spawn(login.user.iter().fold(command.stdin_piped(), Command::user)).await
}

async fn carry(mut process: Process, channel: Channel<Msg>) {
    let stdin = process.stdin();
    carry_with(process, stdin, channel).await;
}

async fn carry_with(mut process: Process, mut stdin: Option<cloche::Stdin>, channel: Channel<Msg>) {
    let ((mut requests, replies), control) = (channel.split(), process.control());
    let (queue, mut queued) = mpsc::channel(INPUT_LIMIT);
    // To stop reading would hold up every channel, and this one's own output, on which the command may wait.
    let listen = async {
        while let Some(request) = requests.wait().await {
            match request {
                ChannelMsg::Data { data } => enqueue(&queue, Some(data)).await,
                ChannelMsg::Eof => enqueue(&queue, None).await,
                ChannelMsg::WindowChange { col_width, row_height, .. } => {
                    control.resize(size(row_height, col_width))
                }
                ChannelMsg::Close => return,
                _ => {}
            }
        }
    };
    let feed = async {
        while let Some(piece) = queued.recv().await {
            let is_open = match (piece, &mut stdin) {
                (Some(piece), Some(stdin)) => stdin.write_all(&piece).await.is_ok(),
                _ => false,
            };
            stdin.take_if(|_| !is_open);
        }
    };
    let speak = async {
        loop {
            let _ = match process.next().await {
                Ok(Event::Stdout(bytes)) => replies.data_bytes(bytes).await,
                Ok(Event::Stderr(bytes)) => replies.extended_data_bytes(1, bytes).await,
                Ok(Event::Exited(status)) => return finish(&replies, Ok(status.code())).await,
                Err(error) => return finish(&replies, Err(error)).await,
            };
        }
    };
    tokio::select! {
        () = listen => {}
        () = feed => {}
        () = speak => {}
    }
}

async fn enqueue<T>(queue: &mpsc::Sender<T>, piece: T) {
    let _ = queue.send(piece).await;
    if let late @ 1.. = (queue.max_capacity() - queue.capacity()).saturating_sub(INPUT_AHEAD) {
        tokio::time::sleep(Duration::from_micros(100 * late as u64)).await;
    }
}

async fn finish(replies: &ChannelWriteHalf<Msg>, ending: Result<u8, Error>) {
    if let Err(error) = &ending {
        let _ = replies.extended_data_bytes(1, format!("cloche: {error}\r\n")).await;
    }
    let _ = (
        replies.exit_status(ending.unwrap_or(FAILED).into()).await,
        replies.eof().await,
        replies.close().await,
    );
}

fn size(rows: u32, columns: u32) -> TerminalSize {
    let given = u16::try_from(rows)
        .ok()
        .zip(u16::try_from(columns).ok())
        .filter(|(rows, columns)| *rows > 0 && *columns > 0);
    given.map(|(rows, columns)| TerminalSize { rows, columns }).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn unread_input_slows_the_client_and_then_stops_it() {
        let (queue, mut queued) = mpsc::channel(INPUT_LIMIT);
        let send_for = async |seconds| {
            let endless = async {
                loop {
                    enqueue(&queue, ()).await;
                }
            };
            let _ = tokio::time::timeout(Duration::from_secs(seconds), endless).await;
            INPUT_LIMIT - queue.capacity()
        };
        assert!((INPUT_AHEAD..INPUT_LIMIT / 4).contains(&send_for(10).await));
        assert_eq!(send_for(86_400).await, INPUT_LIMIT);
        queued.recv().await;
        assert_eq!(send_for(1).await, INPUT_LIMIT);
    }
}
