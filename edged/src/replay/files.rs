//! A replay's two files. `Input` reads the packets of a pcap or pcapng file, and `Output` writes
//! frames to a pcap file.

use super::sides::Side;
use crate::control::capture::{APPLICATION, INBOUND, OUTBOUND};
use anyhow::{Context, Result, bail, ensure};
use pcap_file::pcap::{
    PcapHeader, PcapPacket, PcapReadError, PcapReader, PcapTsResolution, PcapWriter,
};
use pcap_file::pcapng::blocks::{
    ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK,
    enhanced_packet::EnhancedPacketOption, section_header::SectionHeaderOption,
};
use pcap_file::pcapng::{Block, PcapNgReadError, PcapNgReader};
use pcap_file::{DataLink, Endianness};
use std::fs::File;
use std::io::{BufRead, BufReader, BufWriter, ErrorKind, Write};
use std::path::Path;
use std::time::Duration;

const PCAPNG_MAGIC: [u8; 4] = [0x0a, 0x0d, 0x0d, 0x0a];
/// The sizes of a pcap file's header, and of the header before each of its packets.
const PCAP_HEADER: u64 = 24;
const PCAP_RECORD_HEADER: u64 = 16;
/// The output's snap length. It is the most that tcpdump and Wireshark read.
const SNAP_LENGTH: u32 = 1 << 18;
/// The longest packet that a replay takes. It is twice the longest run of segments that Linux
/// makes.
pub(super) const MAX_PACKET: usize = 1 << 20;
/// The bits of a pcap header's link type that are the type. The rest say whether frames end with
/// their check sequence.
const LINK_TYPE_MASK: u32 = 0xffff;
/// The output has 32 bits for a time's seconds. This leaves room for timers after the last packet.
const MAX_SECONDS: u64 = u32::MAX as u64 - 60;

/// A packet as the file has it.
pub(super) struct Record {
    /// The packet's position in the file, from 1, as in Wireshark.
    pub number: usize,
    /// Since the Unix epoch.
    pub wall_ns: u64,
    pub link: DataLink,
    pub bytes: Vec<u8>,
    /// How many more bytes the packet had, past the snap length.
    pub missing: usize,
    /// The index of a pcapng file's interface.
    pub interface: u32,
    /// The side from which the packet came in, if the file is from `edgectl capture`.
    pub port: Option<Side>,
}

enum Format {
    Pcap { reader: PcapReader<BufReader<File>>, bytes_parsed: u64 },
    PcapNg(PcapNgReader<BufReader<File>>),
}

/// A packet as either format gives it, before `Input` numbers it.
struct RawPacket {
    link: DataLink,
    bytes: Vec<u8>,
    /// The packet's length on the wire.
    original_len: u32,
    /// Since the Unix epoch. A pcapng simple packet block has none, and takes the previous
    /// packet's.
    time: Option<Duration>,
    interface: u32,
    port: Option<Side>,
}

/// What comes next in a file.
enum Next {
    Packet(RawPacket),
    /// A frame that a host sent, in a file from `edgectl capture`. It is left out, since the replay
    /// makes that frame again.
    OwnOutput,
    /// A pcapng block that holds no packet.
    OtherBlock,
    End,
    /// The file ends in the middle of a record.
    CutOff,
}

/// Reads a raw record, whose fields are not validated, because some programs write packets that are
/// longer than their file's snap length.
fn next_of_pcap(reader: &mut PcapReader<BufReader<File>>, bytes_parsed: &mut u64) -> Result<Next> {
    let header = reader.header();
    let packet = match reader.next_raw_packet() {
        None => return Ok(Next::End),
        Some(Err(PcapReadError::Io(error))) if error.kind() == ErrorKind::UnexpectedEof => {
            return Ok(Next::CutOff);
        }
        Some(packet) => packet?,
    };
    *bytes_parsed += PCAP_RECORD_HEADER + u64::from(packet.incl_len);
    let fraction = match header.ts_resolution {
        PcapTsResolution::MicroSecond => Duration::from_micros(packet.ts_frac.into()),
        PcapTsResolution::NanoSecond => Duration::from_nanos(packet.ts_frac.into()),
    };
    let link = DataLink::from(u32::from(header.datalink) & LINK_TYPE_MASK);
    let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
    Ok(Next::Packet(RawPacket {
        link,
        bytes: packet.data.to_vec(),
        original_len: packet.orig_len,
        time: Some(time),
        interface: 0,
        port: None,
    }))
}

