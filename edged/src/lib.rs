//! The edgectl host daemon: workers that join the gateway, the pool and the MMA.

pub mod allocations;
pub mod bundle;
mod capture;
pub mod chain;
mod control;
mod counters;
mod crew;
mod gateways;
mod handoff;
pub mod host;
pub mod instance;
pub mod lines;
mod log;
pub mod manifest;
pub mod replay;
mod resolver;
mod service;
pub mod steering;
mod tallies;
mod worker;

pub use log::printable;
pub use worker::Offline;
