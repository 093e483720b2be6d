//! Seals objects with AES-256-GCM. Each has a key of its own, which HKDF derives from the pool's key
//! and a random salt, so no count of objects wears a key out. The object's name is authenticated
//! too, so an object does not open under another name.

use crate::keys;
use anyhow::{Context, Result, anyhow, ensure};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, MAX_TAG_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Prk, Salt};

const MAGIC: [u8; 4] = *b"EdgO";
/// The version of the seal, and of the heads and logs inside it.
const VERSION: u32 = 1;
const SALT_SIZE: usize = 32;
const HEADER_SIZE: usize = MAGIC.len() + size_of::<u32>() + SALT_SIZE;
pub(super) const OVERHEAD: usize = HEADER_SIZE + MAX_TAG_LEN;

pub(super) struct Sealer(Prk);

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

impl Sealer {
    pub(super) fn new(key: &[u8]) -> Self {
        Self(Salt::new(HKDF_SHA256, b"edgectl object").extract(key))
    }

    fn key(&self, header: &[u8]) -> Result<LessSafeKey> {
        let info = [header];
        let key = self.0.expand(&info, &AES_256_GCM).or(Err(anyhow!("cannot derive a key")))?;
        Ok(LessSafeKey::new(UnboundKey::from(key)))
    }

    pub(super) fn seal(&self, name: &str, bytes: &[u8]) -> Result<Vec<u8>> {
        let mut sealed = Vec::new();
        sealed.try_reserve_exact(bytes.len() + OVERHEAD)?;
        sealed.extend(MAGIC);
        sealed.extend(VERSION.to_le_bytes());
        sealed.extend(keys::random::<SALT_SIZE>()?);
        sealed.extend_from_slice(bytes);
        let (header, body) = sealed.split_at_mut(HEADER_SIZE);
        let tag = self.key(header)?.seal_in_place_separate_tag(nonce(), Aad::from(name), body);
        sealed.extend_from_slice(tag.ok().context("cannot seal an object")?.as_ref());
        Ok(sealed)
    }

    pub(super) fn open(&self, name: &str, mut sealed: Vec<u8>) -> Result<Vec<u8>> {
        let version = sealed.strip_prefix(&MAGIC).and_then(|rest| rest.first_chunk());
        let version = u32::from_le_bytes(*version.context("it is damaged, or is not edgectl's")?);
        ensure!(
            version <= VERSION,
            "its format is version {version}, and this edgectl reads up to {VERSION}.\nUpgrade edgectl."
        );
        let key = self.key(sealed.get(..HEADER_SIZE).context("it is cut short")?)?;
        let opened = key.open_within(nonce(), Aad::from(name), &mut sealed, HEADER_SIZE..);
        let problem = "it is damaged, was made under another name, or is another host pool's";
        let len = opened.ok().context(problem)?.len();
        sealed.truncate(len);
        Ok(sealed)
    }
}
