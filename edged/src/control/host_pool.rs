//! The routes that only a host in a host pool has: its links to the other hosts, its lease and its key
//! spaces.

use crate::control::http::Request;
use crate::control::protocol::{ChainRequest, KeySpaceRequest, LeaseRequest, LogoutsRequest};
use crate::control::state::Control;
use anyhow::{Context, Result, bail};
use serde_json::Value;

impl Control {
    pub(super) fn route_for_host_pool(&self, route: &str, request: &mut Request) -> Result<Value> {
        let spaces = &self.loader.options.key_spaces;
        match route {
            "/lease" => {
                let LeaseRequest { until_ns } = request.json()?;
                spaces.membership.set_lease(until_ns);
            }
            "/keyspace" => {
                let KeySpaceRequest { chain, definition } = request.json()?;
                let space = spaces.get_or_add(&chain).context("this host is in no host pool")?;
                space.define(definition)?;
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
            }
            _ => bail!("no such route"),
        }
        Ok(Value::Null)
    }
}
