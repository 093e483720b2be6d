//! Mints and verifies the cookies of one chain's sessions.
//!
//! A cookie is signed and holds all that the host needs, so the host keeps no table of sessions, and
//! any host with the chain's secret can verify it. It is these bytes, in hexadecimal:
//!
//! | Bytes | Field |
//! | --- | --- |
//! | 1 | The format's version, 1 |
//! | 1 | 1 once the cookie has come back from its client, and 0 before |
//! | 8 | When the session began, in seconds since 1970, most significant byte first |
//! | 8 | When this cookie expires, likewise |
//! | 16 | The session's random id. The session's key is the SHA-256 of this. |
//! | 0 to 256 | The account to which the session is bound, if any |
//! | 16 | The start of the HMAC-SHA-256 of all that |

use super::{Key, KeyKind, KeyUse, Logouts};
use arrayvec::ArrayVec;
use bytemuck::{Pod, Zeroable};
use mma::abi;
use ring::digest::{SHA256, digest};
use ring::hmac;
use std::hint::black_box;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const VERSION: u8 = 1;
const TAG_SIZE: usize = 16;
const MAX_SIZE: usize = size_of::<Fields>() + abi::MAX_KEY + TAG_SIZE;
const _: () = assert!(2 * MAX_SIZE <= abi::MAX_COOKIE);
/// A cookie is renewed once this fraction of its lifetime has passed.
const RENEWAL_DIVISOR: u64 = 32;

/// Random bytes that only one chain has, and that last as long as its stored data.
pub type SessionSecret = [u8; 32];

/// What all of a chain's versions share about its sessions.
pub struct SessionState {
    /// Restoring a backup replaces this while workers read it. A worker that sees parts of both
    /// secrets only mints a cookie that is not valid, or refuses one.
    secret: [AtomicU64; 4],
    pub logouts: Logouts,
}

impl SessionState {
    pub fn new(secret: &SessionSecret) -> Self {
        let secret = bytemuck::cast::<_, [u64; 4]>(*secret).map(AtomicU64::new);
        Self { secret, logouts: Logouts::default() }
    }

    pub fn set_secret(&self, secret: &SessionSecret) {
        for (word, new) in self.secret.iter().zip(bytemuck::cast::<_, [u64; 4]>(*secret)) {
            word.store(new, Relaxed);
        }
    }

    pub(super) fn secret(&self) -> SessionSecret {
        bytemuck::cast(self.secret.each_ref().map(|word| word.load(Relaxed)))
    }

    fn signing_key(&self) -> hmac::Key {
        hmac::Key::new(hmac::HMAC_SHA256, &self.secret())
    }
}

/// A cookie's value.
pub type Cookie = ArrayVec<u8, { abi::MAX_COOKIE }>;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Fields {
    version: u8,
    has_come_back: u8,
    began_s: [u8; 8],
    expires_s: [u8; 8],
    id: [u8; 16],
}

/// In seconds.
#[derive(Clone, Copy)]
pub struct Lifetimes {
    /// How long a session outlasts its last request.
    pub session_s: u64,
    /// How long a session lasts if its cookie never comes back.
    pub new_session_s: u64,
}

/// The session that a request belongs to.
pub struct Resumed {
    pub key_use: KeyUse,
    /// The session has just been made, since the request had no valid cookie.
    pub is_new: bool,
    /// The cookie that the client is to keep in place of its own, if that has to change.
    pub cookie: Option<Cookie>,
}

pub struct Sessions {
    state: Arc<SessionState>,
    pub lifetimes: Lifetimes,
}

impl Sessions {
    pub fn new(state: Arc<SessionState>, lifetimes: Lifetimes) -> Self {
        Self { state, lifetimes }
    }

    /// Finds the session of a request with this cookie. If the cookie is missing, has expired or was
    /// not minted here, begins a session whose id is from `random_id`.
    pub fn resume(
        &self,
        cookie: &[u8],
        now_s: u64,
        random_id: impl FnOnce() -> [u8; 16],
    ) -> Resumed {
        let Some((mut fields, account)) = self.verify(cookie, now_s) else {
            let fields = Fields::new(random_id(), now_s, self.lifetimes.new_session_s);
            let cookie = Some(self.sign(&fields, None));
            return Resumed { key_use: fields.key_use(None), is_new: true, cookie };
        };
        let session_s = self.lifetimes.session_s;
        let renewed_s = now_s + session_s;
        let is_due = fields.has_come_back == 0
            || renewed_s.abs_diff(u64::from_be_bytes(fields.expires_s))
                > session_s / RENEWAL_DIVISOR;
        let cookie = is_due.then(|| {
            fields.has_come_back = 1;
            fields.expires_s = renewed_s.to_be_bytes();
            self.sign(&fields, account.as_ref())
        });
        Resumed { key_use: fields.key_use(account), is_new: false, cookie }
    }

    /// Begins a session that is bound to an account. It is always a new session, so that whoever knew
    /// the client's earlier cookie gains nothing by the client's login.
    pub fn bind(&self, account: &Key, now_s: u64, random_id: [u8; 16]) -> Cookie {
        let fields = Fields::new(random_id, now_s, self.lifetimes.session_s);
        // A login in the same second as a logout begins after it.
        let began_s = now_s.max(self.state.logouts.valid_from_s(account)).to_be_bytes();
        self.sign(&Fields { has_come_back: 1, began_s, ..fields }, Some(account))
    }

