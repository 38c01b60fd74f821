//! Code that runs in an interpreter which lives on between calls.

use cloche::{Code, Result};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::sandbox::using;
use crate::call::Call;
use crate::wire::{Bytes, Duration};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RunCode {
    /// The source.
    code: String,
    /// By default `python`.
    language: Option<Language>,
    /// Which of the language's interpreters runs it, by default `default`. Calls to one take turns.
    context: Option<String>,
    /// After this long, interrupts the code and keeps the state. By default the sandbox's time limit.
    timeout: Option<Duration>,
    /// The most bytes that are kept of each of stdout, stderr and the value, by default 1 MiB.
    output_limit: Option<usize>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EndContext {
    /// By default `python`.
    language: Option<Language>,
    /// By default `default`.
    context: Option<String>,
}

/// What code is written in.
#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum Language {
    /// The guest's `python3`, 3.8 or later.
    Python,
    /// JavaScript, in the guest's `node`, 18 or later.
    Node,
}

/// What came of some code. The guest chose all of it: treat it as untrusted.
#[derive(JsonSchema, Serialize)]
pub struct CodeResult {
    /// What the code and its subprocesses wrote to stdout, with what is not UTF-8 replaced.
    stdout: String,
    /// The same for stderr.
    stderr: String,
    /// The `repr` or `util.inspect` of the last expression, unless that is `None` or `undefined`.
    value: Option<String>,
    /// What the code raised, or why the interpreter ended.
    error: Option<CodeError>,
    /// Plots, and the value if it is an image.
    images: Vec<CodeImage>,
    /// Whether it was interrupted for running past its time limit.
    timed_out: bool,
    /// Whether any output, value, error or image was cut or left out.
    truncated: bool,
    /// Whether the interpreter ended. The next call gets a fresh one.
    state_lost: bool,
}

/// An exception that the code did not catch.
#[derive(JsonSchema, Serialize)]
struct CodeError {
    /// Its type, such as `ZeroDivisionError`.
    name: String,
    message: String,
    /// All of it, as the language prints it.
    traceback: String,
    /// The innermost line of this call's source that led to it, from 1.
    line: Option<u32>,
}

/// An image that the code showed.
#[derive(JsonSchema, Serialize)]
struct CodeImage {
    /// `image/png`, `image/jpeg` or `image/svg+xml`.
    media_type: String,
    /// The contents of such a file.
    data: Bytes,
}

pub async fn run(call: &mut Call, request: RunCode) -> Result<CodeResult> {
    let mut code = Code::new(chosen(request.language), request.code);
    code = request.context.into_iter().fold(code, Code::context);
    code = request.output_limit.into_iter().fold(code, Code::output_limit);
    if let Some(time) = request.timeout {
        code = code.timeout(time.parse("timeout")?);
    }
    let cloche::CodeResult { stdout, stderr, value, error, images, timed_out, truncated, state_lost, .. } =
        using(call, async |sandbox| sandbox.run_code(code).await).await?;
    let error = error.map(|cloche::CodeError { name, message, traceback, line, .. }| CodeError {
        name,
        message,
        traceback,
        line,
    });
    let images = images
        .into_iter()
        .map(|image| CodeImage { media_type: image.media_type, data: call.attach(image.data) })
        .collect();
    Ok(CodeResult { stdout, stderr, value, error, images, timed_out, truncated, state_lost })
}

pub async fn end_context(call: &mut Call, EndContext { language, context }: EndContext) -> Result<()> {
    let context = context.unwrap_or_else(|| "default".into());
    using(call, async move |sandbox| sandbox.end_context(chosen(language), &context).await).await
}

fn chosen(language: Option<Language>) -> cloche::Language {
    match language {
        None | Some(Language::Python) => cloche::Language::Python,
        Some(Language::Node) => cloche::Language::Node,
    }
}
