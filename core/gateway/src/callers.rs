//! Asks the guest which program is behind a connection. Only rules that name programs depend on the answer.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::Duration;

use cloche_protocol::agent::Caller;
use tokio::sync::{Notify, oneshot};

use crate::{Gateway, lock};

const PATIENCE: Duration = Duration::from_secs(10);

/// By the guest's port. The limit on connections bounds them.
#[derive(Default)]
pub struct Callers {
    unknown: Mutex<HashMap<u16, Unknown>>,
    news: Notify,
}

struct Unknown {
    /// The programs to ask about, until that is done.
    named: Option<Vec<String>>,
    answer: oneshot::Sender<Option<Caller>>,
}

impl Callers {
    /// `None` if the guest cannot tell, or does not answer.
    pub async fn identify(&self, guest_port: u16, named: Vec<String>) -> Option<Caller> {
        let (answer, answered) = oneshot::channel();
        {
            let mut unknown = lock(&self.unknown);
            unknown.retain(|_, known| !known.answer.is_closed());
            // Two that share a port could be taken for each other, so neither is known.
            if unknown.remove(&guest_port).is_some() {
                return None;
            }
            unknown.insert(guest_port, Unknown { named: Some(named), answer });
        }
        self.news.notify_one();
        tokio::time::timeout(PATIENCE, answered).await.ok()?.ok()?
    }
}

impl Gateway {
    /// A port of the guest's that is connecting, and the programs that matter for it. It is safe to cancel.
    pub async fn next_unknown_caller(&self) -> (u16, Vec<String>) {
        loop {
            let next =
                lock(&self.callers.unknown).iter_mut().find_map(|(port, it)| Some((*port, it.named.take()?)));
            match next {
                Some(next) => return next,
                None => self.callers.news.notified().await,
            }
        }
    }

    pub fn learn_caller(&self, guest_port: u16, caller: Option<Caller>) {
        if let Some(unknown) = lock(&self.callers.unknown).remove(&guest_port) {
            let _ = unknown.answer.send(caller);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::{Instant, sleep};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_guest_that_names_the_program_too_late_has_named_none() {
        let gateway =
            Gateway::new("test", Default::default(), None, tokio::sync::mpsc::unbounded_channel().0);
        let (gateway, moment) = (gateway.unwrap(), Duration::from_millis(10));
        for (delay, is_named) in [(PATIENCE - moment, true), (PATIENCE + moment, false)] {
            let began = Instant::now();
            let asking = async { (gateway.callers.identify(7, Vec::new()).await, began.elapsed()) };
            let answering = async {
                let (port, _) = gateway.next_unknown_caller().await;
                sleep(delay).await;
                gateway.learn_caller(port, Some(Caller { path: "/usr/bin/curl".into(), names: Vec::new() }));
            };
            let ((caller, waited), ()) = tokio::join!(asking, answering);
            assert_eq!((caller.is_some(), waited), (is_named, delay.min(PATIENCE)));
        }
    }
}
