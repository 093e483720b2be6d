//! The routes that only a host in a host pool has: its links to the other hosts, its lease, its key
//! spaces and its moves.

use crate::control::http::Request;
use crate::control::protocol::{ChainRequest, KeySpaceRequest, LeaseRequest, LogoutsRequest};
use crate::control::state::Control;
use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

impl Control {
    pub(super) fn route_for_host_pool(&self, route: &str, request: &mut Request) -> Result<Value> {
        let spaces = &self.loader.options.key_spaces;
        match route {
            "/peers" => {
                let port = self.peers.join(request.json()?)?;
                self.registry().publish_key_spaces();
                return Ok(json!({ "port": port }));
            }
            "/peers/addresses" => self.peers.set_addresses(&request.json()?)?,
            "/lease" => {
                let LeaseRequest { until_ns } = request.json()?;
                spaces.membership.set_lease(until_ns);
            }
            "/keyspace" => {
                let KeySpaceRequest { chain, definition } = request.json()?;
                let space = spaces.get_or_add(&chain).context("this host is in no host pool")?;
                let is_new = !space.is_defined();
                space.define(definition)?;
                if is_new {
                    self.registry().publish_key_spaces();
                }
                // A worker then ends its instances of the partitions that have been lost.
                self.workers.iter().for_each(|worker| worker.commands.wake_worker());
            }
            "/keyspace/logouts" => {
                let LogoutsRequest { chain, logouts } = request.json()?;
                let space = spaces.get(&chain);
                space
                    .with_context(|| format!("{chain} has no key space"))?
                    .add_logouts(&logouts)?;
            }
            "/keyspace/remove" => {
                let ChainRequest { chain } = request.json()?;
                spaces.get(&chain).inspect(|space| space.remove());
                self.registry().publish_key_spaces();
            }
            "/move/keys" => return Ok(json!(self.move_keys(&request.json()?))),
            "/move/clients" => return Ok(json!(self.move_clients(&request.json()?)?)),
            _ => bail!("no such route"),
        }
        Ok(Value::Null)
    }
}
