//! Ports and gateways, which turn the network's traffic into messages and back; the lookup that
//! steers them; and the flow table.

mod backend;
mod batch;
mod connection;
mod cow_map;
mod flow;
mod gateway;
mod gather;
mod index;
pub mod lookup;
mod packet_gateway;
pub mod plugin;
pub mod port;
mod socket_gateway;
pub mod stream;
pub mod tap;
pub mod wire;

pub use backend::{Backend, Ticket, source_of};
pub use connection::{Connection, Payload};
pub use cow_map::CowMap;
pub use flow::{Flow, FlowKey, FlowTable, Flows};
pub use gateway::{Arrival, Claim, Claims, Dropped, Gateway, Part, Reset, Route, Sent, Sink};
pub use index::Index;
pub use packet_gateway::PacketGateway;
pub use socket_gateway::{Listener, MAX_LISTENERS, SocketGateway};
