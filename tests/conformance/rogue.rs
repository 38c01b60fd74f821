//! `rogue.py` takes the agent's place. The owner gets an error, and the supervisor stays small.

use std::time::Duration;

use cloche::{Command, Error, ErrorCode, Event, Process, Sandbox};
use cloche_tests::processes::Family;
use cloche_tests::{eventually, in_rig, on_host_kernel, skip};
use tokio::io::AsyncWriteExt;

use crate::boot;

/// What docs/security.md states for a sandbox that has run one command at a time.
const MEMORY_LIMIT_MIB: usize = 64;

#[tokio::test]
async fn a_rogue_agent_that_keeps_to_the_protocol_is_believed() {
    if on_host_kernel() || in_rig() {
        skip!("it needs a VM, and the nested rig is slow");
    }
    let sandbox = boot(Sandbox::builder()).await;
    let mut rogue = take_over(&sandbox, "honest").await;
    rogue.stdin().unwrap().write_all(b"go").await.unwrap();
    assert!(matches!(rogue.next().await.unwrap(), Event::Stdout(bytes) if bytes == b"forged"));
}

#[tokio::test]
async fn a_rogue_agent_that_sends_nonsense_is_ended() {
    if on_host_kernel() {
        skip!("only in a VM can a command reach the agent");
    }
    let ways = [
        ("huge frame", "over the limit"),
        ("huge length inside", "no known message"),
        ("deep nesting", "no known message"),
        ("unknown message", "no known message"),
        ("unknown stream", "out of turn"),
        ("out of turn", "out of turn"),
        ("flood of output", "window was overrun"),
        ("flood of nothing", "window was overrun"),
    ];
    for (way, why) in ways.into_iter().take(if in_rig() { 1 } else { ways.len() }) {
        let error = end_of(way).await;
        assert_eq!(error.code(), ErrorCode::GuestMisbehaved, "{way}: {error:?}");
        assert!(error.to_string().contains(why) && !error.to_string().contains('\x1b'), "{way}: {error}");
    }
}

#[tokio::test]
async fn a_rogue_agent_cannot_fill_the_supervisor_with_input_that_it_never_reads() {
    if on_host_kernel() || in_rig() {
        skip!("it needs a VM, and the nested rig is slow");
    }
    // On a busy machine it may ask sooner than the owner sends, which is another offence.
    for _ in 0..8 {
        let error = end_of("blind credit").await;
        assert_eq!(error.code(), ErrorCode::GuestMisbehaved);
        if error.to_string().contains("stopped reading") {
            return;
        }
    }
    panic!("it never reached the limit");
}

#[tokio::test]
async fn a_rogue_agent_that_stalls_or_chatters_is_ended_in_time() {
    if on_host_kernel() || in_rig() {
        skip!("it needs a VM, and the nested rig is slow");
    }
    let errors = tokio::join!(
        end_of("silence"),
        end_of("half a frame"),
        end_of("flood of answers"),
        end_of("false stop")
    );
    for error in <[Error; 4]>::from(errors) {
        assert_eq!(error.code(), ErrorCode::GuestUnresponsive, "{error:?}");
    }
}

/// Returns once the rogue waits for a byte of input.
async fn take_over(sandbox: &Sandbox, way: &str) -> Process {
    let command = Command::new(["/usr/bin/python3", "-uc", include_str!("rogue.py"), way]);
    let mut rogue = sandbox.spawn(command.stdin_piped()).await.unwrap();
    let mut said = Vec::new();
    while !said.ends_with(b"ready\n") {
        let Event::Stdout(bytes) = rogue.next().await.unwrap() else { panic!("it did not start") };
        said.extend(bytes);
    }
    rogue
}

/// The owner reads no output meanwhile, and sends all the input that is asked for.
async fn end_of(way: &str) -> Error {
    let patience = Duration::from_secs(if in_rig() { 120 } else { 25 });
    let mut sandbox = boot(Sandbox::builder().guest_timeout(patience)).await;
    let family = Family::of(&sandbox);
    let mut rogue = take_over(&sandbox, way).await;
    let (mut stdin, control) = (rogue.stdin().unwrap(), rogue.control());

    let feed = async {
        stdin.write_all(b"go").await?;
        if matches!(way, "flood of answers" | "false stop") {
            // It is never silent, so only a kill shows that it does not obey.
            tokio::time::sleep(Duration::from_secs(10)).await;
            control.kill();
        }
        if way == "blind credit" {
            loop {
                stdin.write_all(&[0; 64 << 10]).await?;
            }
        }
        std::io::Result::Ok(())
    };
    let watch = async {
        while let Some(peak) = family.supervisor.peak_memory_mib() {
            assert!(peak < MEMORY_LIMIT_MIB, "{way}: {peak} MiB");
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let _ = tokio::join!(feed, watch);

    eventually("the end", || family.is_gone());
    let error = rogue.output().await.unwrap_err();
    assert_eq!(sandbox.close().await, Err(error.clone()));
    error
}
