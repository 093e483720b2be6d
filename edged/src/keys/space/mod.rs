//! A `per-key` chain's keys across a host pool: which host owns each partition of them, and what all
//! hosts share about the chain's sessions.
//!
//! The agent sends each new table of owners, and a move runs ahead of the table by `hand_to_next`
//! and `receive`. Workers read the outcome from atomics. The methods that they may call say so, and
//! the others take a lock.

mod moves;
mod saved;
#[cfg(test)]
mod tests;

pub use saved::SavedSpace;

use super::membership::{HostNumber, Membership, THIS_HOST};
use super::{Lifetimes, Logout, SessionSecret, SessionState, Sessions, lock};
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex, Weak};

pub const PARTITIONS: usize = 64;
/// A partition's index, which is below `PARTITIONS`.
pub type Partition = u8;
/// A `Standing` has to fit one word.
const EPOCH_BITS: u32 = 46;
const NS_PER_SECOND: u64 = 1_000_000_000;

/// A partition's entry in the table.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Owner {
    pub host: String,
    /// Grows with each change of owner.
    pub epoch: u64,
    /// The host to which the partition is being moved.
    #[serde(default)]
    pub next: Option<String>,
}

/// All that the agent says of a key space.
#[derive(Clone, Serialize, Deserialize)]
pub struct Definition {
    pub store_id: String,
    #[serde(with = "hex")]
    pub secret: SessionSecret,
    pub session_lifetime_ns: u64,
    pub new_session_lifetime_ns: u64,
    pub owners: Vec<Option<Owner>>,
}

/// Where the calls for a partition go.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Standing {
    Local {
        epoch: u64,
    },
    Remote {
        peer: HostNumber,
        epoch: u64,
    },
    /// Nowhere yet: the partition has no owner, or is paused for a move.
    Waiting,
}

impl Standing {
    fn pack(self) -> u64 {
        let (host, epoch) = match self {
            Self::Waiting => return 0,
            Self::Local { epoch } => (THIS_HOST, epoch),
            Self::Remote { peer, epoch } => (peer, epoch),
        };
        (u64::from(host) + 1) << EPOCH_BITS | epoch
    }

    fn unpack(word: u64) -> Self {
        let epoch = word % (1 << EPOCH_BITS);
        match word >> EPOCH_BITS {
            0 => Self::Waiting,
            1 => Self::Local { epoch },
            host => Self::Remote { peer: (host - 1) as HostNumber, epoch },
        }
    }
}

/// A chain's store, which has to know of its host's partitions.
pub trait PartitionStore: Send + Sync {
    fn own(&self, partition: Partition, epoch: u64);
    fn disown(&self, partition: Partition);
}

/// What workers read of a partition.
#[derive(Default)]
struct Published {
    standing: AtomicU64,
    /// See `KeySpace::tenure`.
    tenure: AtomicU64,
    /// This host owns the partition, which may be paused.
    is_owned: AtomicBool,
}

#[derive(Clone, Default)]
struct Entry {
    /// From the agent's table.
    listed: Option<Owner>,
    /// The outcome of a move, until the table has caught up with it.
    moved: Option<Owner>,
    is_paused: bool,
    /// The epoch to which this host's instances of the partition belong, if it may have any.
    held: Option<u64>,
    /// The epoch in which the store owns the partition.
    stored: Option<u64>,
}

impl Entry {
    /// A move's outcome counts only while the table lists an owner. Without one, this host cannot
    /// tell who has had the partition since.
    fn owner(&self) -> Option<&Owner> {
        self.listed.as_ref().map(|listed| self.moved.as_ref().unwrap_or(listed))
    }
}

struct Table {
    /// `None` while the agent has not defined the key space.
    store_id: Option<String>,
    entries: Vec<Entry>,
    stores: Vec<Weak<dyn PartitionStore>>,
}

/// What has happened to the chain's calls and instances on this host.
#[derive(Default, Serialize)]
pub struct Counts {
    /// Calls that another host has accepted from this one, and the reverse.
    pub calls_forwarded: AtomicU64,
    pub calls_received: AtomicU64,
    /// Instances that were ended because the host had lost their partition or its lease.
    pub instances_fenced: AtomicU64,
}

