//! Everything that changes a running host or reports on it. None of it runs on a worker.

pub(crate) mod capture;
pub(crate) mod claims;
pub(crate) mod http;
pub(crate) mod listeners;
pub(crate) mod loader;
pub(crate) mod mode;
pub(crate) mod registry;
pub(crate) mod requests;
pub(crate) mod resolver;
pub(crate) mod status;
pub mod steering;
pub(crate) mod threads;
