//! Opens an instance's calls to `chain://` backends.
//!
//! The guest gives the name of one of its own chain's backends, and perhaps a public name or a
//! cookie. All else is the host's: the callee is of the caller's tenant, a secret key comes only from
//! a valid cookie or from the caller's own key, and the client's address is from the flow table.

use super::egress::Egress;
use super::flows::host_conn;
use crate::bundle::manifest::Sharing;
use crate::datapath::context::peer_port::Diverted;
use crate::datapath::context::{Callee, KeyedCall, Outgoing};
use crate::datapath::instances::cause::Cause;
use crate::keys::{self, Cookie, Key, KeyKind, KeySpace, KeyUse, Sessions};
use mma::Producer;
use mma::abi::{self, Header};
use nix::errno::Errno;
use rand::RngExt;
use std::sync::Arc;
use switch::stream::Owner;
use switch::{Arrival, FlowKey, Route, wire};

/// The most bytes of an `EVENT_OPEN` to a backend that the host reads. Any more would make its key
/// invalid.
pub const MAX_OPEN_SIZE: usize = 128 + abi::MAX_COOKIE;

/// A guest's `EVENT_OPEN` to a backend.
pub struct Open<'a> {
    pub header: Header,
    pub backend: &'a [u8],
    /// The client's connection for which the call is made, or 0.
    client_conn: u32,
    /// A name or a cookie, as `header.kind` says.
    key: &'a [u8],
}

impl<'a> Open<'a> {
    pub fn parse(header: Header, body: &'a [u8]) -> Self {
        let (backend, rest) = body.split_at(memchr::memchr(0, body).unwrap_or(body.len()));
        let (client_conn, key) = match rest {
            &[_, a, b, c, d, ref key @ ..] => (u32::from_le_bytes([a, b, c, d]), key),
            _ => (0, &[][..]),
        };
        Self { header, backend, client_conn, key }
    }
}

/// A cookie for the caller to give to its client.
struct NewCookie {
    value: Cookie,
    lifetime_s: u32,
}

