//! Settings of a link that lose traffic and that a port cannot mend, for the operator to hear of.

use super::devices::Device;
use super::ethtool::{self, JOINING, TAG_STRIPPING};
use super::interface::Interface;
use serde::Serialize;
use std::io;

/// The features that join UDP datagrams, which a service takes only one by one.
const JOINING_DATAGRAMS: [&str; 2] = ["rx-gro-list", "rx-udp-gro-forwarding"];
const MAX_PACKET: u32 = 65_536;

#[derive(Clone, PartialEq, Serialize)]
pub struct Hazard {
    pub link: String,
    pub problem: String,
    pub fix: String,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    Packet,
    Xdp,
    Netmap,
}

/// One way of using a link.
struct Survey<'a> {
    device: &'a Device,
    all: &'a [Device],
    kind: Kind,
    has_uplink: bool,
    /// Whether a port is open, and so has turned off all the offloads that it could.
    is_open: bool,
    found: Vec<Hazard>,
}

impl Survey<'_> {
    fn add(&mut self, problem: impl Into<String>, fix: impl Into<String>) {
        let link = self.device.name.clone();
        self.found.push(Hazard { link, problem: problem.into(), fix: fix.into() });
    }

    /// Those of these features that are on. With `port_turns_off`, only those that stay on.
    fn active(&self, card: &Device, names: &[&str], port_turns_off: bool) -> Vec<String> {
        let will_go = port_turns_off && !self.is_open && card.index == self.device.index;
        let features = ethtool::features(&card.name).unwrap_or_default().into_iter();
        features
            .filter(|it| it.is_on && names.contains(&it.name.as_str()) && (it.is_fixed || !will_go))
            .map(|it| it.name)
            .collect()
    }

    fn check_device(&mut self) {
        let device = self.device;
        if !device.is_up {
            self.add("it is down, so nothing arrives", "Bring it up with `ip link set`.");
        }
        if let Some(master) = self.all.iter().find(|it| device.master == Some(it.index)) {
            let master = &master.name;
            self.add(
                format!("it is a member of {master}, which may take or forward the same frames"),
                format!("Use {master} itself, or take the link out of it."),
            );
        }
        let has_own_frames_only = ["macvlan", "macvtap", "ipvlan", "ipvtap", "bridge"];
        if self.has_uplink && has_own_frames_only.contains(&device.kind.as_str()) {
            self.add(
                format!(
                    "with --uplink, a {} may not be sent the frames for other stations",
                    device.kind
                ),
                "Use a card, a bond, a VLAN or a veth.",
            );
        }
        if self.kind == Kind::Xdp && hands_xdp_to_members(device, self.all) {
            self.add(XDP_ON_MEMBERS, "Leave xdp: out of the name.");
        } else if self.kind != Kind::Packet && !matches!(device.kind.as_str(), "" | "tun") {
            self.add(
                "xdp: and netmap: take a frame for untagged if its VLAN tag was left to a virtual \
                 link's offload",
                "For tagged clients use AF_PACKET, or turn `txvlan` off on a veth's peer.",
            );
        } else if self.kind != Kind::Packet
            && !self.active(device, &[TAG_STRIPPING], true).is_empty()
        {
            self.add(
                "rxvlan cannot be turned off, so xdp: and netmap: take tagged frames for untagged",
                "For tagged clients use AF_PACKET.",
            );
        }
    }

    fn check_card(&mut self, card: &Device) {
        let name = &card.name;
        let turn_off = |features: &[String]| {
            format!("Run `ethtool -K {name} {} off`.", features.join(" off "))
        };
        // Promiscuous mode, which --uplink sets, lifts the filter.
        let lets_all_in = self.has_uplink || card.is_promiscuous;
        if !lets_all_in && !self.active(card, &["rx-vlan-filter"], false).is_empty() {
            self.add(
                format!(
                    "rx-vlan-filter on {name} hides a service's clients on any VLAN that the host \
                     has no interface for"
                ),
                format!("For tagged clients, run `ip link set {name} promisc on`."),
            );
        }
        let must_keep_apart = self.has_uplink || self.kind == Kind::Netmap;
        let joining = self.active(card, &JOINING, must_keep_apart);
        if must_keep_apart && !joining.is_empty() {
            let lost = match self.kind {
                Kind::Netmap => "netmap: cannot take",
                _ => "--uplink cannot split again if they are in a tunnel",
            };
            self.add(format!("{name} joins packets, which {lost}"), turn_off(&joining));
        }
        if joining.is_empty() {
            return;
        }
        let joining_datagrams = self.active(card, &JOINING_DATAGRAMS, false);
        if !must_keep_apart && !joining_datagrams.is_empty() {
            self.add(
                format!("{name} joins UDP datagrams, which a service then drops as too_large"),
                turn_off(&joining_datagrams),
            );
        }
        if card.gro_max_size > MAX_PACKET {
            self.add(
                format!("{name} joins packets into ones of over 64 KiB, which are dropped"),
                format!(
                    "Set its gro_max_size and gro_ipv4_max_size to {MAX_PACKET} with `ip link`."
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

/// The kernel drops what an XDP program on one device redirects to a socket on another.
fn hands_xdp_to_members(device: &Device, all: &[Device]) -> bool {
    let has_virtual_function = || {
        device.lower(all).next().is_some()
            && ethtool::driver(&device.name).is_some_and(|driver| driver == "hv_netvsc")
    };
    device.kind == "bond" || has_virtual_function()
}

/// If the links cannot be listed, `of_open` says so.
pub(super) fn refuses_xdp(interface: &Interface) -> bool {
    let all = Device::all().unwrap_or_default();
    all.iter().any(|it| it.index == interface.index && hands_xdp_to_members(it, &all))
}

/// Those of a link on which a port has just been opened.
pub(super) fn of_open(interface: &Interface, kind: Kind, has_uplink: bool) -> Vec<Hazard> {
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
    let survey =
        |device| Survey { device, all: &all, kind, has_uplink, is_open: true, found: Vec::new() };
    all.iter().find(|it| it.index == interface.index).map(survey).map_or(Vec::new(), Survey::run)
}

/// Those of every link, whether it is to serve with or without an uplink, or by XDP.
pub fn of_all_links() -> io::Result<Vec<Hazard>> {
    let (all, mut found) = (Device::all()?, Vec::new());
    for device in &all {
        for (kind, has_uplink) in [(Kind::Packet, false), (Kind::Packet, true), (Kind::Xdp, false)]
        {
            let survey =
                Survey { device, all: &all, kind, has_uplink, is_open: false, found: Vec::new() };
            for hazard in survey.run() {
                if !found.contains(&hazard) {
                    found.push(hazard);
                }
            }
        }
    }
    Ok(found)
}