    /// The key that a valid cookie stands for.
    pub fn key_of(&self, cookie: &[u8], now_s: u64) -> Option<Key> {
        self.verify(cookie, now_s).map(|(fields, account)| fields.key_use(account).key)
    }

    fn sign(&self, fields: &Fields, account: Option<&Key>) -> Cookie {
        let mut bytes = ArrayVec::<u8, MAX_SIZE>::new();
        bytes.extend(bytemuck::bytes_of(fields).iter().copied());
        bytes.extend(account.map_or("", Key::text).bytes());
        let tag = hmac::sign(&self.state.signing_key(), &bytes);
        bytes.extend(tag.as_ref()[..TAG_SIZE].iter().copied());
        let mut cookie = Cookie::from([0; abi::MAX_COOKIE]);
        cookie.truncate(2 * bytes.len());
        let _ = hex::encode_to_slice(&bytes, &mut cookie);
        cookie
    }

    /// The fields and the account of a cookie that was minted here, and has neither expired nor been
    /// logged out.
    fn verify(&self, cookie: &[u8], now_s: u64) -> Option<(Fields, Option<Key>)> {
        let mut buffer = [0; MAX_SIZE];
        let bytes = buffer.get_mut(..cookie.len() / 2)?;
        hex::decode_to_slice(cookie, bytes).ok()?;
        let (signed, tag) = bytes.split_last_chunk::<TAG_SIZE>()?;
        // The tags are compared in constant time.
        let expected = hmac::sign(&self.state.signing_key(), signed);
        let differences = tag.iter().zip(expected.as_ref()).map(|(a, b)| black_box(a ^ b));
        if differences.fold(0, |all, difference| all | difference) != 0 {
            return None;
        }
        let (fields, account) = signed.split_at_checked(size_of::<Fields>())?;
        let fields: Fields = bytemuck::pod_read_unaligned(fields);
        let account = Key::new(KeyKind::Account, account);
        let valid_from_s = self.state.logouts.valid_from_s(&fields.key_use(account).key);
        let is_valid = fields.version == VERSION
            && now_s <= u64::from_be_bytes(fields.expires_s)
            && u64::from_be_bytes(fields.began_s) >= valid_from_s;
        is_valid.then_some((fields, account))
    }
}

impl Fields {
    fn new(id: [u8; 16], now_s: u64, lifetime_s: u64) -> Self {
        let expires_s = (now_s + lifetime_s).to_be_bytes();
        Self { version: VERSION, has_come_back: 0, began_s: now_s.to_be_bytes(), expires_s, id }
    }

    fn key_use(&self, account: Option<Key>) -> KeyUse {
        if let Some(key) = account {
            return KeyUse { key, expires_s: 0 };
        }
        let mut hash = [0; 64];
        let _ = hex::encode_to_slice(digest(&SHA256, &self.id), &mut hash);
        let key = Key::new(KeyKind::Session, &hash).unwrap_or_else(Key::zeroed);
        KeyUse { key, expires_s: u64::from_be_bytes(self.expires_s) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIFETIMES: Lifetimes = Lifetimes { session_s: 3200, new_session_s: 60 };

    fn sessions(secret: u8) -> Sessions {
        Sessions::new(Arc::new(SessionState::new(&[secret; 32])), LIFETIMES)
    }

    fn resume(cookie: &[u8], now_s: u64) -> Resumed {
        sessions(1).resume(cookie, now_s, || fastrand::u128(..).to_ne_bytes())
    }

    #[test]
    fn a_session_lasts_only_briefly_until_its_cookie_comes_back() {
        let first = resume(b"", 1000);
        let cookie = first.cookie.unwrap();
        assert!(first.is_new && first.key_use.expires_s == 1060);
        assert!(resume(&cookie, 1061).is_new);

        let second = resume(&cookie, 1060);
        assert_eq!((second.key_use.key, second.key_use.expires_s), (first.key_use.key, 4260));
        let cookie = second.cookie.unwrap();
        assert!(resume(&cookie, 1160).cookie.is_none());
        let renewed = resume(&cookie, 4260).cookie.unwrap();
        assert!(resume(&cookie, 4261).is_new);
        assert_eq!(resume(&renewed, 7000).key_use.key, first.key_use.key);
    }

    #[test]
    fn a_cookie_that_was_changed_or_minted_elsewhere_is_replaced() {
        let account = Key::new(KeyKind::Account, &[b'a'; abi::MAX_KEY]).unwrap();
        let cookie = sessions(1).bind(&account, 0, [7; 16]);
        assert_eq!(resume(&cookie, 1).key_use.key, account);
        let renewed = resume(&cookie, 3000).cookie.unwrap();
        assert_eq!(resume(&renewed, 6000).key_use.key, account);

        let foreign = sessions(2).bind(&account, 0, [7; 16]);
        assert!(resume(&foreign, 1).is_new);
        for at in 0..cookie.len() {
            let mut changed = cookie.clone();
            changed[at] = if changed[at] == b'0' { b'1' } else { b'0' };
            assert!(resume(&changed, 1).is_new && resume(&cookie[..at], 1).is_new);
        }
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let digits: Vec<_> = (0..random.usize(..800)).map(|_| random.digit(16) as u8).collect();
            assert!(resume(&digits, 1).is_new);
        }
    }
}
