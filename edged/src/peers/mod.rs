//! The links between the hosts of a host pool, over mutual TLS. They carry the calls for keys that
//! another host owns, and the packets of clients that have moved. `docs/forwarding.md` has the design.
//!
//! One thread, `peers`, does all of this. It starts when the host joins a pool. It may allocate, but
//! blocks only to wait for events. A module uses only those in later rows of this table.
//!
//! | Module | Job |
//! | --- | --- |
//! | `hand_over` | What a daemon gives its successor |
//! | `engine` | The thread's loop and its lock |
//! | `sockets`, `connection`, `tls` | Listening, dialling and greeting; one connection; identities |
//! | `switchboard`, `calls`, `moving`, `tunnel` | What frames do; finding a call's host; moving a stream's end; packets |
//! | `streams`, `link`, `failures` | The table of streams; another host; counts and the log |
//! | `stream`, `frames` | One end of a stream; the wire format |

mod calls;
mod connection;
mod engine;
mod failures;
mod frames;
mod hand_over;
mod link;
mod moving;
mod sockets;
mod stream;
mod streams;
mod switchboard;
#[cfg(test)]
mod tests;
mod tls;
mod tunnel;

pub use hand_over::{Early, EndName, Late};
pub use moving::StreamTicket;
pub use tls::{Channel, Settings};

use crate::datapath::context::Directory;
use crate::datapath::context::peer_port::{PeerPort, PeerQueues};
use crate::datapath::worker::PeerPortUpdate;
use crate::keys::{self, HostNumber, KeySpaces, THIS_HOST};
use crate::telemetry::log::Log;
use crate::tenancy::tenant::Tenant;
use ahash::RandomState;
use anyhow::{Context, Result};
use engine::{Engine, Shared};
use failures::Failures;
use mma::Doorbell;
use mma::pipe::End;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use serde_json::{Value, json};
use sockets::{MoveHandler, Sockets, WAKER_TOKEN};
use std::collections::BTreeMap;
use std::net::{SocketAddr, TcpListener};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::{Duration, Instant};
use std::{io, thread};
use switchboard::{Switchboard, Workers};
use tls::Identity;

const STOP_TIMEOUT: Duration = Duration::from_secs(2);
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// What control threads have of the `peers` thread.
pub struct Peers {
    spaces: Arc<KeySpaces>,
    log: Arc<Log>,
    doorbells: Arc<[Doorbell]>,
    hasher: RandomState,
    on_move: Arc<OnceLock<MoveHandler>>,
    running: OnceLock<Arc<Shared>>,
    /// The workers' ports, from the thread's start until the workers have them. Its lock also
    /// serializes `start`.
    new_ports: Mutex<Vec<PeerPort>>,
}

fn listen(address: SocketAddr) -> Result<TcpListener> {
    TcpListener::bind(address)
        .with_context(|| format!("cannot listen for other hosts at {address}"))
}

impl Peers {
    /// `doorbells` has each worker's, and then one for the thread. `hasher` is the workers'.
    pub(crate) fn new(
        spaces: Arc<KeySpaces>,
        log: Arc<Log>,
        doorbells: Arc<[Doorbell]>,
        hasher: RandomState,
    ) -> Self {
        let (on_move, running, new_ports) = Default::default();
        Self { spaces, log, doorbells, hasher, on_move, running, new_ports }
    }

    /// The doorbells of all who hold ends of pipes.
    pub fn doorbells(&self) -> Arc<[Doorbell]> {
        self.doorbells.clone()
    }

    /// Changes whenever this host loses a partition of any chain.
    pub fn losses(&self) -> u64 {
        self.spaces.defined().values().map(|space| space.losses()).sum()
    }

    /// Whether this host is in a host pool.
    pub fn is_running(&self) -> bool {
        self.running.get().is_some()
    }

    fn shared(&self) -> Result<&Arc<Shared>> {
        self.running.get().context("this host is in no host pool")
    }

