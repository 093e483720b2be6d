//! The host-guest layout. `libs/runtime/abi.h` defines and explains it.

use bytemuck::{Pod, Zeroable};

include!(concat!(env!("OUT_DIR"), "/abi.rs"));

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
pub struct Header {
    pub kind: u8,
    pub event: u8,
    pub direction: u8,
    pub more: u8,
    pub conn: u32,
    pub len: u32,
}

impl Header {
    /// A header that points away from the client. Pushing it fills in the length.
    pub fn new(event: u8, conn: u32) -> Self {
        Self { event, conn, ..Self::default() }
    }

    pub fn is_backend(&self) -> bool {
        self.conn as usize & BACKEND != 0
    }
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Peer {
    pub address: [u8; 16],
    pub local_address: [u8; 16],
    pub port: u16,
    pub local_port: u16,
    pub mtu: u16,
    pub ip_version: u8,
    pub protocol: u8,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Init {
    pub heap_size: u32,
    pub skip: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Count {
    pub peer: Peer,
    pub messages: u64,
    pub bytes: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Clock {
    pub now_ns: u64,
    pub wall_ns: u64,
    pub ns_per_tick: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Link {
    pub kind: u32,
    pub first_slot: u32,
    pub inbox_head: u32,
    pub inbox_tail: u32,
    pub outbox_head: u32,
    pub outbox_tail: u32,
    pub stage: u32,
    pub unused: u32,
    pub clock: Clock,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Ask {
    pub key: u64,
    pub value: u64,
    pub ticket: u64,
    pub verdict: u32,
    pub id_count: u32,
    pub ids: [u64; LEDGER_IDS],
}

const _: () = {
    assert!(size_of::<Ask>() == ASK_SIZE);
    assert!(size_of::<Link>() == LINK_SIZE);
    assert!(size_of::<Header>() == HEADER_SIZE);
    assert!(size_of::<Peer>() == PEER_SIZE);
    assert!(size_of::<Count>() == COUNT_SIZE);
    assert!(size_of::<Init>() == INIT_SIZE);
    assert!(size_of::<Clock>() == CLOCK_SIZE);
    assert!(INBOX + RING_SLOTS * SLOT <= OUTBOX && OUTBOX + RING_SLOTS * SLOT <= FAULT_STACK);
};