pub struct KeySpace {
    /// As `tenant/name`.
    pub chain: String,
    pub session_state: Arc<SessionState>,
    pub counts: Counts,
    membership: Arc<Membership>,
    session_s: AtomicU64,
    new_session_s: AtomicU64,
    is_defined: AtomicBool,
    published: [Published; PARTITIONS],
    /// The sum of all tenures.
    losses: AtomicU64,
    table: Mutex<Table>,
}

// For workers too.
impl KeySpace {
    fn published(&self, partition: Partition) -> &Published {
        &self.published[usize::from(partition) % PARTITIONS]
    }

    /// Whether the agent has sent a table, and has not removed the key space since.
    pub fn is_defined(&self) -> bool {
        self.is_defined.load(SeqCst)
    }

    pub fn sessions(&self) -> Sessions {
        let (session_s, new_session_s) =
            (self.session_s.load(SeqCst), self.new_session_s.load(SeqCst));
        Sessions::new(self.session_state.clone(), Lifetimes { session_s, new_session_s })
    }

    /// The partition's standing, whatever the state of the lease.
    pub fn standing(&self, partition: Partition) -> Standing {
        Standing::unpack(self.published(partition).standing.load(SeqCst))
    }

    /// The partition's epoch, if this host may take its calls now: it is local, not paused, and
    /// within the lease.
    pub fn local_epoch(&self, partition: Partition) -> Option<u64> {
        match self.standing(partition) {
            Standing::Local { epoch } if self.membership.has_lease() => Some(epoch),
            _ => None,
        }
    }

    /// How often this host has lost the partition or its epoch. An instance belongs to the
    /// tenure in which it came here, and must end with it.
    pub fn tenure(&self, partition: Partition) -> u64 {
        self.published(partition).tenure.load(SeqCst)
    }

    /// Changes whenever any partition's tenure does.
    pub fn losses(&self) -> u64 {
        self.losses.load(SeqCst)
    }

    /// Whether an instance of this partition and tenure may have a turn now. Those of a paused
    /// partition may, so that they can come to rest.
    pub fn may_run(&self, partition: Partition, tenure: u64) -> bool {
        // The lease is read first, since a new lease may come right after a new table.
        self.membership.has_lease()
            && self.published(partition).is_owned.load(SeqCst)
            && self.tenure(partition) == tenure
    }
}

// The agent's table.
impl KeySpace {
    pub(super) fn new(chain: &str, membership: Arc<Membership>) -> Self {
        let entries = vec![Entry::default(); PARTITIONS];
        Self {
            chain: chain.into(),
            session_state: Arc::new(SessionState::new(&SessionSecret::default())),
            counts: Counts::default(),
            membership,
            session_s: AtomicU64::new(0),
            new_session_s: AtomicU64::new(0),
            is_defined: AtomicBool::new(false),
            published: std::array::from_fn(|_| Published::default()),
            losses: AtomicU64::new(0),
            table: Mutex::new(Table { store_id: None, entries, stores: Vec::new() }),
        }
    }

    pub fn store_id(&self) -> Option<String> {
        lock(&self.table).store_id.clone()
    }

    /// Takes a new table. A bad one changes nothing.
    pub fn define(&self, definition: Definition) -> Result<()> {
        self.check(&definition)?;
        let mut table = lock(&self.table);
        self.set_definition(&mut table, definition);
        self.publish_all(&mut table);
        Ok(())
    }

    fn check(&self, Definition { owners, .. }: &Definition) -> Result<()> {
        ensure!(owners.len() == PARTITIONS, "a key space has {PARTITIONS} partitions");
        for owner in owners.iter().flatten() {
            ensure!(owner.epoch < (1 << EPOCH_BITS) - 1, "epoch {} is too large", owner.epoch);
            for host in owner.next.iter().chain([&owner.host]) {
                self.membership.number_of(host)?;
            }
        }
        Ok(())
    }

