//! The edgectl host daemon: workers that join the gateway, the pool and the MMA.

pub mod allocations;
pub mod bundle;
pub mod chain;
mod control;
mod counters;
mod gateways;
mod handoff;
pub mod host;
pub mod instance;
pub mod lines;
mod log;
pub mod manifest;
mod resolver;
mod service;
mod worker;

pub use log::printable;
