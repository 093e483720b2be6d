//! The routes under `/keys`, from which a host pool's agents make the actions of `instances`.
//!
//! These are the *steps*. Each body has a `Share`, and is refused unless this host owns all of that.
//!
//! | Route | More in the body | Reply |
//! | --- | --- | --- |
//! | `/list` | `ListRequest` | As `instances` gives, but each row also has the `next` after it |
//! | `/find` | `KeyRequest`, with the start of a session | Up to two sessions, with all digits |
//! | `/totals` | | `count`, `size` |
//! | `/size`, `/export`, `/end`, `/delete`, `/import`, `/backup` | As for `instances` | Likewise |
//! | `/restore` | `FileRequest`, with one partition's part | null |
//! | `/bind` | `BindRequest` | `cookie`, `max_age`, and the `session` that could be adopted |
//! | `/hold`, `/give`, `/release`, `/forget` | `AdoptionRequest` | `adopted` for `/give` |
//!
//! These need no partition, and no chain to be loaded.
//!
//! | Route | Body | Reply |
//! | --- | --- | --- |
//! | `/stored` | `Share` | The `count`, `size` and `cost` of the keys in the object store |
//! | `/purge` | `Share` | null, once the store's objects are deleted |
//! | `/split` | `SplitRequest` | `secret`, `logouts`, `keys`, and the `partitions` that have a part |
//! | `/join` | `JoinRequest` | `keys` |
//! | `/usage` | By tenant, the bytes of its quota that are taken elsewhere | The same for this host |

use super::instances::{KeyedChain, checked_key};
use crate::control::protocol::{BindRequest, FileRequest, KeyRequest};
use crate::control::state::Control;
use crate::datapath::shard::Warning;
use crate::keys::{self, KeyKind, Logout, Partition, SessionSecret};
use crate::storage::backup_parts::{self, BackupHeader};
use crate::storage::{self, Adoption, KEY_COST, Stores};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, from_value, json};
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;

/// The agent knows this refusal by its start, and then asks another host.
const NOT_OWNED: &str = "this host does not own those keys now";

/// Some partitions of one store.
#[derive(Deserialize)]
struct Share {
    /// As `tenant/name`.
    chain: String,
    store_id: String,
    /// Each partition, with the epoch in which this host has to own it.
    epochs: Vec<(Partition, u64)>,
}

#[derive(Deserialize)]
struct AdoptionRequest {
    /// The adoption's id.
    adoption: String,
    /// The session, or the account.
    key: String,
    /// The entries file, for `/hold` and `/give`.
    #[serde(default)]
    path: PathBuf,
    /// For `/release`.
    #[serde(default)]
    is_adopted: bool,
}

#[derive(Deserialize)]
struct SplitRequest {
    path: PathBuf,
    /// For the parts.
    folder: PathBuf,
}

#[derive(Deserialize)]
struct JoinRequest {
    parts: Vec<PathBuf>,
    #[serde(with = "hex")]
    secret: SessionSecret,
    logouts: Vec<(u64, u64)>,
    path: PathBuf,
}

fn split(SplitRequest { path, folder }: SplitRequest) -> Result<Value> {
    let (header, counts) = backup_parts::split(&path, &folder)?;
    Ok(json!({
        "secret": hex::encode(header.secret),
        "logouts": header.logouts.iter().map(|it| json!([it.id, it.until_s])).collect::<Value>(),
        "keys": counts.values().sum::<u64>(),
        "partitions": counts.into_keys().collect::<Value>(),
    }))
}

fn join(JoinRequest { parts, secret, logouts, path }: JoinRequest) -> Result<Value> {
    let logouts = logouts.into_iter().map(|(id, until_s)| Logout { id, until_s }).collect();
    Ok(json!({"keys": backup_parts::join(&BackupHeader { secret, logouts }, &parts, &path)?}))
}

fn reach_objects(stores: &Stores, action: &str, share: &Share) -> Result<Value> {
    let (tenant, name) = share.chain.split_once('/').context("a chain is named as tenant/name")?;
    if action == "/purge" {
        stores.purge_objects(tenant, name, &share.store_id)?;
        return Ok(Value::Null);
    }
    let (count, size) = stores.stored_totals(tenant, name, &share.store_id)?;
    Ok(json!({"count": count, "size": size, "cost": size + count * KEY_COST}))
}

impl Control {
    /// `action` is the rest of the route after `/keys`.
    pub(super) fn route_pooled_keys(&self, action: &str, body: Value) -> Result<Value> {
        let stores = self.released_stores()?;
        match action {
            "/split" => split(from_value(body)?),
            "/join" => join(from_value(body)?),
            "/usage" => Ok(self.exchange_usage(&from_value(body)?)),
            "/stored" | "/purge" => reach_objects(stores, action, &from_value(body)?),
            _ => self.do_step(action, &Share::deserialize(&body)?, body),
        }
    }

