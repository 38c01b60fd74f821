//! What all the operations of a process share: the threads that run them, and their targets.

use std::any::Any;
use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use cloche::{Error, ErrorCode, Result};
use tokio::runtime::{Builder, Runtime};

use crate::{invalid, lock};

static FIRST: OnceLock<Box<Host>> = OnceLock::new();

pub struct Host {
    pid: u32,
    runtime: OnceLock<Runtime>,
    targets: Mutex<HashMap<String, Arc<dyn Any + Send + Sync>>>,
    last_id: AtomicU64,
    /// A forked child has none of these threads, and must not end its parent's sandboxes. It makes
    /// a host of its own, and leaves this one alone.
    forked: OnceLock<Box<Host>>,
}

/// Keeps a sandbox or a process within reach of other operations.
pub struct Registration {
    host: &'static Host,
    pub id: String,
}

impl Host {
    pub fn current() -> &'static Self {
        let (pid, mut slot) = (std::process::id(), &FIRST);
        loop {
            let host = slot.get_or_init(|| {
                let (runtime, targets, last_id, forked) = Default::default();
                Box::new(Self { pid, runtime, targets, last_id, forked })
            });
            if host.pid == pid {
                return host;
            }
            slot = &host.forked;
        }
    }

    pub fn is_current(&self) -> bool {
        self.pid == std::process::id()
    }

    pub fn runtime(&self) -> Result<&Runtime> {
        if let Some(runtime) = self.runtime.get() {
            return Ok(runtime);
        }
        // These only pass frames on; each sandbox's real work is its supervisor's.
        let workers = std::thread::available_parallelism().map_or(1, |cores| (cores.get() / 2).clamp(1, 4));
        let made =
            Builder::new_multi_thread().worker_threads(workers).thread_name("cloche").enable_all().build();
        let mut made = Some(made.map_err(|error| Error::io("start cloche's threads", error))?);
        let runtime = self.runtime.get_or_init(|| made.take().expect("it was just made"));
        made.into_iter().for_each(Runtime::shutdown_background);
        Ok(runtime)
    }

    pub fn register(&'static self, target: impl Any + Send + Sync) -> Registration {
        let id = format!("{}-{}", self.pid, self.last_id.fetch_add(1, Ordering::Relaxed));
        lock(&self.targets).insert(id.clone(), Arc::new(target));
        Registration { host: self, id }
    }

    pub fn find<T: Any + Send + Sync>(&self, id: &str) -> Result<Arc<T>> {
        let found = lock(&self.targets).get(id).cloned();
        found.and_then(|target| target.downcast().ok()).ok_or_else(|| {
            if id.is_empty() {
                invalid("this was never started", "get a sandbox from `create`, and a process from `spawn`")
            } else if id.starts_with(&format!("{}-", self.pid)) {
                Error::new(ErrorCode::Closed, "the sandbox or the command has ended", "start another")
            } else {
                inherited()
            }
        })
    }
}

pub fn inherited() -> Error {
    Error::new(
        ErrorCode::Closed,
        "this belongs to the process that this one was forked from",
        "create the sandbox after the fork",
    )
}

impl Drop for Registration {
    fn drop(&mut self) {
        // It is dropped after the lock is released.
        let _target = lock(&self.host.targets).remove(&self.id);
    }
}