    /// Joins a host pool, or takes a new certificate or address. Returns the listener's port.
    pub fn join(&self, settings: Settings) -> Result<u16> {
        self.start(settings, None)?;
        let engine = self.shared()?.lock();
        Ok(engine.sockets.listener.as_ref().context("the host is stopping")?.local_addr()?.port())
    }

    /// With a predecessor's listener, the thread starts paused.
    fn start(&self, settings: Settings, inherited: Option<TcpListener>) -> Result<()> {
        let mut new_ports = self.new_ports.lock().unwrap_or_else(PoisonError::into_inner);
        let identity = Identity::new(&settings)?;
        let membership = &self.spaces.membership;
        if let Some(shared) = self.running.get() {
            membership.join(&settings.name)?;
            return shared.change(|engine| {
                let own = engine.sockets.listener.as_ref().and_then(|it| it.local_addr().ok());
                if settings.listen != engine.settings.listen && Some(settings.listen) != own {
                    engine.sockets.set_listener(Some(listen(settings.listen)?))?;
                }
                (engine.sockets.identity, engine.settings) = (identity, settings);
                Ok(())
            });
        }

        let epoll = Arc::new(Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?);
        let queues = Arc::new(PeerQueues::new()?);
        let on_each_write = EpollFlags::EPOLLIN | EpollFlags::EPOLLET; // which spares a read
        epoll.add(&queues.waker, EpollEvent::new(on_each_write, WAKER_TOKEN))?;
        let pairs = (1..self.doorbells.len()).map(|_| PeerPort::new(queues.clone()));
        let (for_workers, ports) = pairs.collect::<io::Result<_>>()?;
        let (doorbells, hasher) = (self.doorbells.clone(), self.hasher.clone());
        let workers = Workers { ports, queues, doorbells, hasher };
        let board = Switchboard::new(membership.clone(), workers, Failures::new(self.log.clone()))?;
        let incarnation = u64::from_le_bytes(keys::random()?);
        let mut sockets = Sockets::new(epoll.clone(), identity, incarnation, self.on_move.clone());
        let is_paused = inherited.is_some();
        sockets.set_listener(Some(inherited.map_or_else(|| listen(settings.listen), Ok)?))?;
        membership.join(&settings.name)?;

        let shared = Arc::new(Shared::new(Engine { settings, sockets, board, is_paused }, epoll));
        let (for_thread, for_changes) = (shared.clone(), shared.clone());
        thread::Builder::new().name("peers".into()).spawn(move || for_thread.run_forever())?;
        membership.on_change(Box::new(move || for_changes.announce_change()));
        *new_ports = for_workers;
        let _ = self.running.set(shared);
        Ok(())
    }

    /// Gives the thread the chains that this host serves, and the key spaces. Returns what each worker
    /// needs to know, which is nothing outside a host pool.
    pub(crate) fn publish(&self, mut directory: Arc<Directory>) -> Vec<PeerPortUpdate> {
        let Some(shared) = self.running.get() else { return Vec::new() };
        let spaces = Arc::new(self.spaces.defined());
        let names = directory.iter().map(|(name, callee)| (callee.chain.number, name.clone()));
        let names = names.collect();
        shared.change(|Engine { board, .. }| {
            // The old directory is dropped outside the lock, since freeing a chain can block.
            std::mem::swap(&mut board.directory, &mut directory);
            (board.chain_names, board.spaces) = (names, spaces.clone());
        });
        shared.announce_change();
        let mut new_ports = self.new_ports.lock().unwrap_or_else(PoisonError::into_inner);
        let mut ports = new_ports.drain(..).map(Box::new);
        let update = |_| PeerPortUpdate { port: ports.next(), spaces: spaces.clone() };
        (1..self.doorbells.len()).map(update).collect()
    }

