//! The interface between a Rust stage and edgectl.
//!
//! A stage is a type that implements [`Stage`], and is declared with [`stage!`]:
//!
//! ```
//! use fwp::{Message, Stage};
//!
//! struct Counter {
//!     seen: u64,
//! }
//!
//! impl Stage for Counter {
//!     fn init() -> fwp::Result<Self> {
//!         Ok(Self { seen: 0 })
//!     }
//!
//!     fn on_message(&mut self, message: Message) -> fwp::Result {
//!         self.seen += 1;
//!         message.reply(format!("{}\n", self.seen))?;
//!         Ok(())
//!     }
//! }
//!
//! fwp::stage!(Counter);
//! ```
//!
//! Each client gets its own instance, which starts from the value that [`Stage::init`] returned.
//!
//! The standard library works, except for what needs an operating system: threads, sockets, files
//! and processes. `println!` and `eprintln!` write to `edgectl logs`. A panic crashes the instance,
//! and the log gets its message and a backtrace.
//!
//! `cargo test` can run a stage's own functions. The calls of this crate work only in an instance,
//! and panic anywhere else. edgectl's build sets `cfg(edgectl)`.

mod calls;
mod connection;
#[doc(hidden)]
pub mod dispatch;
mod error;
mod fetch;
#[doc(hidden)]
pub mod generated;
mod http;
mod instance;
mod message;
mod stage;
pub mod storage;
mod sys;
mod websocket;

pub use calls::{Answer, Call, CallError, CallErrorKind};
pub use connection::{Connection, Peer};
pub use error::{ConnectionError, Result};
pub use fetch::{Fetch, FetchId, Response};
pub use http::Request;
pub use instance::{Key, cancel_timer, exit, fill_random, key, on_idle, set_timer, setting};
pub use message::{Direction, Kind, MAX_LEN, Message};
pub use stage::Stage;
pub use websocket::WebSocketMessage;
