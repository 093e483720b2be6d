//! Session tickets for TLS 1.3, and the part of its key schedule (RFC 8446, section 7.1) that needs
//! a ticket's pre-shared key (PSK). The PSK never comes out of a ticket: a guest that resumes gets
//! only the handshake secret, in which the PSK is mixed with that connection's key exchange.
//!
//! | Bytes | A ticket's fields |
//! | --- | --- |
//! | 1 | `FORMAT` |
//! | 4 | Its *epoch*: the hours since 1970, when it was sealed |
//! | 12 | A random nonce |
//! | 2 and 48 | Encrypted: the cipher suite, and the PSK with zeros after it |
//! | 16 | ChaCha20-Poly1305's tag, which also covers the server name |
//!
//! Each epoch has its own key, which is derived from the `TicketSecret`, the tenant, the chain and
//! its private keys. So hosts that have the same of those open each other's tickets without talking
//! to each other, and a new private key voids all tickets.

use super::{Answer, answer, fields};
use crate::services::call::Failure;
use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};
use mma::abi;
use ring::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use ring::rand::{SecureRandom, SystemRandom};
use ring::{digest, hmac};
use serde::Deserialize;
use std::sync::OnceLock;

const FORMAT: u8 = 1;
const EPOCH_SECONDS: u64 = 3600;
/// A ticket opens in its own epoch, and in this many more.
const LATER_EPOCHS: u32 = (abi::TICKET_LIFETIME as u64 / EPOCH_SECONDS) as u32;
const MAX_HASH: usize = 48;

