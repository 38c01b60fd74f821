//! The FFI surface, as a Python module. Its threads never take the GIL: a waiting thread has released
//! it, and an event loop is woken through a socket.

mod doorbell;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use cloche_ffi::Written;
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::doorbell::{Doorbell, Watch};

/// How long a wait may go before Python gets to handle a signal.
const SLICE: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "cloche._native")]
struct Operation(Arc<cloche_ffi::Operation>);

#[pymethods]
impl Operation {
    #[new]
    fn start(name: &str, target: &str, json: &str, bytes: &[u8]) -> Self {
        Self(cloche_ffi::Operation::start(name, target, json, bytes.into()).into())
    }

    /// With `waits`, it returns at an event or after a slice of time.
    fn next<'py>(&self, py: Python<'py>, waits: bool) -> Option<(&'static str, String, Bound<'py, PyBytes>)> {
        let event = self.0.next_within(Duration::ZERO);
        let event = event.or_else(|| waits.then(|| py.detach(|| self.0.next_within(SLICE)))?)?;
        Some((event.kind.name(), event.json, PyBytes::new(py, &event.bytes)))
    }

    /// Whether the input is still read; or `None` if there is no room yet.
    fn write(&self, py: Python<'_>, bytes: &[u8], waits: bool) -> Option<bool> {
        let written = match self.0.write_within(bytes, Duration::ZERO) {
            Written::Later if waits => py.detach(|| self.0.write_within(bytes, SLICE)),
            written => written,
        };
        (written != Written::Later).then_some(written == Written::Taken)
    }

    fn close_input(&self) {
        self.0.close_input();
    }

    fn cancel(&self) {
        self.0.cancel();
    }

    /// Rings with `token` once a write would not wait, or else once there is an event.
    fn watch(&self, doorbell: &Doorbell, token: u64, for_room: bool) -> Watch {
        let (operation, ring) = (self.0.clone(), doorbell.ringer(token));
        Watch(self.0.spawn(async move {
            if for_room {
                operation.writable().await
            } else {
                operation.readable().await
            }
            drop(operation);
            ring();
        }))
    }
}

#[pyfunction]
fn set_packaged_runtime(folder: PathBuf) {
    cloche_ffi::set_packaged_runtime(folder);
}

#[pymodule]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("VERSION", cloche_ffi::VERSION)?;
    module.add_function(wrap_pyfunction!(set_packaged_runtime, module)?)?;
    module.add_class::<Operation>()?;
    module.add_class::<Doorbell>()?;
    module.add_class::<Watch>()
}
