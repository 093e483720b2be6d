//! Binding a chain's port, with real sockets on loopback.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::process::Command;
use std::thread;
use switch::wire::{TCP, UDP};
use switch::{Claim, ListeningSockets};

/// An address that no other run of these tests has, so that its ports are free.
fn own_address() -> Ipv4Addr {
    let [_, high, middle, low] = std::process::id().to_be_bytes();
    Ipv4Addr::new(127, 64 | high, middle, low)
}

fn claim(protocol: u8, port: u16) -> Claim {
    Claim { address: own_address().into(), protocol, port }
}

#[test]
fn a_free_port_can_be_bound_while_processes_are_being_started() {
    let starter = thread::spawn(|| {
        for _ in 0..200 {
            Command::new(std::env::current_exe().unwrap()).arg("--list").output().unwrap();
        }
    });
    while !starter.is_finished() {
        for protocol in [UDP, TCP] {
            ListeningSockets::bind(claim(protocol, 7001), 1).unwrap();
        }
    }
    starter.join().unwrap();
}

#[test]
fn a_port_that_another_program_keeps_is_refused() {
    let _udp = UdpSocket::bind((own_address(), 7002)).unwrap();
    let _tcp = TcpListener::bind((own_address(), 7002)).unwrap();
    for protocol in [UDP, TCP] {
        let error = ListeningSockets::bind(claim(protocol, 7002), 2).err().unwrap();
        assert_eq!(error.kind(), ErrorKind::AddrInUse);
    }
}
