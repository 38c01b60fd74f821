//! Requests that wait for a person or a program. No answer is a deny.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, Weak};
use std::time::SystemTime;

use cloche_policy::{Denial, Host, Policy, Reason, Request, Rule, Traffic, compare, printable};
use cloche_protocol::Error;
use cloche_protocol::approvals::{Approval, Asking, Reply, not_waiting};
use cloche_protocol::gateway::Change;
use tokio::sync::{SetOnce, watch};
use tokio::time::{Instant, timeout_at};

use crate::state::State;
use crate::{Gateway, lock};

/// Of questions, so that a guest cannot bury a person in them. The exchanges' own limit bounds what is vetted.
const WAITING_LIMIT: usize = 16;
const REFUSED_LIMIT: usize = 4096;
const SHOWN_LIMIT: usize = 1024;

pub struct Desk {
    sandbox: String,
    asking: Asking,
    waiting: watch::Sender<Vec<Arc<Question>>>,
    refused: Mutex<HashSet<String>>,
    /// Held while a question is worked out, and for a rest after one that was refused.
    thinking: tokio::sync::Mutex<()>,
}

pub struct Question {
    pub approval: Approval,
    rules: Vec<Rule>,
    deadline: Instant,
    reply: SetOnce<Reply>,
    /// A reply of `Once` is for the newest of those who still wait, as a client that retries has left the others.
    waiters: Mutex<Vec<Weak<()>>>,
}

/// Withdraws a request that is vetted once nobody waits for it.
struct Vetting<'a>(&'a Desk, Arc<Question>);

impl Desk {
    pub fn new(sandbox: &str, asking: Asking) -> Self {
        let (waiting, refused, thinking) = Default::default();
        Self { sandbox: sandbox.into(), asking, waiting, refused, thinking }
    }

    pub fn watch(&self) -> watch::Receiver<Vec<Arc<Question>>> {
        self.waiting.subscribe()
    }

