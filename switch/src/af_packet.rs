//! A port on any Ethernet interface, through a packet socket.

use crate::gather::Gather;
use crate::socket_gateway::SOCKET_BUFFER;
use crate::wire::{self, VLAN};
use crate::{Batch, Dropped, Frame, Port};
use nix::errno::Errno;
use nix::net::if_::if_nametoindex;
use socket2::{Domain, Socket, Type};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::{cell::RefCell, io};

/// Each frame comes after a `virtio_net_hdr`, which says what the sender left to the hardware.
const OFFLOAD_HEADER: usize = 10;
const NEEDS_CHECKSUM: u8 = 1;
const SEGMENTS_V4: u8 = 1;
const SEGMENTS_V6: u8 = 4;
const WITH_ECN: u8 = 0x80;

pub struct AfPacket {
    socket: Socket,
    mac: [u8; 6],
    mtu: usize,
    outgoing: RefCell<Gather>,
}

fn set_option<T>(socket: &Socket, option: i32, value: T) -> io::Result<()> {
    // SAFETY: the pointer and the size describe `value`.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_PACKET,
            option,
            (&raw const value).cast(),
            size_of::<T>() as u32,
        )
    };
    Ok(Errno::result(result).map(drop)?)
}

fn ask(
    socket: &Socket,
    interface: &str,
    request: libc::c_ulong,
) -> io::Result<libc::__c_anonymous_ifr_ifru> {
    // SAFETY: zero is valid for this C structure.
    let mut question: libc::ifreq = unsafe { std::mem::zeroed() };
    question.ifr_name.iter_mut().zip(interface.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: both requests that are used take an `ifreq`.
    Errno::result(unsafe { libc::ioctl(socket.as_raw_fd(), request as _, &mut question) })?;
    Ok(question.ifr_ifru)
}

impl AfPacket {
    /// One port for each worker. The kernel spreads flows among them.
    pub fn open(interface: &str, count: usize) -> io::Result<Vec<Self>> {
        let index = if_nametoindex(interface)? as i32;
        let mut fanout = (libc::PACKET_FANOUT_HASH | libc::PACKET_FANOUT_FLAG_UNIQUEID) << 16;
        let mut ports = Vec::new();
        for _ in 0..count {
            let port = Self::one(interface, index)?;
            if count > 1 {
                set_option(&port.socket, libc::PACKET_FANOUT, fanout)?;
                let (fd, mut size) = (port.socket.as_raw_fd(), size_of::<u32>() as u32);
                // SAFETY: the pointer and the size describe `fanout`.
                Errno::result(unsafe {
                    libc::getsockopt(
                        fd,
                        libc::SOL_PACKET,
                        libc::PACKET_FANOUT,
                        (&raw mut fanout).cast(),
                        &mut size,
                    )
                })?;
            }
            ports.push(port);
        }
        // Until it joined the others, each socket got its own copy of every frame.
        for port in &ports {
            while port.socket.recv(&mut [std::mem::MaybeUninit::uninit(); OFFLOAD_HEADER]).is_ok() {
            }
        }
        Ok(ports)
    }

    fn one(interface: &str, index: i32) -> io::Result<Self> {
        let socket = Socket::new(Domain::PACKET, Type::RAW.nonblocking(), None)?;
        // SAFETY: each request fills in the field that is read.
        let (hardware, mtu) = unsafe {
            (
                ask(&socket, interface, libc::SIOCGIFHWADDR)?.ifru_hwaddr,
                ask(&socket, interface, libc::SIOCGIFMTU)?.ifru_mtu,
            )
        };
        if hardware.sa_family != libc::ARPHRD_ETHER {
            return Err(io::Error::other("it is not an Ethernet interface"));
        }
        socket.set_recv_buffer_size(SOCKET_BUFFER)?;
        socket.set_send_buffer_size(SOCKET_BUFFER)?;
        set_option(&socket, libc::PACKET_VNET_HDR, 1)?;
        set_option(&socket, libc::PACKET_AUXDATA, 1)?;
        set_option(&socket, libc::PACKET_IGNORE_OUTGOING, 1)?;
        // Neighbour solicitations go to multicast addresses.
        let multicast = libc::packet_mreq {
            mr_ifindex: index,
            mr_type: libc::PACKET_MR_ALLMULTI as u16,
            mr_alen: 0,
            mr_address: [0; 8],
        };
        set_option(&socket, libc::PACKET_ADD_MEMBERSHIP, multicast)?;

        // SAFETY: zero is valid for this C structure.
        let mut address: libc::sockaddr_ll = unsafe { std::mem::zeroed() };
        address.sll_family = libc::AF_PACKET as u16;
        address.sll_protocol = (libc::ETH_P_ALL as u16).to_be();
        address.sll_ifindex = index;
        // SAFETY: the pointer and the size describe `address`.
        Errno::result(unsafe {
            libc::bind(
                socket.as_raw_fd(),
                (&raw const address).cast(),
                size_of_val(&address) as u32,
            )
        })?;
        Ok(Self {
            socket,
            mac: std::array::from_fn(|n| hardware.sa_data[n] as u8),
            mtu: mtu as usize,
            outgoing: RefCell::default(),
        })
    }
}

/// Fills in a checksum that a sender on this machine left to the hardware.
fn finish_checksum(frame: &mut [u8], start: usize, offset: usize) -> Option<()> {
    let checksum = wire::checksum(wire::sum(0, frame.get(start..)?));
    let checksum = if checksum == 0 { 0xffff } else { checksum };
    frame.get_mut(start + offset..start + offset + 2)?.copy_from_slice(&checksum.to_be_bytes());
    Some(())
}

impl Port for AfPacket {
    fn fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    fn mac(&self) -> [u8; 6] {
        self.mac
    }

    fn mtu(&self) -> usize {
        self.mtu
    }

    fn receive(&self, batch: &mut Batch, mut sink: impl FnMut(Frame)) {
        for received in batch.receive(self.socket.as_fd()) {
            // SAFETY: these are the structures that a packet socket gives.
            let (from, extra) = unsafe {
                (received.name::<libc::sockaddr_ll>(), received.control::<libc::tpacket_auxdata>())
            };
            let Some((offload, bytes)) = received.data.split_first_chunk_mut::<OFFLOAD_HEADER>()
            else {
                continue;
            };
            if from.sll_pkttype == libc::PACKET_OUTGOING {
                continue;
            }
            if offload[0] & NEEDS_CHECKSUM != 0 {
                let field = |at: usize| u16::from_ne_bytes([offload[at], offload[at + 1]]).into();
                finish_checksum(bytes, field(6), field(8));
            }
            let tag = extra.filter(|extra| extra.tp_status & libc::TP_STATUS_VLAN_VALID != 0).map(
                |extra| {
                    let kind = if extra.tp_vlan_tpid == 0 { VLAN } else { extra.tp_vlan_tpid };
                    (u32::from(kind) << 16 | u32::from(extra.tp_vlan_tci)).to_be_bytes()
                },
            );
            let several_in_one = !matches!(offload[1] & !WITH_ECN, 0 | SEGMENTS_V4 | SEGMENTS_V6);
            sink(Frame { bytes, tag, too_large: received.truncated || several_in_one });
        }
    }

    fn send(&self, parts: [&[u8]; 3]) -> Result<(), Dropped> {
        let parts = [&[0; OFFLOAD_HEADER], parts[0], parts[1], parts[2]];
        self.outgoing.borrow_mut().add(self.socket.as_fd(), &[], &[], &parts);
        Ok(())
    }

    fn flush(&self, failed: &mut dyn FnMut(Dropped)) {
        self.outgoing.borrow_mut().flush(failed);
    }
}