fn next_of_pcapng(reader: &mut PcapNgReader<BufReader<File>>) -> Result<Next> {
    let (block, state) = match reader.next_raw_block() {
        None => return Ok(Next::End),
        Some(Err(PcapNgReadError::Io(error))) if error.kind() == ErrorKind::UnexpectedEof => {
            return Ok(Next::CutOff);
        }
        Some(block) => block?,
    };
    if ![ENHANCED_PACKET_BLOCK, PACKET_BLOCK, SIMPLE_PACKET_BLOCK].contains(&block.type_) {
        return Ok(Next::OtherBlock);
    }
    let raw_packet = |interface: u32, bytes: &[u8], original_len: u32, time: Option<Duration>| {
        let description = state.interfaces().get(interface as usize);
        let link = description.context("its interface is not described")?.linktype;
        anyhow::Ok(RawPacket {
            link,
            bytes: bytes.to_vec(),
            original_len,
            time,
            interface,
            port: None,
        })
    };
    let packet = match block.try_into_block(state)? {
        Block::EnhancedPacket(block) => {
            // Only edgectl's own captures are known to have the clients' link as interface 0, and
            // the uplink as interface 1.
            let application = SectionHeaderOption::UserApplication(APPLICATION.into());
            let is_own_capture = state.section().options.contains(&application);
            let has_flags = |flags| block.options.contains(&EnhancedPacketOption::Flags(flags));
            if is_own_capture && has_flags(OUTBOUND) {
                return Ok(Next::OwnOutput);
            }
            let interface = block.interface_id;
            let mut packet =
                raw_packet(interface, &block.data, block.original_len, Some(block.timestamp))?;
            if is_own_capture && has_flags(INBOUND) {
                packet.port = Some(if interface == 0 { Side::Clients } else { Side::Uplink });
            }
            packet
        }
        Block::Packet(block) => raw_packet(
            block.interface_id.into(),
            &block.data,
            block.original_len,
            Some(block.timestamp),
        )?,
        Block::SimplePacket(block) => raw_packet(0, &block.data, block.original_len, None)?,
        _ => return Ok(Next::OtherBlock),
    };
    Ok(Next::Packet(packet))
}

/// A capture file that is being read.
pub(super) struct Input {
    format: Format,
    /// The file's size in bytes, or 0 for a pipe.
    size: u64,
    /// The number and the time of the latest packet that was read.
    number: usize,
    wall_ns: u64,
    /// The number that the next packet would have had, if the file ended in the middle of a record.
    pub cut_off_at: Option<usize>,
}

impl Input {
    pub(super) fn open(path: &Path) -> Result<Self> {
        let mut file = BufReader::new(File::open(path)?);
        let size = file.get_ref().metadata()?.len();
        let start = file.fill_buf()?;
        ensure!(
            !start.is_empty(),
            "it is empty, and so not a pcap or pcapng file; `tcpdump -U` writes each packet at once"
        );
        let format = if start.starts_with(&PCAPNG_MAGIC) {
            Format::PcapNg(PcapNgReader::new(file).context("its pcapng header is damaged")?)
        } else {
            let reader = PcapReader::new(file).ok().context(
                "it is not a pcap or pcapng file; unpack it if it is compressed, or convert it with `editcap`",
            )?;
            Format::Pcap { reader, bytes_parsed: PCAP_HEADER }
        };
        Ok(Self { format, size, number: 0, wall_ns: 0, cut_off_at: None })
    }

    /// Returns `None` at the end of the file.
    pub(super) fn next_record(&mut self) -> Result<Option<Record>> {
        self.read().with_context(|| format!("packet {}", self.number + 1))
    }

    fn read(&mut self) -> Result<Option<Record>> {
        loop {
            let (next, bytes_parsed) = match &mut self.format {
                Format::Pcap { reader, bytes_parsed } => {
                    (next_of_pcap(reader, bytes_parsed)?, *bytes_parsed)
                }
                Format::PcapNg(reader) => (next_of_pcapng(reader)?, reader.bytes_parsed()),
            };
            match next {
                Next::Packet(packet) => return self.make_record(packet).map(Some),
                Next::OwnOutput => self.number += 1,
                Next::OtherBlock => {}
                Next::End => return Ok(None),
                // More is left than any packet could take, so the file does not simply stop short.
                Next::CutOff if self.size.saturating_sub(bytes_parsed) > MAX_PACKET as u64 => {
                    bail!("its length is impossible, so the file is damaged at byte {bytes_parsed}")
                }
                Next::CutOff => {
                    self.cut_off_at = Some(self.number + 1);
                    return Ok(None);
                }
            }
        }
    }

    fn make_record(&mut self, packet: RawPacket) -> Result<Record> {
        let RawPacket { link, bytes, original_len, time, interface, port } = packet;
        if let Some(time) = time {
            ensure!(time.as_secs() < MAX_SECONDS, "its time is after the year 2105");
            self.wall_ns = time.as_nanos() as u64;
        }
        self.number += 1;
        let missing = (original_len as usize).saturating_sub(bytes.len());
        Ok(Record {
            number: self.number,
            wall_ns: self.wall_ns,
            link,
            bytes,
            missing,
            interface,
            port,
        })
    }
}

/// A pcap file of Ethernet frames that is being written.
pub(super) struct Output(PcapWriter<BufWriter<File>>);

impl Output {
    pub(super) fn create(path: &Path) -> Result<Self> {
        let header = PcapHeader {
            snaplen: SNAP_LENGTH,
            ts_resolution: PcapTsResolution::MicroSecond,
            endianness: Endianness::native(),
            ..PcapHeader::default()
        };
        Ok(Self(PcapWriter::with_header(BufWriter::new(File::create(path)?), header)?))
    }

    /// Writes a frame without its last `missing` bytes, as if a snap length had cut it.
    pub(super) fn write(&mut self, wall_ns: u64, frame: &[u8], missing: usize) -> Result<()> {
        let kept = &frame[..frame.len().saturating_sub(missing).min(SNAP_LENGTH as usize)];
        let packet = PcapPacket::new(Duration::from_nanos(wall_ns), frame.len() as u32, kept)?;
        self.0.write_packet(&packet).context("cannot write the output")?;
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        self.0.into_inner().flush().context("cannot write the output")
    }
}
