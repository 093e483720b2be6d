//! What a replay tells its user of the packets that it skipped, or did not take as they were.

use pcap_file::DataLink;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Note {
    LinkType(u32),
    NoEtherType,
    HeadersCut,
    ServiceDataCut,
    TooLong,
    CutOff,
    DataCut,
    Offloaded,
    Split,
    WrongChecksum,
    Repeated,
}

impl Note {
    fn explanation(self) -> String {
        match self {
            Self::LinkType(number) => {
                let link = DataLink::from(number);
                return format!(
                    "skipped: the link type is {link:?}, not Ethernet, raw IP, loopback or Linux's `any`"
                );
            }
            Self::NoEtherType => "skipped: not of a protocol that Ethernet carries by number",
            Self::HeadersCut => "skipped: the snap length cut the headers; capture with `-s 0`",
            Self::ServiceDataCut => {
                "skipped: the snap length cut the data for a service; capture with `-s 0`"
            }
            Self::TooLong => "skipped: too long for IP, and not a run of TCP segments to be split",
            Self::CutOff => "left out: the file ends in the middle of a record",
            Self::DataCut => {
                "cut short by the snap length: stages saw zeros in place of the missing data"
            }
            Self::Offloaded => "checksums or lengths that were left to the hardware were filled in",
            Self::Split => "several TCP segments in one, as offloads make them, were split",
            Self::WrongChecksum => {
                "a wrong checksum that no offload explains was kept: a wrong IPv4 header is \
                 dropped, and so is wrong TCP or UDP for a service"
            }
            Self::Repeated => {
                "seen again on another interface, and replayed again; capture on one interface"
            }
        }
        .into()
    }
}

struct Tally {
    packets: usize,
    /// The number of the first of them.
    first: usize,
}

#[derive(Default)]
pub(super) struct Notes(BTreeMap<Note, Tally>);

fn text(note: Note, &Tally { packets, first }: &Tally) -> String {
    match packets {
        1 => format!("packet {first}: {}", note.explanation()),
        _ => format!("packet {first} and {} more: {}", packets - 1, note.explanation()),
    }
}

impl Notes {
    pub(super) fn add(&mut self, note: Note, packet: usize) {
        self.0.entry(note).or_insert(Tally { packets: 0, first: packet }).packets += 1;
    }

    pub(super) fn to_json(&self) -> Value {
        let entry = |(&note, tally): (&Note, &Tally)| {
            let kind = <&str>::from(note);
            json!({"kind": kind, "packets": tally.packets, "first": tally.first, "text": text(note, tally)})
        };
        self.0.iter().map(entry).collect()
    }
}

impl fmt::Display for Notes {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        self.0.iter().try_for_each(|(&note, tally)| writeln!(to, "{}", text(note, tally)))
    }
}
