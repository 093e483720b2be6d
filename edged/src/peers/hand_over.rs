//! What a daemon gives its successor of all this, in a reload.
//!
//! No TLS connection is handed over. The successor keeps the incarnation and the counts of calls, so to
//! the other hosts a reload is a link that breaks and comes back, and every stream resumes.

use super::Peers;
use super::calls::Call;
use super::frames::StreamId;
use super::link::Memory;
use super::moving::Progress;
use super::stream::Phase;
use super::streams::{Entry, Tombstone};
use super::switchboard::Switchboard;
use super::tls::Settings;
use crate::datapath::context::KeyedCall;
use crate::keys::{Key, KeyKind, KeyUse, SavedSpace, THIS_HOST};
use crate::tenancy::tenant::Tenant;
use anyhow::{Context, Result};
use mma::Descriptors;
use mma::pipe::End;
use serde::{Deserialize, Serialize};
use std::collections::BTreeMap;
use std::sync::Arc;

/// `End::as_raw` in the old daemon.
pub type EndName = [usize; 2];

/// What the successor needs before it loads any chain.
#[derive(Serialize, Deserialize)]
pub struct Early {
    settings: Settings,
    listener: usize,
    pool: Pool,
}

#[derive(Serialize, Deserialize)]
struct Pool {
    /// In the order of their numbers, which flows' routes hold.
    hosts: Vec<String>,
    lease_until_ns: u64,
    spaces: BTreeMap<String, SavedSpace>,
}

/// The rest, as of when the workers were frozen.
#[derive(Serialize, Deserialize)]
pub struct Late {
    pool: Pool,
    incarnation: u64,
    /// By host.
    links: Vec<Memory>,
    streams: Vec<SavedStream>,
    tombstones: Vec<(StreamId, Tombstone)>,
    failures: BTreeMap<String, u64>,
    tunnelled: [u64; 2],
}

#[derive(Serialize, Deserialize)]
struct SavedStream {
    end: EndName,
    tenant: String,
    progress: Progress,
    call: Option<SavedCall>,
}

#[derive(Serialize, Deserialize)]
struct SavedCall {
    chain: String,
    /// The bytes of a `FlowKey`.
    #[serde(with = "hex")]
    client: Vec<u8>,
    key: (u8, String),
    expires_s: u64,
    is_new_session: u64,
    give_up_ns: u64,
    has_been_refused: bool,
    /// `None` if no host has the call.
    open_number: Option<u64>,
}

impl SavedCall {
    fn new(call: &Call, phase: Phase) -> Self {
        let KeyedCall { key_use: KeyUse { key, expires_s }, is_new_session } = call.keyed;
        Self {
            chain: call.space.chain.clone(),
            client: bytemuck::bytes_of(&call.client).into(),
            key: (key.kind() as u8, key.text().into()),
            expires_s,
            is_new_session,
            give_up_ns: call.give_up_ns,
            has_been_refused: call.has_been_refused,
            open_number: (phase != Phase::Waiting).then_some(call.open_number),
        }
    }

    fn restore(&self, peers: &Peers) -> Option<Call> {
        let key = Key::new(KeyKind::from_repr(self.key.0)?, self.key.1.as_bytes())?;
        let key_use = KeyUse { key, expires_s: self.expires_s };
        let keyed = KeyedCall { key_use, is_new_session: self.is_new_session };
        let client = bytemuck::try_pod_read_unaligned(&self.client).ok()?;
        let mut call = Call::new(peers.spaces.get(&self.chain)?, client, keyed, self.give_up_ns);
        call.has_been_refused = self.has_been_refused;
        call.open_number = self.open_number.unwrap_or(0);
        Some(call)
    }
}

impl Switchboard {
    fn save_stream(&self, Entry { stream, call, charge, .. }: &Entry) -> SavedStream {
        SavedStream {
            end: stream.end.as_raw(),
            tenant: charge.tenant.name.clone(),
            progress: self.progress_of(stream),
            call: call.as_ref().map(|call| SavedCall::new(call, stream.phase)),
        }
    }
}

impl Peers {
    fn save_pool(&self) -> Pool {
        let spaces = self.spaces.defined().into_iter();
        let spaces = spaces.filter_map(|(chain, space)| Some((chain, space.save()?))).collect();
        let membership = &self.spaces.membership;
        Pool { hosts: membership.others(), lease_until_ns: membership.lease_until_ns(), spaces }
    }