    /// Replaces all hosts' addresses. A host that is left out keeps its link, but is not dialled.
    pub fn set_addresses(&self, addresses: &BTreeMap<String, SocketAddr>) -> Result<()> {
        let numbered =
            addresses.iter().map(|(host, &address)| Ok((self.number_of(host)?, address)));
        let addresses: BTreeMap<_, _> = numbered.collect::<Result<_>>()?;
        self.shared()?.change(|Engine { board, .. }| {
            for host in board.links.hosts().chain(addresses.keys().copied()) {
                let (link, address) = (&mut board.links[host], addresses.get(&host).copied());
                board.workers.queues.has_left[usize::from(host)].store(address.is_none(), SeqCst);
                if host != THIS_HOST
                    && std::mem::replace(&mut link.memory.address, address) != address
                {
                    (link.next_dial_ns, link.failed_dials) = (0, 0);
                    link.want(board.now_ns);
                }
            }
        });
        Ok(())
    }

    /// The number that stands for a host in a `Route`.
    pub fn number_of(&self, host: &str) -> Result<HostNumber> {
        self.spaces.membership.number_of(host)
    }

    /// Opens a connection for a move. This blocks for a few seconds at most.
    pub fn connect(&self, host: &str) -> io::Result<Channel> {
        let connect = || {
            let number = self.number_of(host)?;
            let (identity, address) = self.shared()?.change(|Engine { sockets, board, .. }| {
                board.links[number].want(board.now_ns); // for the streams and packets that will follow
                (sockets.identity.clone(), board.links[number].memory.address)
            });
            let address = address.context("it has no address")?;
            Channel::connect(&identity, self.spaces.membership.name(), host, address)
        };
        connect().map_err(|error| io::Error::other(format!("cannot reach host {host}: {error:#}")))
    }

    /// Has `handler` called for each `connect` of another host, with that host's verified name, on a
    /// thread of its own. Only the first handler is kept.
    pub fn on_move(&self, handler: impl Fn(String, Channel) + Send + Sync + 'static) {
        let _ = self.on_move.set(Box::new(handler));
    }

    /// Takes the pipes of an instance that is leaving for the host `to`, and returns a ticket for each.
    /// A failure resets them all.
    pub fn detach(
        &self,
        ends: Vec<End>,
        to: &str,
        tenant: &Arc<Tenant>,
    ) -> Result<Vec<StreamTicket>> {
        self.shared()?.change(|engine| engine.board.detach(ends, to, tenant))
    }

    /// Gives an arriving instance a pipe in place of one that was detached. That may have been on this
    /// host, if the move has been refused. The ticket is checked as hostile.
    pub fn attach(&self, ticket: StreamTicket, tenant: &Arc<Tenant>) -> Result<End> {
        self.shared()?.change(|engine| engine.board.attach(ticket, tenant))
    }

    /// For a stop: waits a moment, until other hosts have all that this one's instances have written.
    pub fn await_sent(&self) {
        let Some(shared) = self.running.get() else { return };
        let deadline = Instant::now() + STOP_TIMEOUT;
        while shared.lock().board.streams.iter().any(|entry| entry.stream.has_unsent_data())
            && Instant::now() < deadline
        {
            thread::sleep(STOP_POLL_INTERVAL);
        }
    }

    /// The `peers` part of the host's status, or `None` outside a host pool.
    pub fn status(&self) -> Option<Value> {
        let membership = &self.spaces.membership;
        let spaces = self.spaces.defined();
        let counts: BTreeMap<_, _> = spaces.iter().map(|(name, it)| (name, &it.counts)).collect();
        let engine = self.running.get()?.lock();
        let board = &engine.board;
        let links = board.links.hosts().skip(1).map(|host| (host, &board.links[host]));
        let links = links.filter(|(_, link)| link.is_up || link.memory.address.is_some());
        let links = links.map(|(host, link)| {
            let description = json!({"address": link.memory.address, "connected": link.is_up});
            (membership.name_of(host), description)
        });
        Some(json!({
            "lease_left_ns": membership.lease_left_ns(),
            "links": links.collect::<BTreeMap<_, _>>(),
            "streams": board.streams.len(),
            "waiting_calls": board.waiting.len(),
            "packets_sent": board.tunnelled[0],
            "packets_received": board.tunnelled[1],
            "failures": board.failures.counts(),
            "chains": counts,
        }))
    }
}
