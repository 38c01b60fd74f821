//! A sandbox's interpreters. Each has a task that serves its calls in turn, and that sees a cancelled
//! call to its end.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use super::interpreter::Interpreter;
use super::{Code, CodeResult, Language};
use crate::command::{Defaults, checked_timeout};
use crate::connection::{Connection, supervisor_lost};
use crate::{Error, ErrorCode, Result, invalid};

const CONTEXT_LIMIT: usize = 32;

#[derive(Default)]
pub struct Contexts(Mutex<HashMap<(Language, String), Context>>);

struct Context {
    calls: mpsc::UnboundedSender<Call>,
    /// Dropping it dismisses the interpreter.
    wanted: watch::Sender<()>,
    task: JoinHandle<()>,
}

struct Call {
    code: Code,
    answer: oneshot::Sender<Answer>,
}

enum Answer {
    Done(Result<CodeResult>),
    /// The interpreter was gone before this call's turn, and an earlier call has said so.
    AskAgain(Code),
}

impl Contexts {
    pub async fn run(
        &self,
        mut code: Code,
        connection: &Arc<Connection>,
        defaults: &Defaults,
    ) -> Result<CodeResult> {
        check_name(&code.context)?;
        code.timeout = code.timeout.or(defaults.timeout).map(checked_timeout).transpose()?;
        loop {
            let (answer, answered) = oneshot::channel();
            self.queue(Call { code, answer }, connection, defaults)?;
            match answered.await.map_err(|_| supervisor_lost())? {
                Answer::Done(result) => return result,
                Answer::AskAgain(same) => code = same,
            }
        }
    }

    pub async fn end(&self, language: Language, name: &str) -> Result<()> {
        check_name(name)?;
        let context = self.lock().remove(&(language, name.into()));
        if let Some(Context { wanted, task, .. }) = context {
            drop(wanted);
            task.await.map_err(|_| supervisor_lost())?;
        }
        Ok(())
    }

    fn queue(&self, call: Call, connection: &Arc<Connection>, defaults: &Defaults) -> Result<()> {
        let language = call.code.language;
        let mut contexts = self.lock();
        contexts.retain(|_, context| !context.calls.is_closed());
        let is_full = contexts.len() >= CONTEXT_LIMIT;
        match contexts.entry((language, call.code.context.clone())) {
            Entry::Occupied(context) => {
                if let Err(refused) = context.get().calls.send(call) {
                    refused.0.give_back();
                }
            }
            Entry::Vacant(_) if is_full => {
                return Err(Error::new(
                    ErrorCode::LimitReached,
                    format!("the sandbox already has {CONTEXT_LIMIT} interpreters"),
                    "end one with `end_context`, or use its context again",
                ));
            }
            Entry::Vacant(place) => {
                let ((calls, queue), (wanted, watcher)) = (mpsc::unbounded_channel(), watch::channel(()));
                let _ = calls.send(call);
                let start = Interpreter::start(language, connection.clone(), defaults.clone());
                place.insert(Context { calls, wanted, task: tokio::spawn(live(start, queue, watcher)) });
            }
        }
        Ok(())
    }

    fn lock(&self) -> MutexGuard<'_, HashMap<(Language, String), Context>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Call {
    fn give_back(self) {
        let _ = self.answer.send(Answer::AskAgain(self.code));
    }
}

/// The answer that tells of an interpreter's end.
type Farewell = (oneshot::Sender<Answer>, Result<CodeResult>);

async fn live(
    start: impl Future<Output = Result<Interpreter>>,
    mut queue: mpsc::UnboundedReceiver<Call>,
    mut wanted: watch::Receiver<()>,
) {
    let farewell = tokio::select! {
        started = start => match started {
            Ok(mut interpreter) => {
                let farewell = serve(&mut interpreter, &mut queue, &mut wanted).await;
                // An error here is the sandbox's, which the next call gets.
                let _ = interpreter.kill().await;
                farewell
            }
            Err(error) => queue.try_recv().ok().map(|call| (call.answer, Err(error))),
        },
        () = dismissal(&mut wanted) => None,
    };
    // First, so that whoever is answered finds the place free.
    queue.close();
    if let Some((answer, result)) = farewell {
        let _ = answer.send(Answer::Done(result));
    }
    while let Some(call) = queue.recv().await {
        call.give_back();
    }
}

async fn serve(
    interpreter: &mut Interpreter,
    queue: &mut mpsc::UnboundedReceiver<Call>,
    wanted: &mut watch::Receiver<()>,
) -> Option<Farewell> {
    loop {
        let Call { code, mut answer } = tokio::select! {
            biased;
            () = dismissal(wanted) => return None,
            () = interpreter.idle() => return None,
            call = queue.recv() => call?,
        };
        if answer.is_closed() {
            continue;
        }
        match interpreter.run(&code, answer.closed(), dismissal(wanted)).await {
            // If nobody hears that the state is lost, the next call is told.
            Ok(result) if !result.state_lost || answer.is_closed() => {
                drop(answer.send(Answer::Done(Ok(result))))
            }
            last => return Some((answer, last)),
        }
    }
}

async fn dismissal(wanted: &mut watch::Receiver<()>) {
    // Nothing is ever sent, so this ends only when the sender is dropped.
    let _ = wanted.changed().await;
}

fn check_name(name: &str) -> Result<()> {
    if !(1..=256).contains(&name.len()) {
        return Err(invalid("a context's name is empty, or longer than 256 bytes", "give it a short name"));
    }
    Ok(())
}
