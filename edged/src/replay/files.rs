//! Reads the packets of a pcap or pcapng file, and writes frames to a pcap file.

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
/// Of the output. It is the most that tcpdump and Wireshark read.
const SNAP_LENGTH: u32 = 1 << 18;
/// Twice the longest run of segments that Linux makes.
pub(super) const MAX_PACKET: usize = 1 << 20;

/// A packet as the file has it.
pub(super) struct Record {
    /// From 1, as Wireshark numbers them.
    pub number: usize,
    pub wall_ns: u64,
    pub link: DataLink,
    pub bytes: Vec<u8>,
    /// How many more bytes the packet had, past the snap length.
    pub missing: usize,
    /// The index of a pcapng file's interface.
    pub interface: u32,
    /// Where it came in, if `edgectl capture` noted that.
    pub port: Option<usize>,
}

enum Format {
    Pcap { reader: PcapReader<BufReader<File>>, bytes_parsed: u64 },
    PcapNg(PcapNgReader<BufReader<File>>),
}

enum Next {
    /// With its time, if it has one, and its length on the wire.
    Packet(Record, Option<Duration>, u32),
    /// What a host sent, in a file from `edgectl capture`. A replay makes it anew.
    OwnOutput,
    OtherBlock,
    End,
    CutOff,
}

fn record(link: DataLink, bytes: &[u8], interface: u32) -> Record {
    let bytes = bytes.to_vec();
    Record { number: 0, wall_ns: 0, link, bytes, missing: 0, interface, port: None }
}

/// Takes the fields as they are, since writers disagree with their own snap length.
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
    // The high bits say whether frames end with their check sequence.
    let link = DataLink::from(u32::from(header.datalink) & 0xffff);
    let time = Duration::from_secs(packet.ts_sec.into()) + fraction;
    Ok(Next::Packet(record(link, &packet.data, 0), Some(time), packet.orig_len))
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
    let on = |interface: u32, bytes: &[u8]| {
        let described = state.interfaces().get(interface as usize);
        anyhow::Ok(record(
            described.context("its interface is not described")?.linktype,
            bytes,
            interface,
        ))
    };
    Ok(match block.try_into_block(state)? {
        Block::EnhancedPacket(it) => {
            let application = SectionHeaderOption::UserApplication(APPLICATION.into());
            let is_own = state.section().options.contains(&application);
            let went = |way| is_own && it.options.contains(&EnhancedPacketOption::Flags(way));
            if went(OUTBOUND) {
                return Ok(Next::OwnOutput);
            }
            let port = went(INBOUND).then_some(it.interface_id.min(1) as usize);
            let record = Record { port, ..on(it.interface_id, &it.data)? };
            Next::Packet(record, Some(it.timestamp), it.original_len)
        }
        Block::Packet(it) => {
            Next::Packet(on(it.interface_id.into(), &it.data)?, Some(it.timestamp), it.original_len)
        }
        Block::SimplePacket(it) => Next::Packet(on(0, &it.data)?, None, it.original_len),
        _ => Next::OtherBlock,
    })
}

pub(super) struct Input {
    format: Format,
    /// 0 for a pipe.
    size: u64,
    /// The number and the time of the last packet.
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
                Next::Packet(record, time, length) => {
                    if let Some(time) = time {
                        let is_in_range = time.as_secs() < u64::from(u32::MAX) - 60;
                        ensure!(is_in_range, "its time is after the year 2105");
                        self.wall_ns = time.as_nanos() as u64;
                    }
                    self.number += 1;
                    let missing = (length as usize).saturating_sub(record.bytes.len());
                    let (number, wall_ns) = (self.number, self.wall_ns);
                    return Ok(Some(Record { number, wall_ns, missing, ..record }));
                }
                Next::OwnOutput => self.number += 1,
                Next::OtherBlock => {}
                Next::End => return Ok(None),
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
}

pub(crate) struct Output(PcapWriter<BufWriter<File>>);

impl Output {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let header = PcapHeader {
            snaplen: SNAP_LENGTH,
            ts_resolution: PcapTsResolution::MicroSecond,
            endianness: Endianness::native(),
            ..PcapHeader::default()
        };
        Ok(Self(PcapWriter::with_header(BufWriter::new(File::create(path)?), header)?))
    }

    /// Leaves out the last `missing` bytes, as a snap length does.
    pub(crate) fn write(&mut self, wall_ns: u64, frame: &[u8], missing: usize) -> Result<()> {
        let kept = &frame[..frame.len().saturating_sub(missing).min(SNAP_LENGTH as usize)];
        let packet = PcapPacket::new(Duration::from_nanos(wall_ns), frame.len() as u32, kept)?;
        self.0.write_packet(&packet).map(drop).context("cannot write the output")
    }

    pub(crate) fn finish(self) -> Result<()> {
        self.0.into_inner().flush().context("cannot write the output")
    }
}
