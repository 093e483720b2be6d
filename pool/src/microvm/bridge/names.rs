//! Answers a booted guest's DNS queries from the bundle's `/etc/hosts`. No query leaves the bridge.
//!
//! The file itself is not enough: Unikraft's ELF loader may replace it, and a tenant's own image
//! does not have it.

use smoltcp::wire::{DnsFlags, DnsPacket, DnsQueryType, DnsQuestion, DnsRcode};
use std::collections::HashMap;
use std::net::Ipv4Addr;

pub(super) const DNS_PORT: u16 = 53;
const HEADER_SIZE: usize = 12;
/// An answer up to its address: a pointer to the question's name, type A, class IN, a lifetime of
/// an hour, and the length of an address.
const ANSWER_START: [u8; 12] = [0xc0, HEADER_SIZE as u8, 0, 1, 0, 1, 0, 0, 0x0e, 0x10, 0, 4];

/// By lower-case name, encoded as in a query.
pub(super) struct Names(HashMap<Vec<u8>, Ipv4Addr>);

impl Names {
    pub(super) fn new(hosts: &str) -> Self {
        let mut names = HashMap::new();
        for line in hosts.to_ascii_lowercase().lines() {
            let mut words = line.split_whitespace();
            let Some(Ok(address)) = words.next().map(str::parse) else { continue };
            for name in words {
                let mut encoded = Vec::new();
                for label in name.trim_end_matches('.').split('.').chain([""]) {
                    encoded.push(label.len() as u8);
                    encoded.extend(label.bytes());
                }
                names.entry(encoded).or_insert(address);
            }
        }
        Self(names)
    }

    /// Returns `None` for a malformed query.
    pub(super) fn answer(&self, query: &[u8]) -> Option<Vec<u8>> {
        let (_, question) = DnsQuestion::parse(query.get(HEADER_SIZE..)?).ok()?;
        let known = self.0.get(&question.name.to_ascii_lowercase());
        let address = known.filter(|_| question.type_ == DnsQueryType::A);

        let mut reply = vec![0; HEADER_SIZE];
        let mut header = DnsPacket::new_unchecked(&mut reply);
        header.set_transaction_id(DnsPacket::new_unchecked(query).transaction_id());
        header.set_flags(
            DnsFlags::RESPONSE | DnsFlags::RECURSION_DESIRED | DnsFlags::RECURSION_AVAILABLE,
        );
        header.set_question_count(1);
        header.set_answer_record_count(address.is_some().into());
        if known.is_none() {
            // The response code is the low bits of the flags. smoltcp has no setter for it.
            reply[3] |= u8::from(DnsRcode::NXDomain);
        }
        reply.extend(&query[HEADER_SIZE..][..question.buffer_len()]);
        if let Some(address) = address {
            reply.extend(ANSWER_START);
            reply.extend(address.octets());
        }
        Some(reply)
    }
}