    fn restore_pool(&self, pool: Pool) -> Result<()> {
        for host in &pool.hosts {
            self.spaces.membership.number_of(host)?;
        }
        for (chain, space) in self.spaces.defined() {
            if !pool.spaces.contains_key(&chain) {
                space.remove();
            }
        }
        for (chain, saved) in pool.spaces {
            self.spaces
                .get_or_add(&chain)
                .context("this host is in no host pool")?
                .restore(saved)?;
        }
        self.spaces.membership.set_lease(pool.lease_until_ns);
        Ok(())
    }

    /// Changes nothing. Returns `None` outside a host pool.
    pub fn hand_over_early(&self, files: &mut Descriptors) -> Result<Option<Early>> {
        let Some(shared) = self.running.get() else { return Ok(None) };
        let engine = shared.lock();
        let listener =
            files.add(engine.sockets.listener.as_ref().context("it has no listener")?)?;
        let settings = engine.settings.clone();
        drop(engine);
        Ok(Some(Early { settings, listener, pool: self.save_pool() }))
    }

    /// Joins the host pool, paused until `resume`.
    pub fn take_over_early(&self, early: Option<Early>, files: &mut Descriptors) -> Result<()> {
        let Some(Early { settings, listener, pool }) = early else { return Ok(()) };
        self.start(settings, Some(files.take(listener)?.into()))?;
        self.restore_pool(pool)
    }

    /// Stops the `peers` thread between two rounds.
    pub fn pause(&self) {
        self.running.get().inspect(|shared| shared.lock().is_paused = true);
    }

    /// For the successor after the commit, and for the old daemon after a failed reload.
    pub fn resume(&self) {
        self.running.get().inspect(|shared| shared.change(|engine| engine.is_paused = false));
    }

    /// For the old daemon at the commit: closes its connections, so that other hosts dial the successor.
    pub fn release(&self) {
        if let Some(shared) = self.running.get() {
            let engine = &mut *shared.lock();
            engine.sockets.close_all(&mut engine.board);
        }
    }

    /// Saves all streams, and shows `visit` the end of each one's pipe. The thread must be paused and
    /// the workers frozen. The daemon can go on after this.
    pub fn hand_over(&self, mut visit: impl FnMut(&End)) -> Option<Late> {
        let pool = self.save_pool();
        let mut engine = self.running.get()?.lock();
        let incarnation = engine.sockets.incarnation;
        let board = &mut engine.board;
        while let Some(diverted) = board.workers.queues.diverted.pop() {
            if let Some(key) = board.add_call(diverted) {
                board.make_call_wait(key, 0);
            }
        }
        board.streams.iter().for_each(|entry| visit(&entry.stream.end));
        Some(Late {
            pool,
            incarnation,
            links: board.links.iter().map(|link| link.memory.clone()).collect(),
            streams: board.streams.iter().map(|entry| board.save_stream(entry)).collect(),
            tombstones: board.streams.tombstones(),
            failures: board.failures.counts(),
            tunnelled: board.tunnelled,
        })
    }

    /// `end_of` gives the new end for each old one. A stream without an end or a tenant is reset.
    pub fn take_over(
        &self,
        late: Option<Late>,
        mut end_of: impl FnMut(EndName) -> Option<End>,
        tenant_of: impl Fn(&str) -> Option<Arc<Tenant>>,
    ) -> Result<()> {
        let Some(late) = late else { return Ok(()) };
        let shared = self.running.get().context("the host joined its pool during the reload")?;
        self.restore_pool(late.pool)?;
        let mut engine = shared.lock();
        engine.sockets.incarnation = late.incarnation;
        let board = &mut engine.board;
        for (host, memory) in (0..).zip(late.links) {
            board.links[host].memory = memory;
            board.links[host].want(board.now_ns);
        }
        for (id, tombstone) in late.tombstones {
            board.streams.bury(id, tombstone, board.now_ns);
        }
        board.failures.restore(&late.failures);
        board.tunnelled = late.tunnelled;

        for saved in late.streams {
            let Some(end) = end_of(saved.end) else { continue };
            let call = saved.call.as_ref().map(|call| call.restore(self));
            let (Some(tenant), None | Some(Some(_))) = (tenant_of(&saved.tenant), &call) else {
                end.abort();
                continue;
            };
            let stream = board.stream_from(saved.progress, end)?;
            let key = board.streams.insert(stream, call.flatten(), tenant);
            if saved.call.is_some_and(|call| call.open_number.is_none()) {
                board.make_call_wait(key, 0);
            }
        }
        // The loop's frames are lost like any other link's.
        let opens = board.links[THIS_HOST].memory.opens_received;
        board.on_link_up(THIS_HOST, opens);
        Ok(())
    }
}
