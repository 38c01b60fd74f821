//! Pools of warm sandboxes.

use cloche::{Pool, Result};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::options::Options;
use super::sandbox::Created;
use crate::call::{Call, blocking};
use crate::wire::{Nothing, decode};

/// serde cannot both flatten the options and refuse an unknown one, so the two halves are read apart.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
#[schemars(inline)]
pub struct Request(#[schemars(with = "NewPool")] Map<String, Value>);

#[derive(JsonSchema)]
#[expect(dead_code, reason = "it only describes the request")]
struct NewPool {
    #[serde(flatten)]
    sizes: Sizes,
    #[serde(flatten)]
    options: Options,
}

#[derive(Deserialize, JsonSchema)]
struct Sizes {
    /// How many sandboxes it keeps warm.
    size: usize,
    /// The most that exist at once, those that were taken included. By default twice the size.
    limit: Option<usize>,
}

/// Gives its target.
pub async fn create(call: &mut Call, Request(mut fields): Request) -> Result<String> {
    let Sizes { size, limit } =
        decode(&json!({ "size": fields.remove("size"), "limit": fields.remove("limit") }).to_string())?;
    let options: Options = decode(&Value::Object(fields).to_string())?;
    let builder = blocking(|| options.into_builder()).await?.on_progress(call.observer());
    Ok(call.own(Pool::create(builder, size, limit.unwrap_or(size.saturating_mul(2))).await?))
}

pub async fn take(call: &mut Call, _: Nothing) -> Result<Created> {
    let sandbox = call.target::<Pool>()?.take().await?;
    Ok(Created::of(call, sandbox))
}

pub async fn warm(call: &mut Call, _: Nothing) -> Result<usize> {
    Ok(call.target::<Pool>()?.warm())
}

pub async fn close(call: &mut Call, _: Nothing) -> Result<()> {
    call.target::<Pool>()?.close().await;
    Ok(())
}