    fn set_definition(&self, table: &mut Table, definition: Definition) {
        if table.store_id.as_ref().is_some_and(|own| *own != definition.store_id) {
            self.clear(table);
        }
        table.store_id = Some(definition.store_id);
        self.session_state.set_secret(&definition.secret);
        self.session_s.store(definition.session_lifetime_ns / NS_PER_SECOND, SeqCst);
        self.new_session_s.store(definition.new_session_lifetime_ns / NS_PER_SECOND, SeqCst);
        self.is_defined.store(true, SeqCst);
        for (entry, listed) in table.entries.iter_mut().zip(definition.owners) {
            entry.moved.take_if(|moved| listed.as_ref().is_some_and(|it| it.epoch >= moved.epoch));
            entry.listed = listed;
        }
    }

    /// Gives up every partition. The chain takes no calls until it is defined again.
    pub fn remove(&self) {
        self.clear(&mut lock(&self.table));
    }

    fn clear(&self, table: &mut Table) {
        self.is_defined.store(false, SeqCst);
        for (partition, entry) in (0..).zip(&mut table.entries) {
            *entry = Entry { stored: entry.stored, ..Entry::default() };
            self.end_tenure(partition);
        }
        self.publish_all(table);
        table.store_id = None;
        table.stores.clear();
        self.session_state.logouts.clear();
    }

    /// Fails, having added some, if the table of logouts is full.
    pub fn add_logouts(&self, logouts: &[(u64, u64)]) -> Result<()> {
        for &(id, until_s) in logouts {
            ensure!(
                self.session_state.logouts.add(Logout { id, until_s }),
                "chain {} has no room for logout {id}",
                self.chain
            );
        }
        Ok(())
    }

    /// Tells a store of this host's partitions, now and at each change. `store_id` is the one with
    /// which the store was opened.
    pub fn attach(&self, store: Arc<dyn PartitionStore>, store_id: &str) -> Result<()> {
        let mut table = lock(&self.table);
        let is_current = table.store_id.as_deref() == Some(store_id);
        ensure!(is_current, "its stored data was purged while it was loading");
        let weak = Arc::downgrade(&store);
        table.stores.retain(|other| other.strong_count() > 0 && !other.ptr_eq(&weak));
        table.stores.push(weak);
        for (partition, entry) in (0..).zip(&table.entries) {
            entry.stored.inspect(|&epoch| store.own(partition, epoch));
        }
        Ok(())
    }

    fn end_tenure(&self, partition: Partition) {
        self.published(partition).tenure.fetch_add(1, SeqCst);
        self.losses.fetch_add(1, SeqCst);
    }

    fn publish_all(&self, table: &mut Table) {
        for partition in 0..PARTITIONS as Partition {
            self.publish(table, partition);
        }
        self.membership.announce_change();
    }

    /// Brings the workers and the stores up to date with an entry. No call is admitted in a new epoch
    /// before the old one's instances and writes have been fenced.
    fn publish(&self, table: &mut Table, partition: Partition) {
        let (entry, published) =
            (&mut table.entries[usize::from(partition)], self.published(partition));
        let owner = entry
            .owner()
            .and_then(|owner| Some((self.membership.number_of(&owner.host).ok()?, owner.epoch)));
        let own_epoch = owner.filter(|&(host, _)| host == THIS_HOST).map(|(_, epoch)| epoch);
        // The move that has handed a partition on is left to take its instances away.
        let is_handed_on = entry.moved.is_some() && owner.is_some() && own_epoch.is_none();

        if entry.stored != own_epoch {
            published.standing.store(Standing::Waiting.pack(), SeqCst);
            entry.is_paused = false;
        }
        if !is_handed_on && entry.held != own_epoch {
            if entry.held.is_some() {
                self.end_tenure(partition);
            }
            entry.held = own_epoch;
        }
        published.is_owned.store(own_epoch.is_some(), SeqCst);
        if entry.stored != own_epoch {
            entry.stored = own_epoch;
            for store in table.stores.iter().filter_map(Weak::upgrade) {
                match own_epoch {
                    Some(epoch) => store.own(partition, epoch),
                    None => store.disown(partition),
                }
            }
        }
        let standing = match owner {
            Some((THIS_HOST, epoch)) if !entry.is_paused => Standing::Local { epoch },
            Some((THIS_HOST, _)) | None => Standing::Waiting,
            Some((peer, epoch)) => Standing::Remote { peer, epoch },
        };
        published.standing.store(standing.pack(), SeqCst);
    }
}
