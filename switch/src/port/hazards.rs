//! Finds hazards: settings of a link that lose traffic, and that a port (a worker's access to the
//! link) cannot put right itself. The operator is shown each with its fix, when a port is opened
//! and by `edgectl doctor`.

use super::devices::Device;
use super::ethtool::{self, COALESCING, Feature, TAG_STRIPPING};
use super::interface::Interface;
use serde::Serialize;
use std::io;

/// The features that join UDP datagrams, which a service takes only one by one.
const DATAGRAM_COALESCING: [&str; 2] = ["rx-gro-list", "rx-udp-gro-forwarding"];
/// A port drops a joined packet that is longer than this.
const MAX_GRO_SIZE: u32 = 65_536;

#[derive(Clone, PartialEq, Serialize)]
pub struct Hazard {
    pub link: String,
    pub problem: String,
    pub fix: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum PortKind {
    Packet,
    Xdp,
    Netmap,
}

/// Collects the hazards of using one link in one way.
struct Survey<'a> {
    device: &'a Device,
    /// All the devices, among which are the cards under `device`.
    all: &'a [Device],
    kind: PortKind,
    has_uplink: bool,
    /// Whether the port is open, and so has already turned off all the offloads that it could.
    is_open: bool,
    found: Vec<Hazard>,
}

/// The names of the card's features that are on, among `names`, and for which `keep` is true.
fn features_on_where(
    card: &Device,
    names: &[&str],
    keep: impl Fn(&Feature) -> bool,
) -> Vec<String> {
    let features = ethtool::features(&card.name).unwrap_or_default().into_iter();
    features
        .filter(|feature| feature.is_on && names.contains(&feature.name.as_str()) && keep(feature))
        .map(|feature| feature.name)
        .collect()
}

/// Which of these features are on.
fn features_on(card: &Device, names: &[&str]) -> Vec<String> {
    features_on_where(card, names, |_| true)
}

impl Survey<'_> {
    fn add(&mut self, problem: impl Into<String>, fix: impl Into<String>) {
        let link = self.device.name.clone();
        self.found.push(Hazard { link, problem: problem.into(), fix: fix.into() });
    }

    /// For features that a port turns off as it opens: which of them will still be on once the port
    /// is open. A port can change only its own device, and not a feature that is fixed.
    fn still_on(&self, card: &Device, names: &[&str]) -> Vec<String> {
        let port_will_try = !self.is_open && card.index == self.device.index;
        features_on_where(card, names, |feature| feature.is_fixed || !port_will_try)
    }

    /// Checks the device that the port is on.
    fn check_device(&mut self) {
        let device = self.device;
        if !device.is_up {
            self.add("it is down, so nothing arrives", "Bring it up with `ip link set`.");
        }
        if let Some(master) = self.all.iter().find(|other| device.master == Some(other.index)) {
            let master = &master.name;
            self.add(
                format!("it is a member of {master}, which may take or forward the same frames"),
                format!("Use {master} itself, or take the link out of it."),
            );
        }
        let kinds_with_own_frames_only = ["macvlan", "macvtap", "ipvlan", "ipvtap", "bridge"];
        if self.has_uplink && kinds_with_own_frames_only.contains(&device.kind.as_str()) {
            self.add(
                format!(
                    "with --uplink, a {} may not be sent the frames for other stations",
                    device.kind
                ),
                "Use a card, a bond, a VLAN or a veth.",
            );
        }
        if self.kind == PortKind::Xdp && hands_xdp_to_members(device, self.all) {
            self.add(XDP_ON_MEMBERS, "Leave xdp: out of the name.");
        } else if self.kind != PortKind::Packet && !matches!(device.kind.as_str(), "" | "tun") {
            self.add(
                "xdp: and netmap: take a frame for untagged if its VLAN tag was left to a virtual \
                 link's offload",
                "For tagged clients use AF_PACKET, or turn `txvlan` off on a veth's peer.",
            );
        } else if self.kind != PortKind::Packet
            && !self.still_on(device, &[TAG_STRIPPING]).is_empty()
        {
            self.add(
                "rxvlan cannot be turned off, so xdp: and netmap: take tagged frames for untagged",
                "For tagged clients use AF_PACKET.",
            );
        }
    }

    /// Checks the receive offloads of a card: the device itself, or one at the bottom of its stack.
    fn check_card(&mut self, card: &Device) {
        let name = &card.name;
        let turn_off = |features: &[String]| {
            format!("Run `ethtool -K {name} {} off`.", features.join(" off "))
        };
        // Promiscuous mode, which --uplink sets, lifts the filter.
        let is_promiscuous = self.has_uplink || card.is_promiscuous;
        if !is_promiscuous && !features_on(card, &["rx-vlan-filter"]).is_empty() {
            self.add(
                format!(
                    "rx-vlan-filter on {name} hides a service's clients on any VLAN that the host \
                     has no interface for"
                ),
                format!("For tagged clients, run `ip link set {name} promisc on`."),
            );
        }
        let needs_separate_packets = self.has_uplink || self.kind == PortKind::Netmap;
        let coalescing = if needs_separate_packets {
            self.still_on(card, &COALESCING)
        } else {
            features_on(card, &COALESCING)
        };
        if needs_separate_packets && !coalescing.is_empty() {
            let lost = match self.kind {
                PortKind::Netmap => "netmap: cannot take",
                _ => "--uplink cannot split again if they are in a tunnel",
            };
            self.add(format!("{name} joins packets, which {lost}"), turn_off(&coalescing));
        }
        if coalescing.is_empty() {
            return;
        }
        let datagram_coalescing = features_on(card, &DATAGRAM_COALESCING);
        if !needs_separate_packets && !datagram_coalescing.is_empty() {
            self.add(
                format!("{name} joins UDP datagrams, which a service then drops as too_large"),
                turn_off(&datagram_coalescing),
            );
        }
        if card.gro_max_size > MAX_GRO_SIZE {
            self.add(
                format!("{name} joins packets into ones of over 64 KiB, which are dropped"),
                format!(
                    "Set its gro_max_size and gro_ipv4_max_size to {MAX_GRO_SIZE} with `ip link`."
                ),
            );
        }
    }

    fn run(mut self) -> Vec<Hazard> {
        self.check_device();
        for card in self.device.cards(self.all) {
            self.check_card(card);
        }
        self.found
    }
}

