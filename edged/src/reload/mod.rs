//! Hands a running host over to a new daemon.

pub(crate) mod carried;
