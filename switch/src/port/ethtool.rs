//! A link's offloads, ring size and driver, through the requests that `ethtool` makes.

use super::syscalls::interface_ioctl;
use std::io;

const GET_DRIVER: u32 = 0x03;
const GET_RINGS: u32 = 0x10;
const GET_STRINGS: u32 = 0x1b;
const GET_FEATURES: u32 = 0x3a;
const SET_FEATURES: u32 = 0x3b;
const FEATURE_NAMES: u32 = 4;
const NAME_BYTES: usize = 32;

/// The features that join received packets into longer ones, by the kernel's names for them.
pub(super) const JOINING: [&str; 3] = ["rx-gro", "rx-gro-hw", "rx-lro"];
/// The feature that takes a frame's outer VLAN tag out of its bytes.
pub(super) const TAG_STRIPPING: &str = "rx-vlan-hw-parse";

/// Sends the words of `start`, and returns the answer, for which the kernel gets `words` of room.
fn request(link: &str, start: &[u32], words: usize) -> io::Result<Vec<u32>> {
    let mut buffer = start.to_vec();
    buffer.resize(words, 0);
    interface_ioctl(link, libc::SIOCETHTOOL, &mut buffer)?;
    Ok(buffer)
}

fn text(words: &[u32]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(words);
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

pub(super) struct Feature {
    pub name: String,
    pub is_on: bool,
    pub is_fixed: bool,
}

/// In the kernel's order, which gives each feature its bit.
pub(super) fn features(link: &str) -> io::Result<Vec<Feature>> {
    // A block describes 32 features in four words: changeable, wanted, active and never changed.
    let blocks = request(link, &[GET_FEATURES, 0], 2)?[1];
    let states = request(link, &[GET_FEATURES, blocks], 2 + 4 * blocks as usize)?;
    let room = 3 + 32 * blocks as usize * NAME_BYTES / 4;
    let names = request(link, &[GET_STRINGS, FEATURE_NAMES], room)?;
    let feature = |(index, name): (usize, &[u32])| {
        let bit = |word: usize| states[2 + index / 32 * 4 + word] >> (index % 32) & 1 != 0;
        Feature { name: text(name), is_on: bit(2), is_fixed: !bit(0) }
    };
    Ok(names[3..].chunks(NAME_BYTES / 4).enumerate().map(feature).collect())
}

/// Leaves a fixed feature as it is.
pub(super) fn turn_off(link: &str, names: &[&str]) -> io::Result<()> {
    let features = features(link)?;
    let mut words = vec![SET_FEATURES, (features.len() / 32) as u32];
    for block in features.chunks(32) {
        let chosen = block.iter().enumerate().filter(|(_, it)| names.contains(&it.name.as_str()));
        // Which features to change, and their new values.
        words.extend([chosen.map(|(bit, _)| 1 << bit).sum(), 0]);
    }
    request(link, &words, words.len()).map(drop)
}

/// How many buffers the driver keeps in each receive ring. Most virtual links have no such ring.
pub(super) fn receive_ring_size(link: &str) -> Option<u32> {
    Some(request(link, &[GET_RINGS], 9).ok()?[5])
}

pub(super) fn driver(link: &str) -> Option<String> {
    Some(text(&request(link, &[GET_DRIVER], 49).ok()?[1..9]))
}
