//! This host's place in a host pool: its name, the numbers by which it knows the other hosts, and its
//! lease. Workers call only `is_pooled` and `has_lease`.

use super::lock;
use anyhow::{Result, ensure};
use nix::time::ClockId;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Mutex, OnceLock};
use std::time::Duration;

/// A host's number, which only this daemon and its successors know it by.
pub type HostNumber = u16;
pub const THIS_HOST: HostNumber = 0;
/// The most hosts that one daemon and its successors ever hear of.
pub const MAX_HOSTS: usize = 16_384;
const MAX_NAME_SIZE: usize = 255;

#[derive(Default)]
pub struct Membership {
    name: OnceLock<String>,
    /// The other hosts, from number 1 on. A number is never reused.
    others: Mutex<Vec<String>>,
    /// By `CLOCK_BOOTTIME`, which also runs while the machine is suspended.
    lease_until_ns: AtomicU64,
    on_change: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

fn boot_time_ns() -> u64 {
    ClockId::CLOCK_BOOTTIME.now().map_or(u64::MAX, |now| Duration::from(now).as_nanos() as u64)
}

fn check_name(host: &str) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_SIZE).contains(&host.len()) && !host.contains(char::is_control),
        "a host's name is 1 to {MAX_NAME_SIZE} bytes, without control characters"
    );
    Ok(())
}

impl Membership {
    /// Makes this host a member of a host pool, for good.
    pub fn join(&self, name: &str) -> Result<()> {
        check_name(name)?;
        let own = self.name.get_or_init(|| name.into());
        ensure!(own == name, "this host is named {own}, and cannot become {name}");
        Ok(())
    }

    pub fn is_pooled(&self) -> bool {
        self.name.get().is_some()
    }

    /// This host's name, which is empty outside a host pool.
    pub fn name(&self) -> &str {
        self.name.get().map_or("", String::as_str)
    }

    /// Gives the host a number if it has none yet.
    pub fn number_of(&self, host: &str) -> Result<HostNumber> {
        check_name(host)?;
        if host == self.name() {
            return Ok(THIS_HOST);
        }
        let mut others = lock(&self.others);
        let index = others.iter().position(|other| other == host).unwrap_or(others.len());
        if index == others.len() {
            ensure!(index < MAX_HOSTS, "this daemon has heard of {MAX_HOSTS} hosts already");
            others.push(host.into());
        }
        Ok(index as HostNumber + 1)
    }

    /// The number of a host that has one.
    pub fn find(&self, host: &str) -> Option<HostNumber> {
        if host == self.name() {
            return Some(THIS_HOST);
        }
        Some(lock(&self.others).iter().position(|other| other == host)? as HostNumber + 1)
    }

    /// The name is empty for a number that no host has.
    pub fn name_of(&self, host: HostNumber) -> String {
        match usize::from(host).checked_sub(1) {
            None => self.name().into(),
            Some(index) => lock(&self.others).get(index).cloned().unwrap_or_default(),
        }
    }

    /// The other hosts, in the order of their numbers.
    pub fn others(&self) -> Vec<String> {
        lock(&self.others).clone()
    }

    pub fn set_lease(&self, until_ns: u64) {
        let had_lease = self.has_lease();
        self.lease_until_ns.store(until_ns, SeqCst);
        if !had_lease {
            self.announce_change();
        }
    }

    pub fn lease_until_ns(&self) -> u64 {
        self.lease_until_ns.load(SeqCst)
    }

    pub fn lease_left_ns(&self) -> u64 {
        self.lease_until_ns().saturating_sub(boot_time_ns())
    }

    /// Reads the clock, and returns whether no other host can have been given this one's partitions.
    pub fn has_lease(&self) -> bool {
        self.lease_left_ns() > 0
    }

    /// Has `wake` called whenever a waiting call may have somewhere to go, or an instance may have
    /// lost its partition. Only the first function is kept.
    pub fn on_change(&self, wake: Box<dyn Fn() + Send + Sync>) {
        let _ = self.on_change.set(wake);
    }

    pub fn announce_change(&self) {
        self.on_change.get().inspect(|wake| wake());
    }
}
