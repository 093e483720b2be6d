//! An open-loop load generator: it sends each request when it is due, whatever has come back, and
//! times the reply from that moment. So a server that stalls cannot hide the delay.
//!
//! A `Plan` says what to send. `Load` paces the requests, over one of the two kinds of `Clients`,
//! and fills in `Statistics`. It is a program apart from the daemon, so that the daemon holds no
//! client's code.

mod clients;
pub mod multi_source;
mod pace;
mod plan;
mod reply;
mod sockets;
mod statistics;
mod tls;

pub use pace::Load;
pub use plan::Plan;
pub use statistics::Statistics;
