//! Taking a sandbox from a warm pool and running a command, against a cold start that does the same.
//!
//!     bench-pool IMAGE SNAPSHOT ROUNDS

use std::time::{Duration, Instant};

use cloche::{Pool, Result, Sandbox};

#[tokio::main]
async fn main() -> Result<()> {
    let [_, image, snapshot, rounds] = &std::env::args().collect::<Vec<_>>()[..] else {
        panic!("usage: IMAGE SNAPSHOT ROUNDS")
    };
    let pool = Pool::create(Sandbox::builder().from_snapshot(snapshot), 1, 1).await?;
    let mut times: [Vec<[Duration; 2]>; 2] = Default::default();
    for _ in 0..rounds.parse().expect("a number of rounds") {
        while pool.warm() == 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        for (is_warm, times) in [false, true].into_iter().zip(&mut times) {
            let start = Instant::now();
            let mut sandbox =
                if is_warm { pool.take().await? } else { Sandbox::builder().image(image).create().await? };
            let ready = start.elapsed();
            assert!(sandbox.exec(["/busybox", "true"]).await?.status.success());
            times.push([ready, start.elapsed()]);
            sandbox.close().await?;
        }
    }
    for (index, what) in ["until it is in hand", "until its first command has ended"].into_iter().enumerate()
    {
        let [cold, warm] = times.clone().map(|mut times| {
            times.sort_by_key(|time| time[index]);
            times[times.len() / 2][index].as_secs_f64() * 1000.0
        });
        println!("{what:34} cold {cold:8.1} ms   warm {warm:8.2} ms   warm / cold = {:.4}", warm / cold);
    }
    pool.close().await;
    Ok(())
}
