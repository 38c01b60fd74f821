//! Requests that wait for a person or a program. No answer is a deny.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use cloche_policy::{Denial, Host, Policy, Reason, Rule, Traffic, compare};
use cloche_protocol::Error;
use cloche_protocol::approvals::{Approval, Asking, Reply, not_waiting};
use cloche_protocol::gateway::Change;
use tokio::sync::{SetOnce, watch};
use tokio::time::{Instant, timeout_at};

use crate::log::RequestFacts;
use crate::state::State;
use crate::{Gateway, lock};

/// Of questions, so that a guest cannot bury a person in them. The exchanges' own limit bounds what is vetted.
const WAITING_LIMIT: usize = 16;
const REFUSED_LIMIT: usize = 4096;

pub struct Desk {
    sandbox: String,
    asking: Asking,
    waiting: watch::Sender<Vec<Arc<Question>>>,
    refused: Mutex<HashSet<Vec<String>>>,
}

pub struct Question {
    pub approval: Approval,
    rules: Vec<Rule>,
    deadline: Instant,
    reply: SetOnce<Reply>,
    /// A reply of `Once` is for one of those who wait.
    pass: Mutex<Option<()>>,
}

/// Withdraws a request that is vetted once nobody waits for it.
struct Vetting<'a>(&'a Desk, Arc<Question>);

impl Desk {
    pub fn new(sandbox: &str, asking: Asking) -> Self {
        Self { sandbox: sandbox.into(), asking, waiting: watch::Sender::default(), refused: Mutex::default() }
    }

    pub fn watch(&self) -> watch::Receiver<Vec<Arc<Question>>> {
        self.waiting.subscribe()
    }

    /// The one that waits for the same rules, or else a new one.
    fn question(
        self: &Arc<Self>,
        gateway: &Gateway,
        denial: &Denial,
        request: Option<&RequestFacts>,
    ) -> Result<Arc<Question>, Denial> {
        let (texts, refusal) = (denial.missing_rules(), |why: &str| denial.clone().because(why));
        if let Some(known) = self.waiting.borrow().iter().find(|known| known.approval.rules == texts) {
            return Ok(known.clone());
        } else if lock(&self.refused).contains(&texts) {
            return Err(refusal("it was refused for good"));
        } else if self.waiting.borrow().iter().filter(|known| !known.approval.is_allowed).count()
            >= WAITING_LIMIT
        {
            return Err(refusal("too many requests wait for approval"));
        }
        let rules = texts.iter().map(|text| text.parse().and_then(Rule::into_allow));
        let rules = rules.collect::<Result<Vec<_>, _>>().map_err(|_| denial.clone())?;
        let (now, mut then) = (gateway.state(), State::clone(&gateway.state()));
        for rule in &rules {
            then.apply(Change::Allow(rule.clone()))
                .map_err(|_| refusal("it is beyond the machine-wide ceiling"))?;
        }
        let own = cloche_platform::machine::own_addresses().unwrap_or_default();
        let mut approval =
            self.approval(&now, &denial.host, denial.port, request).ok_or_else(|| denial.clone())?;
        (approval.gains, approval.rules) =
            (compare(&now.policy, &then.policy, &own).iter().map(ToString::to_string).collect(), texts);
        let (desk, question) = (self.clone(), self.add(approval, rules));
        // It outlasts a client that gives up, so that an answer still serves the next attempt.
        let expiring = question.clone();
        tokio::spawn(async move {
            if timeout_at(expiring.deadline, expiring.reply.wait()).await.is_err() {
                desk.take(&expiring.approval.id);
            }
        });
        Ok(question)
    }

    fn approval(
        &self,
        state: &State,
        host: &str,
        port: u16,
        request: Option<&RequestFacts>,
    ) -> Option<Approval> {
        let (mut approval, id) = (Approval::default(), cloche_platform::machine::random_bytes::<4>().ok()?);
        (approval.id, approval.sandbox) = (format!("{:08x}", u32::from_ne_bytes(id)), self.sandbox.clone());
        (approval.host, approval.port, approval.secrets) =
            (host.into(), port, state.secrets.names_for(&host.parse().ok()?, port));
        (approval.method, approval.path) =
            request.map(|request| (request.method.clone(), request.path.clone())).unzip();
        approval.expires =
            humantime::format_rfc3339_seconds(SystemTime::now() + self.asking.patience).to_string();
        Some(approval)
    }

