//! Gateways, which turn the network's traffic into messages and back, and the flow table.

mod af_packet;
mod backend;
mod batch;
mod flow;
mod gateway;
mod gather;
mod packet_gateway;
mod socket_gateway;
pub mod stream;
pub mod wire;

pub use af_packet::AfPacket;
pub use backend::Backend;
pub use batch::Batch;
pub use flow::{Flow, FlowKey, FlowTable, Flows};
pub use gateway::{Arrival, Claim, Dropped, Gateway, Reset, Route, Sink};
pub use packet_gateway::{Frame, PacketGateway, Port};
pub use socket_gateway::SocketGateway;
