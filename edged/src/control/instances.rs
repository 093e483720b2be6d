//! The routes under `/v1/chains/CHAIN/instances`, which list and change a `per-key` chain's
//! instances and stored data. `protocol` has a table of them.
//!
//! The registry's lock is held only to reach the workers, and never while the disk is at work.

use crate::chain::Chain;
use crate::control::http::Request;
use crate::control::protocol::{BindRequest, FileRequest, KeyFileRequest, KeyRequest, ListRequest};
use crate::control::state::Control;
use crate::datapath::shard::{LiveKey, Warning};
use crate::keys::{self, Key, KeyKind, SHOWN_DIGITS};
use crate::storage::{Partitions, Store, StoredKey};
use anyhow::{Context, Result, bail, ensure};
use mma::abi;
use serde_json::{Value, json};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

const MAX_PAGE_SIZE: usize = 10_000;
/// The fewest and the most digits by which a session is named.
const MIN_DIGITS: usize = 8;
const ALL_DIGITS: usize = 64;

impl Control {
    /// The newest version of the chain `tenant/name`.
    pub(super) fn newest_named(&self, chain: &str) -> Option<Arc<Chain>> {
        let (tenant, name) = chain.split_once('/')?;
        let is_named = |it: &Chain| it.manifest.tenant == tenant && it.manifest.name == name;
        self.registry().newest().find(|it| is_named(it)).cloned()
    }

    /// `chain` is `tenant/name`, and `action` is the rest of the route after `/instances`.
    pub(super) fn route_instances(
        &self,
        chain: &str,
        action: &str,
        request: &mut Request,
    ) -> Result<Value> {
        let stores = self.released_stores()?;
        let (tenant, name) = chain.split_once('/').context("a chain is named as tenant/name")?;
        let newest = self.newest_named(chain);
        match action {
            "/summary" => {
                // A removal keeps or deletes the store by this count, so the count must be final.
                if newest.is_none() {
                    stores.wait_until_closed(tenant, name)?;
                }
                let (count, size) = stores.totals(tenant, name)?;
                return Ok(json!({"count": count, "size": size}));
            }
            "/purge" => {
                let is_in_use = newest.is_some_and(|it| it.store.is_some());
                ensure!(!is_in_use, "chain {chain} is deployed.\nRemove it first.");
                stores.purge(tenant, name)?;
                return Ok(Value::Null);
            }
            _ => {}
        }
        let newest = newest.with_context(|| format!("there is no chain {chain:?} on this host"))?;
        let store =
            newest.store.as_ref().map(|open| &open.store).with_context(|| {
                format!("chain {chain} has no keys: it is not `instance: per-key`")
            })?;
        let keyed =
            KeyedChain { control: self, chain: &newest, store, partitions: Partitions::ALL };
        match action {
            "" => keyed.list(request.json()?),
            "/end" => keyed.end(request.json()?),
            "/delete" => keyed.delete(request.json()?),
            "/logout" => keyed.log_out(request.json()?),
            "/size" => keyed.size(request.json()?),
            "/export" => keyed.export(request.json()?),
            "/import" => keyed.import(request.json()?),
            "/backup" => keyed.back_up(request.json()?),
            "/restore" => keyed.restore(request.json()?),
            "/bind" => keyed.bind(request.json()?),
            _ => bail!("no such route"),
        }
    }
}

/// The newest version of a `per-key` chain.
pub(super) struct KeyedChain<'a> {
    pub control: &'a Control,
    pub chain: &'a Chain,
    pub store: &'a Arc<Store>,
    /// Those whose keys the request concerns. On a standalone host, all.
    pub partitions: Partitions,
}

/// A key's place in a list, which is also the store's order.
fn place(key: &Key) -> (u8, &[u8]) {
    (key.kind() as u8, key.text().as_bytes())
}

/// The cursor at which a list goes on after this key: the least place that is later, in
/// hexadecimal. It has no more of a session's hash than the list shows.
fn cursor_after(key: &Key) -> String {
    let (kind, text) = place(key);
    let cursor = match key.kind() {
        KeyKind::Session => [&[kind], &text[..text.len().min(SHOWN_DIGITS)], &[u8::MAX]].concat(),
        _ => [&[kind], text, &[0]].concat(),
    };
    hex::encode(cursor)
}

