//! A key: which of a chain's instances, and which store, a call is for.

use super::{PARTITIONS, Partition};
use bytemuck::{Pod, Zeroable};
use mma::abi;
use ring::digest::{Context, SHA256};
use std::fmt;
use switch::lookup::ClientKey;

/// How many of a session's hexadecimal digits a log or a list shows.
pub const SHOWN_DIGITS: usize = 16;

/// Each kind is a namespace: keys of different kinds are never equal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::FromRepr)]
#[repr(u8)]
pub enum KeyKind {
    /// Public: any caller may give any name.
    Name = abi::KEY_NAME,
    /// The hash of a cookie's secret, in hexadecimal.
    Session = abi::KEY_SESSION,
    /// Reached only by a cookie that the tenant has had bound to the account.
    Account = abi::KEY_ACCOUNT,
}

/// Plain data, so that it can cross a ring. The bytes after its text are zero.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, Hash, Pod, Zeroable)]
pub struct Key {
    kind: u32,
    len: u32,
    text: [u8; abi::MAX_KEY],
}

/// A call's key, and until when the call keeps that key's store from expiring.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
pub struct KeyUse {
    pub key: Key,
    /// For a session, when its cookie expires, in seconds since 1970. For any other key it is 0, and
    /// the chain's `expire_after` applies.
    pub expires_s: u64,
}

impl Key {
    /// Returns `None` unless `text` is 1 to `abi::MAX_KEY` bytes of UTF-8 without control characters.
    /// Keys are compared byte by byte.
    pub fn new(kind: KeyKind, text: &[u8]) -> Option<Self> {
        let mut key = Self { kind: kind as u32, len: text.len() as u32, ..Self::zeroed() };
        key.text.get_mut(..text.len())?.copy_from_slice(text);
        let text = str::from_utf8(text).ok()?;
        (!text.is_empty() && !text.contains(char::is_control)).then_some(key)
    }

    pub fn kind(&self) -> KeyKind {
        KeyKind::from_repr(self.kind as u8).unwrap_or(KeyKind::Name)
    }

    pub fn text(&self) -> &str {
        let bytes = self.text.get(..self.len as usize).unwrap_or_default();
        str::from_utf8(bytes).unwrap_or_default()
    }

    /// The SHA-256 of the kind and the text.
    pub fn digest(&self) -> [u8; 32] {
        let mut context = Context::new(&SHA256);
        context.update(&[self.kind as u8]);
        context.update(self.text().as_bytes());
        bytemuck::pod_read_unaligned(context.finish().as_ref())
    }

    /// The partition that the key is in, in a host pool.
    pub fn partition(&self) -> Partition {
        Self::partition_of(&self.client_key())
    }

    /// The same from the key's `client_key`, which spares hashing the key again.
    pub fn partition_of(client: &ClientKey) -> Partition {
        client.first_byte() % PARTITIONS as Partition
    }

    /// What the instance tables know the key's instance by.
    pub fn client_key(&self) -> ClientKey {
        ClientKey::of_key(&self.digest())
    }
}

/// The key as logs and lists show it: `lobby`, `account:alice`, or `session:` and the start of the
/// hash. A name that has a colon is shown after `name:`.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let text = self.text();
        match self.kind() {
            KeyKind::Name if text.contains(':') => write!(f, "name:{text}"),
            KeyKind::Name => f.write_str(text),
            KeyKind::Session => write!(f, "session:{text:.SHOWN_DIGITS$}"),
            KeyKind::Account => write!(f, "account:{text}"),
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_short_plain_text() {
        let longest = "é".repeat(abi::MAX_KEY / 2);
        for text in ["a", "../../etc/passwd", "a b", "%00", "'; DROP TABLE keys; --", &longest] {
            assert_eq!(Key::new(KeyKind::Name, text.as_bytes()).unwrap().text(), text);
        }
        let too_long = longest + "a";
        for bytes in [&b""[..], b"a\0", b"a\n", b"\x7f", b"\xc2\x85", b"\xff", too_long.as_bytes()]
        {
            assert_eq!(Key::new(KeyKind::Name, bytes), None);
        }
    }

    #[test]
    fn kinds_are_separate_namespaces() {
        let [name, session, account] = [KeyKind::Name, KeyKind::Session, KeyKind::Account]
            .map(|kind| Key::new(kind, b"0123456789abcdef0123").unwrap());
        assert_ne!(name.client_key(), session.client_key());
        assert_ne!(name.client_key(), account.client_key());
        assert_ne!(session.client_key(), account.client_key());
        assert_eq!(session.to_string(), "session:0123456789abcdef");
    }
}
