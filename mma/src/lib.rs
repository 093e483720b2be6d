//! The memory movement accelerator (MMA): the host's trusted code that copies messages between
//! rings.
//!
//! No two sandboxes share writable memory. Each has an inbox ring and an outbox ring that it shares
//! only with the host.
//!
//! - `abi` is the layout that host and guest agree on.
//! - `ring` is one ring, whose other end may be hostile.
//! - `engine` checks each message in a sandbox's outbox, and routes it.
//! - `pipe` carries a call between instances of two chains, and `doorbell` tells their workers of it.
//! - `descriptors` is the list of open files that one daemon gives its successor.

pub mod abi;
mod descriptors;
mod doorbell;
mod engine;
pub mod pipe;
mod ring;

pub use descriptors::Descriptors;
pub use doorbell::Doorbell;
pub use engine::{ClockShift, Emptied, Mailbox};
pub use ring::{Consumer, Corrupt, Full, Message, Producer, Ring, channel};