    fn add(&self, approval: Approval, rules: Vec<Rule>) -> Arc<Question> {
        let deadline = Instant::now() + self.asking.patience;
        let question =
            Arc::new(Question { approval, rules, deadline, reply: SetOnce::new(), pass: Some(()).into() });
        self.waiting.send_modify(|waiting| waiting.push(question.clone()));
        question
    }

    fn take(&self, id: &str) -> Option<Arc<Question>> {
        let mut taken = None;
        self.waiting.send_if_modified(|waiting| {
            taken = waiting.iter().position(|known| known.approval.id == id).map(|at| waiting.remove(at));
            taken.is_some()
        });
        taken
    }

    fn silence(&self) -> String {
        format!("nobody answered within {}", humantime::format_duration(self.asking.patience))
    }
}

impl Gateway {
    /// Settles a request that waits, and gives it.
    pub fn answer(&self, id: &str, reply: Reply) -> Result<Approval, Error> {
        let (desk, question) = self
            .desk
            .as_ref()
            .and_then(|desk| Some((desk, desk.take(id)?)))
            .ok_or_else(|| not_waiting(id))?;
        let done = match reply {
            Reply::Sandbox => {
                question.rules.iter().try_for_each(|rule| self.apply(Change::Allow(rule.clone())))
            }
            Reply::Never if !question.approval.is_allowed && lock(&desk.refused).len() < REFUSED_LIMIT => {
                lock(&desk.refused).insert(question.approval.rules.clone());
                Ok(())
            }
            _ => Ok(()),
        };
        let _ = question.reply.set(if done.is_ok() { reply } else { Reply::Deny });
        done.map(|()| question.approval.clone())
    }

    /// Gives a denial back, unless it is approved. Then it gives the rules that hold for this traffic alone,
    /// which must be decided again.
    pub(crate) async fn appeal(
        &self,
        denial: Denial,
        request: Option<&RequestFacts>,
    ) -> Result<Vec<Rule>, Denial> {
        let Some(desk) = self.desk.as_ref().filter(|desk| desk.asking.asks && can_be_asked(&denial)) else {
            return Err(denial);
        };
        let deadline = Instant::now() + desk.asking.patience;
        loop {
            let question = desk.question(self, &denial, request)?;
            match timeout_at(deadline.min(question.deadline), question.reply.wait()).await {
                Ok(Reply::Sandbox) => return Ok(Vec::new()),
                Ok(Reply::Once) if lock(&question.pass).take().is_some() => {
                    return Ok(question.rules.clone());
                }
                Ok(Reply::Once) => {}
                Ok(_) => return Err(denial.because("it was refused when asked")),
                Err(_) => return Err(denial.because(desk.silence())),
            }
        }
    }

    /// Waits for leave to send a request that the rules allow, if the sandbox vets those.
    pub(crate) async fn vet(&self, host: &Host, port: u16, request: &RequestFacts) -> Result<(), Denial> {
        let Some(desk) = self.desk.as_ref().filter(|desk| desk.asking.vets) else { return Ok(()) };
        let veto = || Denial::new(Reason::Vetoed, host, port);
        let mut approval =
            desk.approval(&self.state(), &host.to_string(), port, Some(request)).ok_or_else(veto)?;
        approval.is_allowed = true;
        let vetting = Vetting(desk, desk.add(approval, Vec::new()));
        match timeout_at(vetting.1.deadline, vetting.1.reply.wait()).await {
            Ok(Reply::Once | Reply::Sandbox) => Ok(()),
            Ok(_) => Err(veto()),
            Err(_) => Err(veto().because(desk.silence())),
        }
    }
}

impl Drop for Vetting<'_> {
    fn drop(&mut self) {
        self.0.take(&self.1.approval.id);
    }
}

/// Nobody is asked to open this machine or its network to a guest: a connection must be one that `*` would allow.
fn can_be_asked(denial: &Denial) -> bool {
    let is_public = || {
        let anything =
            Policy { allow: "*:*".parse().into_iter().collect::<Vec<Rule>>().into(), ..Policy::default() };
        denial.host.parse().is_ok_and(|host| anything.decide(&host, denial.port, Traffic::Dial).is_ok())
    };
    denial.reason == Reason::NoMatchingRule
        && !denial.missing_rules().is_empty()
        && (denial.request.is_some() || is_public())
}
