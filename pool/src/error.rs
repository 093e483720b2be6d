//! The error for a sandbox that the host could not make. A guest's own failure is a `Fault`.

use std::io;

/// An I/O error, and the step that it happened in.
#[derive(Debug, thiserror::Error)]
#[error("could not {step}: {cause}")]
pub struct Error {
    /// Completes "could not ...", as in "start a process".
    step: &'static str,
    cause: io::Error,
}

/// Adds the name of the step that failed to an error.
pub(crate) trait Step<T> {
    fn step(self, step: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Step<T> for Result<T, E> {
    fn step(self, step: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error { step, cause: cause.into() })
    }
}
