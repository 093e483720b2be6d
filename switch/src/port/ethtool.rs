//! Reads a link's offloads, ring size and driver, and turns offloads off, with the `SIOCETHTOOL`
//! requests that `ethtool` makes. Every request and answer is an array of 32-bit words, the first
//! of which is the command.

use super::syscalls::interface_ioctl;
use std::io;
use std::ops::Range;

const ETHTOOL_GDRVINFO: u32 = 0x03;
const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GSTRINGS: u32 = 0x1b;
const ETHTOOL_GFEATURES: u32 = 0x3a;
const ETHTOOL_SFEATURES: u32 = 0x3b;

/// `ethtool_drvinfo`: its size in words, and the words that hold the driver's name.
const DRIVER_INFO_WORDS: usize = 49;
const DRIVER_NAME: Range<usize> = 1..9;

/// `ethtool_ringparam`: its size in words, and the word that holds `rx_pending`.
const RING_INFO_WORDS: usize = 9;
const RECEIVE_RING_SIZE_AT: usize = 5;

/// `ethtool_gstrings`: the command, a set of strings and their count, and then the strings.
const STRINGS_HEADER_WORDS: usize = 3;
const WORDS_PER_STRING: usize = 8;
/// The set of strings that names the features.
const ETH_SS_FEATURES: u32 = 4;

/// `ethtool_gfeatures`: the command and a count of blocks, and then the blocks. A block has four
/// words, each with a bit for each of its features: changeable, wanted, active and never changed.
const FEATURES_HEADER_WORDS: usize = 2;
const BLOCK_COUNT_AT: usize = 1;
const FEATURES_PER_BLOCK: usize = 32;
const WORDS_PER_BLOCK: usize = 4;
const CHANGEABLE_AT: usize = 0;
const ACTIVE_AT: usize = 2;

/// The features that join received packets into longer ones, by the kernel's names for them.
pub(super) const COALESCING: [&str; 3] = ["rx-gro", "rx-gro-hw", "rx-lro"];
/// The feature that takes a frame's outer VLAN tag out of its bytes.
pub(super) const TAG_STRIPPING: &str = "rx-vlan-hw-parse";

/// Makes a request that starts with the words of `start`, and returns its answer of `words` words.
fn request(link: &str, start: &[u32], words: usize) -> io::Result<Vec<u32>> {
    let mut buffer = start.to_vec();
    buffer.resize(words, 0);
    interface_ioctl(link, libc::SIOCETHTOOL, &mut buffer)?;
    Ok(buffer)
}

/// Reads a C string.
fn text(words: &[u32]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(words);
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

pub(super) struct Feature {
    pub name: String,
    pub is_on: bool,
    /// The feature cannot be turned on or off.
    pub is_fixed: bool,
}

/// Lists a link's features in the kernel's order, so that a feature's index gives its bit.
pub(super) fn features(link: &str) -> io::Result<Vec<Feature>> {
    let block_count =
        request(link, &[ETHTOOL_GFEATURES, 0], FEATURES_HEADER_WORDS)?[BLOCK_COUNT_AT];
    let state_words = FEATURES_HEADER_WORDS + block_count as usize * WORDS_PER_BLOCK;
    let states = request(link, &[ETHTOOL_GFEATURES, block_count], state_words)?;
    let name_words =
        STRINGS_HEADER_WORDS + block_count as usize * FEATURES_PER_BLOCK * WORDS_PER_STRING;
    let names = request(link, &[ETHTOOL_GSTRINGS, ETH_SS_FEATURES], name_words)?;

    let mut features = Vec::new();
    for (index, name) in names[STRINGS_HEADER_WORDS..].chunks(WORDS_PER_STRING).enumerate() {
        let block = &states[FEATURES_HEADER_WORDS + index / FEATURES_PER_BLOCK * WORDS_PER_BLOCK..];
        let bit = 1 << (index % FEATURES_PER_BLOCK);
        features.push(Feature {
            name: text(name),
            is_on: block[ACTIVE_AT] & bit != 0,
            is_fixed: block[CHANGEABLE_AT] & bit == 0,
        });
    }
    Ok(features)
}

/// Turns off the features with these names. A fixed feature stays as it is, and that is no error.
pub(super) fn turn_off(link: &str, names: &[&str]) -> io::Result<()> {
    let features = features(link)?;
    let mut words = vec![ETHTOOL_SFEATURES, (features.len() / FEATURES_PER_BLOCK) as u32];
    for block in features.chunks(FEATURES_PER_BLOCK) {
        let mut to_change = 0;
        for (bit, feature) in block.iter().enumerate() {
            if names.contains(&feature.name.as_str()) {
                to_change |= 1 << bit;
            }
        }
        let new_values = 0;
        words.extend([to_change, new_values]);
    }
    request(link, &words, words.len()).map(drop)
}

/// How many buffers the driver keeps in each receive ring. Most virtual links have no such ring.
pub(super) fn receive_ring_size(link: &str) -> Option<u32> {
    Some(request(link, &[ETHTOOL_GRINGPARAM], RING_INFO_WORDS).ok()?[RECEIVE_RING_SIZE_AT])
}

/// The name of the link's driver.
pub(super) fn driver(link: &str) -> Option<String> {
    Some(text(&request(link, &[ETHTOOL_GDRVINFO], DRIVER_INFO_WORDS).ok()?[DRIVER_NAME]))
}