pub(super) const XDP_ON_MEMBERS: &str =
    "xdp: would lose its traffic, since the filter runs on its members and the sockets do not";

/// Whether the device runs an XDP program on its member devices, as a bond does, or a Hyper-V card
/// with a virtual function. The kernel drops what a program on one device redirects to a socket on
/// another.
fn hands_xdp_to_members(device: &Device, all: &[Device]) -> bool {
    let has_virtual_function = || {
        device.lower(all).next().is_some()
            && ethtool::driver(&device.name).is_some_and(|driver| driver == "hv_netvsc")
    };
    device.kind == "bond" || has_virtual_function()
}

/// Whether `xdp:` must be refused on this interface. It is false if the devices cannot be listed,
/// which `of_open_port` then reports.
pub(super) fn refuses_xdp(interface: &Interface) -> bool {
    let all = Device::all().unwrap_or_default();
    all.iter().any(|device| device.index == interface.index && hands_xdp_to_members(device, &all))
}

/// The hazards of a link on which a port has just been opened.
pub(super) fn of_open_port(interface: &Interface, kind: PortKind, has_uplink: bool) -> Vec<Hazard> {
    let all = match Device::all() {
        Ok(all) => all,
        Err(error) => {
            return vec![Hazard {
                link: interface.name.clone(),
                problem: format!("its settings could not be checked: {error}"),
                fix: "Allow edgectl AF_NETLINK sockets.".into(),
            }];
        }
    };
    let Some(device) = all.iter().find(|device| device.index == interface.index) else {
        return Vec::new();
    };
    Survey { device, all: &all, kind, has_uplink, is_open: true, found: Vec::new() }.run()
}

/// The hazards of every link, for three uses of each: AF_PACKET without an uplink, AF_PACKET with
/// one, and AF_XDP.
pub fn of_all_links() -> io::Result<Vec<Hazard>> {
    let all = Device::all()?;
    let mut found = Vec::new();
    for device in &all {
        let plain = || Survey {
            device,
            all: &all,
            kind: PortKind::Packet,
            has_uplink: false,
            is_open: false,
            found: Vec::new(),
        };
        let surveys = [
            plain(),
            Survey { has_uplink: true, ..plain() },
            Survey { kind: PortKind::Xdp, ..plain() },
        ];
        for hazard in surveys.into_iter().flat_map(Survey::run) {
            if !found.contains(&hazard) {
                found.push(hazard);
            }
        }
    }
    Ok(found)
}