    /// The one that waits for the same thing, or else a new one.
    fn question(
        self: &Arc<Self>,
        gateway: &Gateway,
        denial: &Denial,
        request: Option<&Request>,
    ) -> Result<Arc<Question>, Denial> {
        let (texts, refusal) = (denial.missing_rules(), |why: &str| denial.clone().because(why));
        let mut approval = self
            .approval(&gateway.state(), &denial.host, denial.port, request)
            .map_err(|why| refusal(&why))?;
        let is_same = |known: &&Arc<Question>| {
            !known.approval.is_allowed && known.approval.request() == approval.request()
        };
        if let Some(known) = self.waiting.borrow().iter().find(is_same) {
            return Ok(known.clone());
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

    /// Fails with why it is not put to anyone.
    fn approval(
        &self,
        state: &State,
        host: &str,
        port: u16,
        request: Option<&Request>,
    ) -> Result<Approval, String> {
        let id = cloche_platform::machine::random_bytes::<4>().map_err(|error| error.to_string())?;
        let mut approval = Approval::default();
        (approval.id, approval.sandbox) = (format!("{:08x}", u32::from_ne_bytes(id)), self.sandbox.clone());
        (approval.host, approval.port) = (host.into(), port);
        approval.secrets = host.parse().map(|host| state.secrets.names_for(&host, port)).unwrap_or_default();
        if let Some(request) = request {
            // What is shown must be all that the server acts on.
            request.needed_paths().map_err(|why| format!("it could be read in two ways: {why}"))?;
            let whole = |text: &str| {
                let shown = Some(printable(text.as_bytes(), SHOWN_LIMIT)).filter(|shown| shown == text);
                shown.ok_or("its method or path cannot be shown as it is")
            };
            (approval.method, approval.path) =
                (Some(whole(request.listed_as())?), Some(whole(request.path())?));
        }
        if lock(&self.refused).contains(&approval.request()) {
            return Err("it was refused for good".into());
        }
        approval.expires =
            humantime::format_rfc3339_seconds(SystemTime::now() + self.asking.patience).to_string();
        Ok(approval)
    }

    fn add(&self, approval: Approval, rules: Vec<Rule>) -> Arc<Question> {
        let deadline = Instant::now() + self.asking.patience;
        let question = Arc::new(Question {
            approval,
            rules,
            deadline,
            reply: SetOnce::new(),
            waiters: Mutex::default(),
        });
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
            Reply::Never if lock(&desk.refused).len() < REFUSED_LIMIT => {
                lock(&desk.refused).insert(question.approval.request());
                Ok(())
            }
            Reply::Once if !question.approval.is_allowed => {
                self.log.amended(format!("allow once {}", question.approval.request()));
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
        request: Option<&Request>,
    ) -> Result<Vec<Rule>, Denial> {
        let Some(desk) =
            self.desk.as_ref().filter(|desk| desk.asking.asks && can_be_asked(&self.state(), &denial))
        else {
            return Err(denial);
        };
        let (turn, began) = (desk.thinking.lock().await, Instant::now());
        let question = desk.question(self, &denial, request);
        if question.is_err() {
            // A proof takes the gateway's one thread, and the guest can ask for any number.
            tokio::time::sleep(began.elapsed() * 4).await;
        }
        let (question, (), waiter) = (question?, drop(turn), Arc::new(()));
        lock(&question.waiters).retain(|other| other.strong_count() > 0);
        lock(&question.waiters).push(Arc::downgrade(&waiter));
        match timeout_at(question.deadline, question.reply.wait()).await {
            Ok(Reply::Sandbox) => Ok(Vec::new()),
            Ok(Reply::Once) if question.take_pass(&waiter) => Ok(question.rules.clone()),
            Ok(Reply::Once) => Err(denial.because("it was allowed once, and a later repeat had that")),
            Ok(_) => Err(denial.because("it was refused when asked")),
            Err(_) => Err(denial.because(desk.silence())),
        }
    }

    /// Waits for leave to send a request that the rules allow, if the sandbox vets those.
    pub(crate) async fn vet(&self, host: &Host, port: u16, request: &Request) -> Result<(), Denial> {
        let Some(desk) = self.desk.as_ref().filter(|desk| desk.asking.vets) else { return Ok(()) };
        let veto = || Denial::new(Reason::Vetoed, host, port);
        let mut approval = desk
            .approval(&self.state(), &host.to_string(), port, Some(request))
            .map_err(|why| veto().because(why))?;
        approval.is_allowed = true;
        let vetting = Vetting(desk, desk.add(approval, Vec::new()));
        match timeout_at(vetting.1.deadline, vetting.1.reply.wait()).await {
            Ok(Reply::Once | Reply::Sandbox) => Ok(()),
            Ok(_) => Err(veto()),
            Err(_) => Err(veto().because(desk.silence())),
        }
    }
}

impl Question {
    fn take_pass(&self, waiter: &Arc<()>) -> bool {
        let mut waiters = lock(&self.waiters);
        let is_newest =
            waiters.iter().rev().find_map(Weak::upgrade).is_some_and(|newest| Arc::ptr_eq(&newest, waiter));
        if is_newest {
            waiters.clear();
        }
        is_newest
    }
}

impl Drop for Vetting<'_> {
    fn drop(&mut self) {
        self.0.take(&self.1.approval.id);
    }
}

/// Nobody is asked to open this machine or its network to a guest, so the host must be one that `*` would allow;
/// nor for a rule that would lift those of named programs.
fn can_be_asked(state: &State, denial: &Denial) -> bool {
    let anything = Policy { allow: "*:*".parse::<Rule>().into_iter().collect(), ..Policy::default() };
    let is_open_to_all = |host: Host| {
        anything.decide(&host, denial.port, Traffic::Dial).is_ok()
            && state.policy.programs_at(&host, denial.port).is_empty()
    };
    denial.reason == Reason::NoMatchingRule
        && !denial.missing_rules().is_empty()
        && denial.host.parse().is_ok_and(is_open_to_all)
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use cloche_protocol::gateway::GatewaySpec;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn answers_of_never_past_the_limit_still_deny_and_are_asked_again() {
        let asking = Some(Asking { asks: true, vets: false, patience: Duration::from_secs(60) });
        let spec = GatewaySpec { asking, ..Default::default() };
        let gateway = Gateway::new("test", spec, None, tokio::sync::mpsc::unbounded_channel().0).unwrap();
        let mut waiting = gateway.waiting().unwrap();
        let mut is_asked = async |number: usize| {
            let host = format!("h{number}.test").parse().unwrap();
            let denial = Policy::default().decide(&host, 443, Traffic::Dial).err().unwrap();
            let mut appeal = std::pin::pin!(gateway.appeal(denial, None));
            let id = tokio::select! {
                verdict = &mut appeal => return verdict.is_ok(),
                all = waiting.wait_for(|all| !all.is_empty()) => all.unwrap()[0].approval.id.clone(),
            };
            gateway.answer(&id, Reply::Never).unwrap();
            assert!(appeal.await.is_err());
            true
        };
        for number in 0..=REFUSED_LIMIT {
            assert!(is_asked(number).await);
        }
        assert!(!is_asked(0).await && !is_asked(REFUSED_LIMIT - 1).await && is_asked(REFUSED_LIMIT).await);
    }
}