fn parse_cursor(cursor: &str) -> Option<(KeyKind, Vec<u8>)> {
    let bytes = hex::decode(cursor).ok()?;
    let (&kind, text) = bytes.split_first()?;
    Some((KeyKind::from_repr(kind)?, text.to_vec()))
}

pub(super) fn checked_key(kind: KeyKind, text: &str) -> Result<Key> {
    Key::new(kind, text.as_bytes()).with_context(|| {
        format!("a key is 1 to {} bytes of text, without control characters", abi::MAX_KEY)
    })
}

impl KeyedChain<'_> {
    pub(super) fn live_keys(&self) -> Vec<LiveKey> {
        let mut live = self.control.registry().live_keys(self.chain.number);
        live.retain(|it| self.partitions.contains(it.key.partition()));
        live
    }

    pub(super) fn end_instance(&self, key: &Key, warning: Warning) -> bool {
        self.control.registry().end_instance(self.chain.number, key, warning)
    }

    /// The key that a user has typed.
    pub(super) fn resolve(&self, typed: &str) -> Result<Key> {
        match typed.split_once(':') {
            None => checked_key(KeyKind::Name, typed),
            Some(("name", text)) => checked_key(KeyKind::Name, text),
            Some(("account", text)) => checked_key(KeyKind::Account, text),
            Some(("session", digits)) => self.find_session(digits),
            Some(_) => bail!(
                "a key with a colon starts with `name:`, `session:` or `account:`.\nPut `name:` before a name that has a colon."
            ),
        }
    }

    /// Up to two of the sessions that start with these digits.
    pub(super) fn find_sessions(&self, digits: &str) -> Result<Vec<Key>> {
        ensure!(
            (MIN_DIGITS..=ALL_DIGITS).contains(&digits.len())
                && digits.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f')),
            "a session is named by the first {MIN_DIGITS} or more hexadecimal digits of its key"
        );
        if digits.len() == ALL_DIGITS {
            return Ok(vec![checked_key(KeyKind::Session, digits)?]);
        }
        let from = (KeyKind::Session, digits.as_bytes());
        let stored = self.store.list(&self.chain.manifest, self.partitions, from, 2)?;
        let live = self.live_keys().into_iter().map(|it| it.key);
        let mut found = (stored.into_iter().map(|it| it.key).chain(live))
            .filter(|key| key.kind() == KeyKind::Session && key.text().starts_with(digits));
        let first = found.next();
        Ok(first.into_iter().chain(found.find(|&other| Some(other) != first)).collect())
    }

    fn find_session(&self, digits: &str) -> Result<Key> {
        let shown = format!("{digits:.SHOWN_DIGITS$}");
        match self.find_sessions(digits)?[..] {
            [key] => Ok(key),
            [] => bail!("there is no key session:{shown}"),
            _ => bail!("several sessions start with {shown}.\nGive more digits."),
        }
    }

    pub(super) fn list(&self, ListRequest { after, limit }: ListRequest) -> Result<Value> {
        ensure!((1..=MAX_PAGE_SIZE).contains(&limit), "a page has 1 to {MAX_PAGE_SIZE} keys");
        let (kind, text) = match after {
            Some(cursor) => parse_cursor(&cursor).context("the cursor is not valid")?,
            None => (KeyKind::Name, Vec::new()),
        };
        let manifest = &self.chain.manifest;
        let mut live = self.live_keys();
        live.retain(|it| place(&it.key) >= (kind as u8, &text));
        if live.len() > limit {
            live.select_nth_unstable_by(limit, |a, b| place(&a.key).cmp(&place(&b.key)));
            live.truncate(limit + 1);
        }
        let stored = self.store.list(manifest, self.partitions, (kind, &text), limit + 1)?;

        let mut rows = BTreeMap::new();
        rows.extend(stored.iter().map(|it| (place(&it.key), (*it, "stored"))));
        let now_s = keys::now_s();
        let expire_after_s = manifest.expire_after_ns.map_or(u64::MAX, seconds);
        for LiveKey { key, is_parked, expires_s, idle_ns } in &live {
            let empty = StoredKey { key: *key, size: 0, used_s: 0, expiry_s: 0 };
            let (row, state) = rows.entry(place(key)).or_insert((empty, ""));
            *state = if *is_parked { "parked" } else { "running" };
            row.used_s = row.used_s.max(now_s.saturating_sub(seconds(*idle_ns)));
            row.expiry_s = row.expiry_s.max(match key.kind() {
                KeyKind::Session => *expires_s,
                _ => row.used_s.saturating_add(expire_after_s),
            });
        }
        let last = rows.values().nth(limit - 1).filter(|_| rows.len() > limit);
        let describe = |(row, state): &(StoredKey, &str)| {
            let mut described = json!({
                "key": row.key.to_string(),
                "size": row.size,
                "last_used": row.used_s,
                "expires": (row.expiry_s != u64::MAX).then_some(row.expiry_s),
                "state": state,
            });
            if self.chain.key_space.is_some() {
                described["next"] = cursor_after(&row.key).into();
            }
            described
        };
        let (count, size) = self.store.totals(self.partitions)?;
        Ok(json!({
            "keys": rows.values().take(limit).map(describe).collect::<Value>(),
            "next": last.map(|(row, _)| cursor_after(&row.key)),
            "count": count,
            "size": size,
        }))
    }

    pub(super) fn end(&self, KeyRequest { key }: KeyRequest) -> Result<Value> {
        let key = self.resolve(&key)?;
        Ok(json!({"key": key.to_string(), "ended": self.end_instance(&key, Warning::Give)}))
    }

    pub(super) fn delete(&self, KeyRequest { key }: KeyRequest) -> Result<Value> {
        let key = self.resolve(&key)?;
        let had_data = self.store.delete(&key)?;
        let had_instance = self.end_instance(&key, Warning::Skip);
        Ok(json!({"key": key.to_string(), "deleted": had_data || had_instance}))
    }

    fn log_out(&self, KeyRequest { key }: KeyRequest) -> Result<Value> {
        let key = self.resolve(&key)?;
        ensure!(
            key.kind() != KeyKind::Name,
            "key {key} is a name, which has no cookies.\nGive a key that starts with `account:` or `session:`."
        );
        self.store.log_out(&key)?;
        self.end_instance(&key, Warning::Give);
        Ok(json!({"key": key.to_string()}))
    }

    pub(super) fn size(&self, KeyRequest { key }: KeyRequest) -> Result<Value> {
        Ok(json!({"size": self.store.size_of(&self.resolve(&key)?)?}))
    }

    pub(super) fn export(&self, KeyFileRequest { key, path, .. }: KeyFileRequest) -> Result<Value> {
        let key = self.resolve(&key)?;
        ensure!(self.store.export(&key, &path)?, "there is no key {key}");
        Ok(json!({"key": key.to_string()}))
    }

    pub(super) fn import(
        &self,
        KeyFileRequest { key, path, replace }: KeyFileRequest,
    ) -> Result<Value> {
        let manifest = &self.chain.manifest;
        ensure!(manifest.storage.is_some(), "chain {} has no `storage`", manifest.name);
        let key = self.resolve(&key)?;
        let size = self.store.import(manifest, &key, &path, replace)?;
        self.end_instance(&key, Warning::Skip);
        Ok(json!({"key": key.to_string(), "size": size}))
    }

    pub(super) fn back_up(&self, FileRequest { path }: FileRequest) -> Result<Value> {
        let (keys, size) = self.store.back_up(self.partitions, &path)?;
        Ok(json!({"keys": keys, "size": size}))
    }

    fn restore(&self, FileRequest { path }: FileRequest) -> Result<Value> {
        let keys = self.store.restore(&path)?;
        for live in self.live_keys() {
            self.end_instance(&live.key, Warning::Skip);
        }
        Ok(json!({"keys": keys}))
    }

    fn bind(&self, BindRequest { account, session }: BindRequest) -> Result<Value> {
        let account = checked_key(KeyKind::Account, &account)?;
        let sessions = self.chain.sessions.as_ref().context("the chain has no sessions")?;
        let now_s = keys::now_s();
        let cookie = sessions.bind(&account, now_s, keys::random()?);
        let mut has_adopted = false;
        if let Some(session) = session.and_then(|it| sessions.key_of(it.as_bytes(), now_s))
            && session.kind() == KeyKind::Session
            && self.store.adopt(&session, &account)?
        {
            has_adopted = true;
            self.end_instance(&session, Warning::Skip);
            self.end_instance(&account, Warning::Skip);
        }
        Ok(json!({
            "cookie": String::from_utf8_lossy(&cookie),
            "max_age": sessions.lifetimes.session_s,
            "adopted": has_adopted,
        }))
    }
}

fn seconds(ns: u64) -> u64 {
    Duration::from_nanos(ns).as_secs()
}
