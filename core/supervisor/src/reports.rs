//! Passes the gateway's reports on to an owner who may not be reading.

use cloche_protocol::control::FromSupervisor;
use cloche_protocol::gateway::{Decision, Report};
use cloche_protocol::transport::Outbox;

/// With this many messages unread, decisions are counted instead of queued.
const BACKLOG_LIMIT: usize = 8192;

pub struct Reporter {
    sandbox: String,
    to_owner: Outbox,
    unread: u64,
}

impl Reporter {
    pub fn new(sandbox: String, to_owner: Outbox) -> Self {
        Self { sandbox, to_owner, unread: 0 }
    }

    pub fn send(&mut self, report: Report) {
        if matches!(report, Report::Decided(_)) && self.to_owner.backlog() >= BACKLOG_LIMIT {
            self.unread += 1;
        } else {
            self.admit_gap();
            self.to_owner.send(&FromSupervisor::Report(report));
        }
    }

    pub fn admit_gap(&mut self) {
        if let unread @ 1.. = std::mem::take(&mut self.unread) {
            self.to_owner
                .send(&FromSupervisor::Report(Report::Decided(Decision::unread(&self.sandbox, unread))));
        }
    }
}

#[cfg(test)]
mod tests {
    use cloche_protocol::frame::HOST_LIMIT;
    use cloche_protocol::transport::Reader;

    use super::*;

    #[tokio::test]
    async fn decisions_that_the_owner_leaves_unread_are_counted() {
        let (owner, supervisor) = tokio::io::duplex(4096);
        let mut reporter = Reporter::new("box".into(), Outbox::spawn(supervisor).0);
        (0..10 * BACKLOG_LIMIT).for_each(|_| reporter.send(Report::Decided(Decision::unread("other", 1))));
        reporter.send(Report::Overflowed);
        drop(reporter);
        let (mut owner, mut reports) = (Reader::new(owner, HOST_LIMIT), Vec::new());
        while let Some(FromSupervisor::Report(report)) = owner.receive().await.unwrap() {
            reports.push(report);
        }
        let [kept @ .., Report::Decided(gap), Report::Overflowed] = &reports[..] else { panic!("no gap") };
        assert_eq!(kept.len(), BACKLOG_LIMIT);
        assert!(format!("{gap:?}").contains(&format!("{} decisions were not read", 9 * BACKLOG_LIMIT)));
    }
}