    fn exchange_usage(&self, elsewhere: &BTreeMap<String, u64>) -> Value {
        let tenants = self.loader.tenants();
        let here = tenants.all.iter().map(|tenant| {
            let bytes = elsewhere.get(&tenant.name).copied().unwrap_or(0);
            // A decrease wraps around, and so does the addition.
            let change = bytes.wrapping_sub(tenant.stored_elsewhere.swap(bytes, SeqCst));
            let all = tenant.stored_bytes.fetch_add(change, SeqCst).wrapping_add(change);
            (tenant.name.clone(), all.saturating_sub(bytes))
        });
        here.collect()
    }

    fn do_step(&self, action: &str, share: &Share, body: Value) -> Result<Value> {
        let chain = self.newest_named(&share.chain).context(NOT_OWNED)?;
        let parts = Option::zip(chain.key_space.as_ref(), chain.store.as_ref());
        let (space, open) = parts.context(NOT_OWNED)?;
        let is_owner = || {
            space.store_id().as_ref() == Some(&share.store_id)
                && share.epochs.iter().all(|&(it, epoch)| space.local_epoch(it) == Some(epoch))
        };
        ensure!(is_owner(), NOT_OWNED);
        let partitions = share.epochs.iter().map(|&(partition, _)| partition).collect();
        let keyed = KeyedChain { control: self, chain: &chain, store: &open.store, partitions };
        let key = body["key"].as_str().map(str::to_owned);
        let answer = keyed.do_step(action, body);
        // A change that may have been made has fenced the key's instance.
        let error = answer.as_ref().err().and_then(anyhow::Error::downcast_ref);
        if let (Some(storage::Error::Uncertain(_)), Some(key)) = (error, key) {
            keyed.end_instance(&keyed.resolve(&key)?, Warning::Skip);
        }
        // The object store has the last word on these two, and they must not be done twice. Any other
        // step may have looked at a partition that was leaving.
        ensure!(matches!(action, "/delete" | "/import") || is_owner(), NOT_OWNED);
        answer
    }
}

impl KeyedChain<'_> {
    fn do_step(&self, action: &str, body: Value) -> Result<Value> {
        match action {
            "/list" => self.list(from_value(body)?),
            "/find" => {
                let KeyRequest { key } = from_value(body)?;
                let found = self.find_sessions(key.strip_prefix("session:").unwrap_or_default())?;
                Ok(found.iter().map(|key| format!("session:{}", key.text())).collect())
            }
            "/totals" => {
                let (count, size) = self.store.totals(self.partitions)?;
                Ok(json!({"count": count, "size": size}))
            }
            "/size" => self.size(from_value(body)?),
            "/export" => self.export(from_value(body)?),
            "/end" => self.end(from_value(body)?),
            "/delete" => self.delete(from_value(body)?),
            "/import" => self.import(from_value(body)?),
            "/backup" => self.back_up(from_value(body)?),
            "/restore" => self.restore_part(from_value(body)?),
            "/bind" => self.mint(from_value(body)?),
            "/hold" | "/give" | "/release" | "/forget" => self.adopt(action, from_value(body)?),
            _ => bail!("no such route"),
        }
    }

    fn restore_part(&self, FileRequest { path }: FileRequest) -> Result<Value> {
        let partition = self.partitions.iter().next().context("a part is for one partition")?;
        let result = self.store.restore_part(partition, &path);
        for live in self.live_keys() {
            self.end_instance(&live.key, Warning::Skip);
        }
        result?;
        Ok(Value::Null)
    }

    fn mint(&self, BindRequest { account, session }: BindRequest) -> Result<Value> {
        let account = checked_key(KeyKind::Account, &account)?;
        let sessions = self.chain.sessions.as_ref().context("the chain has no sessions")?;
        let now_s = keys::now_s();
        let session = session.and_then(|it| sessions.key_of(it.as_bytes(), now_s));
        let session = session.filter(|key| key.kind() == KeyKind::Session);
        Ok(json!({
            "cookie": String::from_utf8_lossy(&sessions.bind(&account, now_s, keys::random()?)),
            "max_age": sessions.lifetimes.session_s,
            "session": session.map(|key| format!("session:{}", key.text())),
        }))
    }

    fn adopt(&self, action: &str, request: AdoptionRequest) -> Result<Value> {
        let adoption = Adoption { store: self.store, id: &request.adoption };
        let key = self.resolve(&request.key)?;
        let has_changed = match action {
            "/hold" => adoption.hold(&key)?,
            "/give" => adoption.give(&key, &request.path)?,
            "/release" if !request.is_adopted => adoption.give_back(&self.chain.manifest, &key)?,
            "/release" => adoption.discard(&key).map(|()| false)?,
            _ => adoption.forget(&key).map(|()| false)?,
        };
        if has_changed {
            self.end_instance(&key, Warning::Skip);
        }
        if action == "/hold" {
            adoption.copy(&key, &request.path)?;
        }
        Ok(if action == "/give" { json!({"adopted": has_changed}) } else { Value::Null })
    }
}