impl Egress<'_> {
    /// The cause that the instance's calls pass on. Fails with `ELOOP` if they would be too deep.
    pub(super) fn cause_of_calls(&self) -> Result<Cause, Errno> {
        let depth = self.cause.depth + 1;
        if depth > abi::MAX_CALL_DEPTH as u64 {
            return Err(Errno::ELOOP);
        }
        Ok(Cause { depth, asked_ns: self.cause.asked_ns.min(self.context.now_ns), ..self.cause })
    }

    /// Opens a call to the chain `callee`, which is the backend with this index, and returns the
    /// caller's stream. Besides the errors of `connect`, it fails with those that the log's
    /// `why_not_connected` explains.
    pub(super) fn call(
        &mut self,
        group: usize,
        open: &Open,
        backend: usize,
        callee: &str,
        inbox: &mut Producer,
    ) -> Result<u32, Errno> {
        let cause = self.cause_of_calls()?;
        let directory = self.context.calls.directory.clone();
        let served = directory.get(callee);
        let space = self.key_space_of(callee, served)?;
        if served.is_some_and(|callee| !callee.chain.takes_calls) {
            return Err(Errno::EOPNOTSUPP);
        }
        let pool_sessions = space.as_deref().map(KeySpace::sessions);
        let (keyed, cookie) =
            match pool_sessions.as_ref().or_else(|| served?.chain.sessions.as_ref()) {
                Some(sessions) => {
                    self.find_key(open, sessions).map(|(it, cookie)| (Some(it), cookie))?
                }
                None => (None, None),
            };
        let sharing = served.map_or(Sharing::PerKey, |callee| callee.chain.manifest.instance);
        let client = self.client_of_call(open.client_conn, sharing);
        let conn = host_conn(group, &open.header);
        let (ticket, charge) =
            self.reserve_connection(conn, backend, Some(client.client_address()))?;
        let calls = &mut self.context.calls;
        let (near, far) = calls.pipes.open().filter(|_| calls.has_room()).ok_or(Errno::ENOBUFS)?;
        if let Some(NewCookie { value, lifetime_s }) = cookie {
            let header = Header::new(abi::EVENT_COOKIE, open.header.conn);
            let header = Header { direction: abi::REPLY, ..header };
            inbox.push(header, &[&lifetime_s.to_le_bytes(), &value]).or(Err(Errno::ENOBUFS))?;
        }
        near.set_label(cause.label());

        let mut arrival = Arrival::new(0, client, Route::default(), Arrival::ACCEPTED);
        if let Some(call) = &keyed {
            arrival.client = call.key_use.key.client_key();
        }
        let partition = Key::partition_of(&arrival.client);
        let is_local = space.as_ref().is_none_or(|space| space.local_epoch(partition).is_some());
        if let Some(callee) = served.filter(|_| is_local) {
            (arrival.chain, arrival.slot) = (callee.chain.number, callee.slot as u32);
            arrival.time_ns = self.context.now_ns;
            calls.opened += 1;
            let serial = [self.scope.worker as u64, calls.opened];
            calls.outgoing.push_back(Outgoing { arrival, keyed, end: far, serial });
        } else if let (Some(space), Some(call), Some(port)) = (space, keyed, &mut calls.peers) {
            let tenant = self.scope.chain.tenant.clone();
            let call = Diverted { space, tenant, client, call, end: far };
            port.divert(call).or(Err(Errno::ENOBUFS))?;
        }

        let flow = self.add_backend_flow(conn);
        let owner = Owner { slot: self.scope.slot, flow };
        let streams = &mut self.context.network.streams;
        let stream = streams.adopt_pipe(near, self.scope.worker, owner, Some(ticket), charge);
        self.flows.table[flow].stream = Some(stream);
        Ok(stream)
    }

    /// The key space through which a call goes, if the callee is `per-key` and this host is in a host
    /// pool. `served` is this host's own version of the callee. Fails if there is no way to call it.
    fn key_space_of(
        &self,
        callee: &str,
        served: Option<&Callee>,
    ) -> Result<Option<Arc<KeySpace>>, Errno> {
        match &self.context.calls.peers {
            Some(port) if served.is_none_or(|it| it.chain.manifest.is_keyed()) => {
                let space = port.spaces.get(callee).filter(|space| space.is_defined());
                // A version that was loaded before the host joined its pool has no fence.
                let is_fenced = served.is_none_or(|it| it.chain.key_space.is_some());
                space.filter(|_| is_fenced).cloned().map(Some).ok_or(Errno::ENOENT)
            }
            _ => served.map(|_| None).ok_or(Errno::ENOENT),
        }
    }

    /// The key of a call to a `per-key` chain, whose sessions these are.
    fn find_key(
        &mut self,
        open: &Open,
        sessions: &Sessions,
    ) -> Result<(KeyedCall, Option<NewCookie>), Errno> {
        let key_use = match open.header.kind {
            abi::KEY_NONE => {
                let mut key_use = *self.key_use.ok_or(Errno::ENOKEY)?;
                // The callee will not hear when the session's cookie comes back, so it has to assume
                // that it will.
                if key_use.key.kind() == KeyKind::Session {
                    let own_expiry_s = keys::now_s() + sessions.lifetimes.session_s;
                    key_use.expires_s = key_use.expires_s.max(own_expiry_s);
                }
                key_use
            }
            abi::KEY_NAME => {
                let key = Key::new(KeyKind::Name, open.key).ok_or(Errno::EKEYREJECTED)?;
                KeyUse { key, expires_s: 0 }
            }
            // Any other instance meets several clients, and so could collect their cookies.
            abi::KEY_SESSION if self.scope.chain.manifest.instance != Sharing::PerFlow => {
                return Err(Errno::EACCES);
            }
            abi::KEY_SESSION => {
                let entropy = &mut self.context.resources.entropy;
                let resumed = sessions.resume(open.key, keys::now_s(), || entropy.random());
                let keys::Lifetimes { session_s, new_session_s } = sessions.lifetimes;
                let lifetime_s = if resumed.is_new { new_session_s } else { session_s } as u32;
                let call =
                    KeyedCall { key_use: resumed.key_use, is_new_session: resumed.is_new.into() };
                return Ok((call, resumed.cookie.map(|value| NewCookie { value, lifetime_s })));
            }
            _ => return Err(Errno::EKEYREJECTED),
        };
        Ok((KeyedCall { key_use, is_new_session: 0 }, None))
    }

    /// The addresses that the callee sees: those of the instance's own flow `conn`, or else of its
    /// newest flow from a client, or else only the address of the client that it was started for.
    ///
    /// In an instance that has many clients, the last two are guesses. None is made in place of a
    /// client that has gone, or for a `per-client` callee, where it would reach another's instance.
    fn client_of_call(&self, conn: u32, callee: Sharing) -> FlowKey {
        let table = &self.flows.table;
        let of_flow = |conn: u32| {
            let flow = table.find_conn(self.instance, conn);
            flow.filter(|_| (conn as usize) < abi::BACKEND).map(|flow| table[flow].key)
        };
        let has_many_clients =
            matches!(self.scope.chain.manifest.instance, Sharing::Shared | Sharing::PerKey);
        let key = of_flow(conn).or_else(|| {
            if has_many_clients && (conn != 0 || callee == Sharing::PerClient) {
                return None;
            }
            let client = self.client.map(FlowKey::octets).unwrap_or_default();
            of_flow(self.own_flows.last_conn()).or(Some(FlowKey { client, ..FlowKey::default() }))
        });
        FlowKey { protocol: wire::TCP.into(), ..key.unwrap_or_default() }
    }
}
