//! Requests that wait for an answer.

use cloche::{Approval, Approvals, ErrorCode, Reply, Result};
use schemars::JsonSchema;
use serde::Deserialize;

use super::sandbox::{Held, using};
use crate::call::Call;
use crate::wire::Nothing;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Answer {
    id: String,
    reply: Reply,
}

pub async fn next(call: &mut Call, _: Nothing) -> Result<Option<Approval>> {
    let held = call.target::<Held>()?;
    let next = using(call, async move |sandbox| {
        let slot = &mut *held.approvals.lock().await;
        let approvals =
            if let Some(approvals) = slot { approvals } else { slot.insert(sandbox.approvals().await?) };
        Ok(approvals.next().await)
    });
    next.await.or_else(|error| if error.code() == ErrorCode::Closed { Ok(None) } else { Err(error) })
}

pub async fn answer_own(call: &mut Call, Answer { id, reply }: Answer) -> Result<Approval> {
    using(call, async move |sandbox| sandbox.answer(&id, reply).await).await
}

pub async fn list(_: &mut Call, _: Nothing) -> Result<Vec<Approval>> {
    Approvals::list().await
}

pub async fn answer(_: &mut Call, Answer { id, reply }: Answer) -> Result<Approval> {
    Approvals::answer(&id, reply).await
}
