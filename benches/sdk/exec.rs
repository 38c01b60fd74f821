//! Prints the median milliseconds of an `exec`, and the MB/s of a stream.

use std::time::Instant;

use cloche::{Engine, Event, Sandbox};

#[tokio::main(flavor = "current_thread")]
async fn main() -> cloche::Result<()> {
    let mut sandbox = Sandbox::builder().engine(Engine::Process).create().await?;
    let mut times = Vec::new();
    for _ in 0..2200 {
        let start = Instant::now();
        assert!(sandbox.exec(["/usr/bin/true"]).await?.status.success());
        times.push(start.elapsed());
    }
    times[200..].sort();
    let mut speed = 0f64;
    for _ in 0..3 {
        let (start, mut length) = (Instant::now(), 0);
        let mut process = sandbox.spawn(["head", "-c", "1000000000", "/dev/zero"]).await?;
        while let Event::Stdout(bytes) = process.next().await? {
            length += bytes.len();
        }
        speed = speed.max(length as f64 / 1e6 / start.elapsed().as_secs_f64());
    }
    println!("{:.3} {speed:.0}", times[1200].as_secs_f64() * 1000.0);
    sandbox.close().await
}
