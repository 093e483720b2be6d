//! The network side of a worker: it turns traffic into messages for instances, and back.
//!
//! A [`Gateway`] receives a message, from a [`port`] (a worker's access to a network interface) in
//! packet mode or from a [`Listener`] in socket mode, and describes it in an [`Arrival`]. The
//! [`lookup`] then chooses its chain and client, by the chains' rules or by a [`plugin`]. That
//! chain's [`FlowTable`] maps the message to an instance, and remembers the [`Route`] for replies.
//!
//! [`stream`] holds the host's TCP sockets to clients and backends, [`wire`] parses and builds
//! headers, and [`tap`] copies traffic for a capture.

mod activity;
mod arrival;
mod backend;
mod claim;
mod client_key;
mod connection;
mod cow_map;
mod dropped;
pub mod failover;
mod flow_key;
mod flow_table;
mod gateway;
mod index;
mod listener;
pub mod lookup;
mod packet_gateway;
pub mod plugin;
pub mod port;
pub mod proxy_protocol;
mod receive_batch;
mod route;
mod send_batch;
mod socket_gateway;
pub mod stream;
pub mod tap;
pub mod wire;

pub use activity::{Activity, Speaker};
pub use arrival::{Arrival, Reset};
pub use backend::{Backend, Ticket, source_of};
pub use claim::{Claim, Claims};
pub use connection::{Connection, Incoming, Payload};
pub use cow_map::CowMap;
pub use dropped::Dropped;
pub use flow_key::FlowKey;
pub use flow_table::{Flow, FlowTable, Flows, Handshake, SavedFlow};
pub use gateway::{Gateway, Part, Sent, Sink};
pub use index::Index;
pub use listener::{Listener, ListeningSockets};
pub use packet_gateway::{DhcpRequest, DhcpRequests, PacketGateway, Progress};
pub use route::Route;
pub use socket_gateway::{MAX_LISTENERS, SocketGateway};
