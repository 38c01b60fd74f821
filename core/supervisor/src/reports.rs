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
        if matches!(report, Report::Decided(_)) && self.to_owner.backlog() > BACKLOG_LIMIT {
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
