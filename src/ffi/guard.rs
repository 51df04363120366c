//! The one place where errors and panics become a return value and a message.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};

use super::observe::Call;
use crate::error::{Error, ErrorKind, Result};
use crate::log::{self, Level};

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

static FORKED: AtomicBool = AtomicBool::new(false);

/// Makes every call fail in a forked child, which has neither our threads nor a usable driver.
#[cfg(unix)]
pub(super) fn refuse_calls_after_fork() {
    extern "C" fn mark_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    static REGISTER: std::sync::Once = std::sync::Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(mark_child)) };
    });
}

pub(super) fn is_forked_child() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// Runs the body of the export `name`, and returns `failure` if it fails or panics.
pub(super) fn value_or<T>(name: &'static str, failure: T, body: impl FnOnce() -> Result<T>) -> T {
    if is_forked_child() {
        // Not logged: another thread may have held the log's lock at the fork.
        remember(&format!("{name}: this process was forked after init"));
        return failure;
    }
    let call = Call::begin(name);
    let result =
        catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| Err(describe(&*panic)));
    if let Some(call) = call {
        call.end(result.is_err());
    }
    result.unwrap_or_else(|error| {
        let message = format!("{name}: {error}");
        let level =
            if error.kind() == ErrorKind::InvalidInput { Level::Refusal } else { Level::Error };
        log::emit(level, &message);
        remember(&message);
        failure
    })
}

/// [`value_or`] for exports that return 1 or 0.
pub(super) fn status(name: &'static str, body: impl FnOnce() -> Result<()>) -> c_int {
    value_or(name, 0, || body().map(|()| 1))
}

/// [`status`] for the compute calls that `COLI_GPU_FAIL_AFTER` counts.
pub(super) fn compute(name: &'static str, body: impl FnOnce() -> Result<()>) -> c_int {
    status(name, || crate::settings::pass_fault_gate().and_then(|()| body()))
}

pub(super) fn last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

pub(super) fn c_string(text: &str) -> CString {
    CString::new(text.replace('\0', " ")).unwrap_or_default()
}

fn remember(message: &str) {
    // Thread-locals are already gone when an `atexit` handler calls us.
    let _ = LAST_ERROR.try_with(|last| last.replace(c_string(message)));
}

fn describe(panic: &(dyn Any + Send)) -> Error {
    let text = panic.downcast_ref::<String>().map(String::as_str);
    let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("unknown cause");
    Error::device(format!("internal error: {text}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_becomes_a_failure_with_its_text() {
        assert_eq!(status("probe", || panic!("boom {}", 7)), 0);
        LAST_ERROR
            .with_borrow(|last| assert_eq!(last.as_c_str(), c"probe: internal error: boom 7"));
    }
}
