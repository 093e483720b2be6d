//! What a replay tells its user about the packets that it skipped or altered. The report has these
//! notices under the key `notes`, one for each kind, however many packets it applies to.

use pcap_file::DataLink;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::fmt;

/// Something that happened to a packet. `explanation` says what each means. The report lists them
/// in this order, with each name in snake case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub(super) enum Notice {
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

impl Notice {
    fn explanation(self) -> String {
        let text = match self {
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
        };
        text.into()
    }
}

/// The packets to which one notice applies.
struct Occurrences {
    packets: usize,
    /// The number of the first such packet in the file.
    first: usize,
}

#[derive(Default)]
pub(super) struct Notices(BTreeMap<Notice, Occurrences>);

fn summary(notice: Notice, &Occurrences { packets, first }: &Occurrences) -> String {
    match packets {
        1 => format!("packet {first}: {}", notice.explanation()),
        _ => format!("packet {first} and {} more: {}", packets - 1, notice.explanation()),
    }
}

impl Notices {
    /// Records that the notice applies to the packet with this number.
    pub(super) fn add(&mut self, notice: Notice, packet: usize) {
        self.0.entry(notice).or_insert(Occurrences { packets: 0, first: packet }).packets += 1;
    }

    pub(super) fn to_json(&self) -> Value {
        let entry = |(&notice, occurrences): (&Notice, &Occurrences)| {
            let kind = <&str>::from(notice);
            json!({"kind": kind, "packets": occurrences.packets, "first": occurrences.first, "text": summary(notice, occurrences)})
        };
        self.0.iter().map(entry).collect()
    }
}

impl fmt::Display for Notices {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        for (&notice, occurrences) in &self.0 {
            writeln!(f, "{}", summary(notice, occurrences))?;
        }
        Ok(())
    }
}
