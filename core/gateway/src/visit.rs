//! An allowed connection: what it is carrying, and whether it still may.

use std::collections::HashMap;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use cloche_policy::{Denial, Host, Permit, Reason, Request, Rule, Scrutiny, Traffic};
use tokio::sync::{OwnedSemaphorePermit, SetOnce};

use crate::log::{RequestFacts, Unlogged};
use crate::state::State;
use crate::upstream::Way;
use crate::view::View;
use crate::{Gateway, lock};

pub struct Visit {
    pub gateway: Arc<Gateway>,
    pub view: View,
    pub permit: Permit,
    pub way: Way,
    /// Set once the guest has sent all that it will.
    pub guest_finished: Arc<SetOnce<()>>,
    is_logged: AtomicBool,
    is_opaque: AtomicBool,
    exchanges: Mutex<HashMap<u64, InFlight>>,
    next_exchange: AtomicU64,
}

/// A request whose bodies may be still on their way.
pub struct InFlight {
    pub request: Request,
    /// What was approved for it alone.
    pub view: View,
    pub secrets: Vec<String>,
    pub is_masked: bool,
    /// The limited rules that it was charged to.
    pub charged: Vec<Rule>,
    pub _room: Option<OwnedSemaphorePermit>,
}

/// Keeps an exchange subject to changes of the rules, until it is dropped.
pub struct Ticket {
    visit: Arc<Visit>,
    id: u64,
    _place: OwnedSemaphorePermit,
}

/// A denial that is already in the log, and has only to be told to the guest.
pub struct Refusal(pub Denial);

/// Logs a connection on which nothing was ever decided, when it ends.
pub struct Departure(pub Arc<Visit>);

impl Visit {
    pub fn new(
        gateway: Arc<Gateway>,
        view: View,
        permit: Permit,
        way: Way,
        guest_finished: Arc<SetOnce<()>>,
    ) -> Arc<Self> {
        let (is_logged, is_opaque, exchanges, next_exchange) = Default::default();
        Arc::new(Self {
            gateway,
            view,
            permit,
            way,
            guest_finished,
            is_logged,
            is_opaque,
            exchanges,
            next_exchange,
        })
    }

    /// With the rules as this connection meets them.
    pub fn state(&self) -> Arc<State> {
        self.view.on(self.gateway.state())
    }

    pub fn host(&self) -> &Host {
        self.permit.host()
    }

    pub fn port(&self) -> u16 {
        self.permit.port()
    }

    pub fn denial(&self, reason: Reason, detail: impl std::fmt::Display) -> Denial {
        Denial::new(reason, self.host(), self.port()).because(detail)
    }

    /// A request whose client has left must not be sent because of a late answer.
    pub async fn while_wanted<T>(
        &self,
        answer: impl Future<Output = Result<T, Denial>>,
    ) -> Result<T, Denial> {
        tokio::select! {
            biased;
            answer = answer => answer,
            () = async { self.guest_finished.wait().await; } => Err(self.denial(Reason::Vetoed, "its client left while it waited")),
        }
    }

    /// Decides on the bytes that follow, which nobody will read.
    pub fn go_opaque(&self) -> Result<Permit, Denial> {
        self.is_opaque.store(true, Relaxed);
        self.opaque_permit(&self.state())
    }

    pub fn track(self: &Arc<Self>, exchange: InFlight, place: OwnedSemaphorePermit) -> Ticket {
        let id = self.next_exchange.fetch_add(1, Relaxed);
        lock(&self.exchanges).insert(id, exchange);
        Ticket { visit: self.clone(), id, _place: place }
    }

    /// Fails if what it is carrying would not be allowed to begin now.
    pub fn check(&self, state: &Arc<State>) -> Result<(), Denial> {
        let (host, port) = (self.host(), self.port());
        let permit = state.policy.decide(host, port, Traffic::Dial)?;
        self.way.check(&state.policy, &permit)?;
        if self.is_opaque.load(Relaxed) {
            self.opaque_permit(state)?;
        }
        for exchange in lock(&self.exchanges).values() {
            let permit = exchange.view.on(state.clone()).policy.decide(
                host,
                port,
                Traffic::Request(&exchange.request),
            )?;
            self.check_budgets(state, &permit, &exchange.charged)?;
            if let Some(name) = exchange.secrets.iter().find(|name| !state.secrets.has(name)) {
                return Err(self.denial(Reason::SecretUnavailable, format_args!("{name} was removed")));
            }
            if !exchange.is_masked && state.secrets.are_masked_from(host, port) {
                return Err(self.denial(Reason::UnmaskableResponse, "it began before the host had a secret"));
            }
        }
        Ok(())
    }

    /// Fails if a request's rule has expired, or now counts bytes that nobody is counting.
    pub fn check_budgets(&self, state: &State, permit: &Permit, charged: &[Rule]) -> Result<(), Denial> {
        let counts_bytes = |rule: &&Rule| rule.limit().is_some_and(|limit| limit.upload.is_some());
        if let Some(rule) = permit.budgets().iter().filter(counts_bytes).find(|rule| !charged.contains(rule))
        {
            return Err(self.denial(Reason::BudgetSpent, format_args!("it began before {rule}")));
        }
        state.meters.of(permit.budgets()).check_time().map_err(|spent| spent.at(self.host(), self.port()))
    }

    pub fn allow(&self, permit: &Permit, request: Option<&RequestFacts>) -> Result<(), Unlogged> {
        self.is_logged.store(true, Relaxed);
        self.gateway.log.allow(permit, request)
    }

    pub fn failed(&self, permit: &Permit, request: &RequestFacts, error: &io::Error) {
        self.is_logged.store(true, Relaxed);
        self.gateway.log.failed(permit, Some(request), error);
    }

    pub fn deny(&self, denial: Denial, request: Option<&RequestFacts>) -> Refusal {
        self.is_logged.store(true, Relaxed);
        Refusal::new(&self.gateway, &self.view, denial, request)
    }

    fn opaque_permit(&self, state: &State) -> Result<Permit, Denial> {
        let permit = state.policy.decide(self.host(), self.port(), Traffic::Opaque)?;
        match state.scrutiny(&permit) {
            Scrutiny::Always => {
                Err(self.denial(Reason::UnsupportedProtocol, "only HTTP that the gateway reads may go there"))
            }
            Scrutiny::IfHttp | Scrutiny::Never => Ok(permit),
        }
    }
}

impl Refusal {
    pub fn new(gateway: &Gateway, view: &View, denial: Denial, request: Option<&RequestFacts>) -> Self {
        gateway.log.deny_to(view.program(), &denial, request);
        Self(denial)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        lock(&self.visit.exchanges).remove(&self.id);
    }
}

impl Drop for Departure {
    fn drop(&mut self) {
        if !self.0.is_logged.load(Relaxed) {
            self.0.gateway.log.unused(&self.0.permit);
        }
    }
}
