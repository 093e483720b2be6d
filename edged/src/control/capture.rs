//! Streams what the taps copy to whoever asked, as pcapng.

use crate::control::http::Request;
use anyhow::{Context, Result};
use pcap_file::pcapng::PcapNgWriter;
use pcap_file::pcapng::blocks::enhanced_packet::{EnhancedPacketBlock, EnhancedPacketOption};
use pcap_file::pcapng::blocks::interface_description::{
    InterfaceDescriptionBlock, InterfaceDescriptionOption, InterfaceTsResolution,
};
use pcap_file::pcapng::blocks::interface_statistics::{
    InterfaceStatisticsBlock, InterfaceStatisticsOption,
};
use pcap_file::pcapng::blocks::section_header::{SectionHeaderBlock, SectionHeaderOption};
use pcap_file::{DataLink, Endianness};
use std::collections::HashMap;
use std::io::{BufWriter, Write};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::time::{Duration, Instant, SystemTime};
use switch::tap::{Point, Record, Taps};
use switch::wire::{self, ethernet};
use switch::{FlowKey, Route};

pub(crate) const APPLICATION: &str = "edgectl";
/// Of a packet's flags.
pub(crate) const INBOUND: u32 = 1;
pub(crate) const OUTBOUND: u32 = 2;
/// What fits an IP packet with made-up headers.
const MAX_PAYLOAD: usize = 65_000;
const MAX_STREAMS: usize = 1 << 20;

pub(crate) struct Wish {
    /// A chain, and the group before which to look. Without them, the ports.
    pub edge: Option<(usize, usize)>,
    pub count: Option<u64>,
}

impl Wish {
    fn point(&self) -> Point {
        self.edge.map_or(Point::PORTS, |(chain, group)| Point::edge(chain, group))
    }
}

/// The taps, until the capture is over.
type Hold = Arc<Mutex<Option<Arc<Taps>>>>;

/// It goes on until this is dropped, the reader leaves or the count is reached.
pub(crate) struct Capture(Hold);

impl Drop for Capture {
    fn drop(&mut self) {
        self.0
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .take()
            .inspect(|taps| taps.watch(Point::NONE));
    }
}

impl Capture {
    /// Returns None if it has answered the request with an error instead.
    pub(crate) fn start(
        wish: Wish,
        taps: Arc<Taps>,
        ports: Vec<String>,
        request: Request,
    ) -> Option<Self> {
        taps.collect();
        taps.watch(wish.point());
        let hold: Hold = Arc::new(Mutex::new(Some(taps)));
        let (own, other) = (Self(hold.clone()), Self(hold));
        let names = if wish.edge.is_some() { vec!["chain".into()] } else { ports };
        let (sender, receiver) = mpsc::channel();
        let spawned = std::thread::Builder::new()
            .name("capture".into())
            .spawn(move || own.stream(&wish, names, receiver.recv()?));
        match spawned {
            Ok(_) => sender.send(request).ok().map(|()| other),
            Err(error) => {
                request.respond(Err(error).context("cannot start a thread for the capture"));
                None
            }
        }
    }

    fn stream(&self, wish: &Wish, names: Vec<String>, request: Request) -> Result<()> {
        let stream = request.into_stream();
        // The reader may be a pager, which stops for as long as its user likes.
        stream.set_write_timeout(None)?;
        let mut out = BufWriter::with_capacity(1 << 16, stream);
        out.write_all(b"HTTP/1.0 200 OK\r\n\r\n")?;
        let options = vec![SectionHeaderOption::UserApplication(APPLICATION.into())];
        let mut out = PcapNgWriter::with_section_header(
            out,
            SectionHeaderBlock { options, endianness: Endianness::native(), ..Default::default() },
        )?;
        for name in names {
            let options = vec![
                InterfaceDescriptionOption::IfName(name.into()),
                InterfaceDescriptionOption::IfTsResol(InterfaceTsResolution::NANO),
            ];
            out.write_pcapng_block(InterfaceDescriptionBlock {
                linktype: DataLink::ETHERNET,
                snaplen: 1 << 17,
                options,
            })?;
        }
        let (mut left, mut lost, mut streams) = (wish.count.unwrap_or(u64::MAX), 0, HashMap::new());
        let mut reported: Option<Instant> = None;
        while left > 0 {
            let collected = self
                .0
                .lock()
                .unwrap_or_else(PoisonError::into_inner)
                .as_ref()
                .map(|taps| taps.collect());
            let Some((records, newly_lost)) = collected else { break };
            for (record, bytes) in records.into_iter().filter(|(it, _)| it.point == wish.point()) {
                for frame in frames(&record, bytes, &mut streams).into_iter().take(left as usize) {
                    let way =
                        if record.port == u32::from(record.direction) { INBOUND } else { OUTBOUND };
                    out.write_pcapng_block(EnhancedPacketBlock {
                        interface_id: record.port,
                        timestamp: Duration::from_nanos(record.wall_ns),
                        original_len: frame.len() as u32,
                        data: frame.into(),
                        options: wish
                            .edge
                            .is_none()
                            .then_some(EnhancedPacketOption::Flags(way))
                            .into_iter()
                            .collect(),
                    })?;
                    left -= 1;
                }
            }
            lost += newly_lost;
            // This also finds out, when there is no traffic, that the reader has left.
            if newly_lost > 0 || reported.is_none_or(|then| then.elapsed().as_secs() > 0) {
                let (timestamp, options) = (
                    SystemTime::UNIX_EPOCH.elapsed()?,
                    vec![InterfaceStatisticsOption::IsbOsDrop(lost)],
                );
                out.write_pcapng_block(InterfaceStatisticsBlock {
                    interface_id: 0,
                    timestamp,
                    options,
                })?;
                reported = Some(Instant::now());
            }
            out.get_mut().flush()?;
            std::thread::sleep(Duration::from_millis(5));
        }
        // A block of no length marks the end.
        out.get_mut().write_all(&[0; 8])?;
        Ok(out.get_mut().flush()?)
    }
}

/// A bare payload gets made-up headers, with numbers that let a reader put a stream together.
fn frames(
    record: &Record,
    bytes: Vec<u8>,
    streams: &mut HashMap<FlowKey, [u32; 2]>,
) -> Vec<Vec<u8>> {
    let &Record { key, direction, is_payload, .. } = record;
    if is_payload == 0 {
        return vec![bytes];
    }
    if streams.len() == MAX_STREAMS {
        streams.clear();
    }
    let (numbers, way) = (streams.entry(key).or_insert([1; 2]), usize::from(direction));
    let link =
        ethernet::header(&Route::default(), direction, ethernet::kind_of(key.client_address()));
    let frame = |part: &[u8]| {
        let headers = wire::describe(&key, direction, [numbers[way], numbers[way ^ 1]], part);
        numbers[way] = numbers[way].wrapping_add(part.len() as u32);
        [&link[..], &headers, part].concat()
    };
    bytes.chunks(MAX_PAYLOAD).chain(bytes.is_empty().then_some(&[][..])).map(frame).collect()
}
