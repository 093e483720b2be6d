//! The memory movement accelerator: trusted code that copies messages between rings.

pub mod abi;
mod engine;
mod ring;

pub use engine::{Emptied, Mailbox};
pub use ring::{Consumer, Corrupt, Full, Message, Producer, Ring, channel};