/// The secret from which a chain's ticket keys are derived. The hosts of a host pool have the same.
#[derive(Clone, Deserialize, serde::Serialize)]
pub struct TicketSecret(#[serde(with = "hex")] pub(super) [u8; 32]);

impl TicketSecret {
    /// A random secret that lasts as long as the daemon, for a chain that is given none.
    pub fn of_process() -> Result<Self> {
        static SECRET: OnceLock<TicketSecret> = OnceLock::new();
        let random = ring::rand::generate(&SystemRandom::new()).ok().context("no random bytes")?;
        Ok(SECRET.get_or_init(|| Self(random.expose())).clone())
    }
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Ticket {
    format: u8,
    epoch: [u8; 4],
    nonce: [u8; aead::NONCE_LEN],
    session: Session,
    tag: [u8; aead::MAX_TAG_LEN],
}

const _: () = assert!(size_of::<Ticket>() == abi::TICKET_SIZE);

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Session {
    suite: [u8; 2],
    psk: [u8; MAX_HASH],
}

/// The HMAC of a cipher suite of TLS 1.3.
fn hmac_of(suite: &[u8]) -> Option<hmac::Algorithm> {
    match suite {
        [0x13, 0x01 | 0x03] => Some(hmac::HMAC_SHA256),
        [0x13, 0x02] => Some(hmac::HMAC_SHA384),
        _ => None,
    }
}

fn hash_len(algorithm: hmac::Algorithm) -> usize {
    algorithm.digest_algorithm().output_len()
}

/// HKDF-Expand-Label, for an output as long as the hash. That takes one round of HKDF, whose result
/// is returned as a key for the next step.
fn expand_label(secret: &hmac::Key, label: &[u8], context: &[u8]) -> hmac::Key {
    const PREFIX: &[u8] = b"tls13 ";
    const ROUND: u8 = 1;
    let algorithm = secret.algorithm();
    let mut mac = hmac::Context::with_key(secret);
    mac.update(&[0, hash_len(algorithm) as u8, (PREFIX.len() + label.len()) as u8]);
    for part in [PREFIX, label, &[context.len() as u8], context, &[ROUND]] {
        mac.update(part);
    }
    hmac::Key::new(algorithm, mac.sign().as_ref())
}

/// Collects all that a chain's ticket keys depend on.
pub(super) struct Builder(hmac::Context);

impl Builder {
    fn add(&mut self, part: &[u8]) {
        self.0.update(&(part.len() as u64).to_be_bytes());
        self.0.update(part);
    }

    pub(super) fn bind_to_key(&mut self, private_key: &[u8]) {
        self.add(private_key);
    }

    pub(super) fn finish(self) -> Tickets {
        Tickets { root: hmac::Key::new(hmac::HMAC_SHA256, self.0.sign().as_ref()) }
    }
}

/// Its methods each take a call's request, and the seconds since 1970.
pub(crate) struct Tickets {
    root: hmac::Key,
}

impl Tickets {
    pub(super) fn builder(secret: &TicketSecret, tenant: &str, chain: &str) -> Builder {
        let key = hmac::Key::new(hmac::HMAC_SHA256, &secret.0);
        let mut builder = Builder(hmac::Context::with_key(&key));
        builder.add(tenant.as_bytes());
        builder.add(chain.as_bytes());
        builder
    }

    fn key(&self, epoch: [u8; 4]) -> Result<LessSafeKey, Failure> {
        let key =
            UnboundKey::new(&aead::CHACHA20_POLY1305, hmac::sign(&self.root, &epoch).as_ref());
        key.map(LessSafeKey::new).or(Err(Failure::Failed))
    }

    /// Answers `CALL_SEAL_TICKET`.
    pub(crate) fn seal(&self, request: &[u8], now: u64) -> Result<Answer, Failure> {
        let [name, suite, psk] = fields(request)?;
        if hmac_of(suite).map(hash_len) != Some(psk.len()) {
            return Err(Failure::Refused);
        }
        let epoch = ((now / EPOCH_SECONDS) as u32).to_be_bytes();
        let mut ticket = Ticket { format: FORMAT, epoch, ..Ticket::zeroed() };
        SystemRandom::new().fill(&mut ticket.nonce).or(Err(Failure::Failed))?;
        ticket.session.suite.copy_from_slice(suite);
        ticket.session.psk[..psk.len()].copy_from_slice(psk);

        let nonce = Nonce::assume_unique_for_key(ticket.nonce);
        let contents = bytemuck::bytes_of_mut(&mut ticket.session);
        let tag = self.key(epoch)?.seal_in_place_separate_tag(nonce, Aad::from(name), contents);
        ticket.tag.copy_from_slice(tag.or(Err(Failure::Failed))?.as_ref());
        answer(bytemuck::bytes_of(&ticket))
    }

    fn open(&self, name: &[u8], ticket: &[u8], now: u64) -> Result<Session, Failure> {
        let Ticket { format, epoch, nonce, mut session, tag } =
            bytemuck::try_pod_read_unaligned(ticket).or(Err(Failure::Failed))?;
        // The next epoch is accepted too, since another host's clock may be ahead.
        let current = (now / EPOCH_SECONDS) as u32;
        let accepted = current.saturating_sub(LATER_EPOCHS)..=current.saturating_add(1);
        if format != FORMAT || !accepted.contains(&u32::from_be_bytes(epoch)) {
            return Err(Failure::Failed);
        }
        let nonce = Nonce::assume_unique_for_key(nonce);
        let contents = bytemuck::bytes_of_mut(&mut session);
        self.key(epoch)?
            .open_in_place_separate_tag(nonce, Aad::from(name), tag.into(), contents, 0..)
            .or(Err(Failure::Failed))?;
        Ok(session)
    }

    /// Answers `CALL_CHECK_TICKET`.
    pub(crate) fn check(&self, request: &[u8], now: u64) -> Result<Answer, Failure> {
        let [name, ticket] = fields(request)?;
        answer(&self.open(name, ticket, now)?.suite)
    }

    /// Answers `CALL_RESUME`.
    pub(crate) fn resume(&self, request: &[u8], now: u64) -> Result<Answer, Failure> {
        let [name, ticket, hello_hash, binder, shared_secret] = fields(request)?;
        // Zeros stand for no key exchange, with which every connection would have the same secret.
        let any_bits = shared_secret.iter().fold(0, |bits, byte| bits | byte);
        if !matches!(shared_secret.len(), 32 | 48) || any_bits == 0 {
            return Err(Failure::Refused);
        }
        let Session { suite, psk } = self.open(name, ticket, now)?;
        let algorithm = hmac_of(&suite).ok_or(Failure::Failed)?;
        let len = hash_len(algorithm);
        let no_messages = digest::digest(algorithm.digest_algorithm(), &[]);

        let no_salt = hmac::Key::new(algorithm, &[0; MAX_HASH][..len]);
        let early_secret = hmac::Key::new(algorithm, hmac::sign(&no_salt, &psk[..len]).as_ref());
        let binder_key = expand_label(&early_secret, b"res binder", no_messages.as_ref());
        let finished_key = expand_label(&binder_key, b"finished", &[]);
        hmac::verify(&finished_key, hello_hash, binder).or(Err(Failure::Failed))?;

        let salt = expand_label(&early_secret, b"derived", no_messages.as_ref());
        answer(hmac::sign(&salt, shared_secret).as_ref())
    }
}
