//! `run_code`, with the real interpreters.

mod contexts;
mod node;
mod python;

use std::time::Duration;

use cloche::{Code, CodeError, CodeResult, Sandbox};

const BRIEF: Duration = Duration::from_millis(300);

/// The time limit only keeps a failure from hanging.
async fn sandbox() -> Sandbox {
    crate::boot(Sandbox::builder().timeout(Duration::from_secs(120))).await
}

async fn run(sandbox: &Sandbox, code: impl Into<Code>) -> CodeResult {
    sandbox.run_code(code).await.unwrap_or_else(|error| panic!("{error:?}"))
}

/// Runs code that must succeed.
async fn ok(sandbox: &Sandbox, code: impl Into<Code>) -> CodeResult {
    let result = run(sandbox, code).await;
    assert!(result.error.is_none() && !result.timed_out && !result.state_lost, "{result:?}");
    result
}

async fn value(sandbox: &Sandbox, code: impl Into<Code>) -> String {
    let result = ok(sandbox, code).await;
    result.value.clone().unwrap_or_else(|| panic!("{result:?}"))
}

/// Runs code that must fail, and keep the state.
async fn error(sandbox: &Sandbox, code: impl Into<Code>) -> CodeError {
    let result = run(sandbox, code).await;
    assert!(!result.timed_out && !result.state_lost, "{result:?}");
    result.error.clone().unwrap_or_else(|| panic!("{result:?}"))
}

/// Runs code that must time out, and keep the state.
async fn interrupted(sandbox: &Sandbox, code: Code) -> CodeResult {
    let result = run(sandbox, code.clone().timeout(BRIEF)).await;
    assert!(result.timed_out && !result.state_lost, "{code:?}: {:?}\n{}", result.error, result.stderr);
    result
}

/// Runs code that must end its interpreter, and gives the reason.
async fn fatal(sandbox: &Sandbox, code: impl Into<Code>) -> String {
    let result = run(sandbox, code).await;
    assert!(result.state_lost, "{result:?}");
    result.error.unwrap().traceback
}

fn media_types(result: &CodeResult) -> Vec<&str> {
    result.images.iter().map(|image| &*image.media_type).collect()
}
