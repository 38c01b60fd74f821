//! The FFI surface, as a Node module. No call here waits: JavaScript tries, and if that comes too early it
//! asks for a [`Bell`] to ring. `src/native.ts` has the same interface.

use std::sync::Arc;
use std::time::Duration;

use cloche_ffi::{Event, Written};
use napi::bindgen_prelude::{BufferSlice, Object};
use napi::threadsafe_function::{ThreadsafeFunction, ThreadsafeFunctionCallMode};
use napi::{Env, Result, Status, check_status, sys};
use napi_derive::napi;

/// Up to this size, a copy costs less than a buffer with a finalizer.
const COPIED: usize = 16 << 10;

#[napi]
pub const VERSION: &str = cloche_ffi::VERSION;

#[napi]
pub fn set_packaged_runtime(folder: String) {
    cloche_ffi::set_packaged_runtime(folder);
}

/// Calls one function of one JavaScript thread, with a ticket, from any thread.
#[napi]
pub struct Bell {
    ring: Arc<Ring>,
}

/// It takes no error, and is weak: by itself it keeps no event loop alive.
type Ring = ThreadsafeFunction<u32, (), u32, Status, false, true>;

#[napi]
pub struct Operation {
    inner: Arc<cloche_ffi::Operation>,
}

#[napi]
impl Bell {
    #[napi(constructor)]
    pub fn new(ring: Ring) -> Self {
        Self { ring: ring.into() }
    }

    #[napi]
    pub fn keep_alive(&self, env: &Env, is_on: bool) -> Result<()> {
        if self.ring.aborted() {
            return Ok(());
        }
        let switch =
            if is_on { sys::napi_ref_threadsafe_function } else { sys::napi_unref_threadsafe_function };
        // SAFETY: a JavaScript object never leaves its thread, so this is the one that made the function.
        // `self` holds the function, and only this thread could have finalized it, which `aborted` rules out.
        check_status!(unsafe { switch(env.raw(), self.ring.raw()) })
    }
}

#[napi]
impl Operation {
    #[napi(constructor)]
    pub fn new(name: String, target: String, json: String, bytes: BufferSlice<'_>) -> Self {
        Self { inner: cloche_ffi::Operation::start(&name, &target, &json, bytes.to_vec()).into() }
    }

    #[napi]
    pub fn take<'env>(&self, env: &'env Env) -> Result<Option<Object<'env>>> {
        let Some(Event { kind, json, bytes }) = self.inner.next_within(Duration::ZERO) else {
            return Ok(None);
        };
        let bytes = match bytes.len() {
            ..=COPIED => BufferSlice::copy_from(env, bytes)?,
            _ => BufferSlice::from_data(env, bytes)?,
        };
        let mut event = Object::new(env)?;
        event.set("kind", kind.name())?;
        event.set("json", json)?;
        event.set("bytes", &bytes)?;
        Ok(Some(event))
    }

    #[napi]
    pub fn write(&self, bytes: BufferSlice<'_>) -> &'static str {
        match self.inner.write_within(&bytes, Duration::ZERO) {
            Written::Taken => "taken",
            Written::Later => "later",
            Written::Closed => "closed",
        }
    }

    #[napi]
    pub fn when_readable(&self, bell: &Bell, ticket: u32) {
        let operation = self.inner.clone();
        self.ring_after(async move { operation.readable().await }, bell, ticket);
    }

    #[napi]
    pub fn when_writable(&self, bell: &Bell, ticket: u32) {
        let operation = self.inner.clone();
        self.ring_after(async move { operation.writable().await }, bell, ticket);
    }

    #[napi]
    pub fn close_input(&self) {
        self.inner.close_input();
    }

    #[napi]
    pub fn cancel(&self) {
        self.inner.cancel();
    }
}

impl Operation {
    /// An operation that has no threads has failed already, so nobody waits for it.
    fn ring_after(&self, change: impl Future<Output = ()> + Send + 'static, bell: &Bell, ticket: u32) {
        let ring = bell.ring.clone();
        self.inner.spawn(async move {
            change.await;
            // It fails only once the JavaScript thread has ended.
            ring.call(ticket, ThreadsafeFunctionCallMode::NonBlocking);
        });
    }
}

/// When a worker ends with a call pending, the task that would ring still shares the operation.
impl Drop for Operation {
    fn drop(&mut self) {
        self.inner.cancel();
    }
}
