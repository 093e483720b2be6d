//! Takes the `http` stage's record of each request: counts it, and queues it for the access log.

use super::closed_flows::ConnId;
use super::flows::ShardFlows;
use super::scope::Scope;
use crate::telemetry::access_log::{Sender, Stamp};
use crate::telemetry::counters::Count;
use mma::abi;
use std::net::IpAddr;
use switch::{Dropped, FlowKey};

/// The status that `http` gives a request that ended before its response began.
const ABANDONED: u16 = 499;

/// Where and when a record came from, as the host knows it.
pub struct Origin {
    pub group: usize,
    /// The client's connection. Only its number is the guest's word.
    pub conn: ConnId,
    /// The address of the client for which the instance was started, unless it is shared.
    pub client: Option<IpAddr>,
    pub now_ns: u64,
}

pub struct Responses {
    scope: Scope,
    /// For each group, whether it has the `http` stage. No other group may send records.
    has_http: Vec<bool>,
    /// `None` if the chain keeps no access log.
    access_log: Option<Sender>,
}

impl Responses {
    pub fn new(scope: Scope, access_log: Option<Sender>) -> Self {
        let groups = scope.chain.manifest.groups.iter();
        let has_http =
            groups.map(|group| group.stages.iter().any(|stage| stage.is_http())).collect();
        Self { scope, has_http, access_log }
    }

    /// Takes the body of an `EVENT_RESPONSE`, whose length the MMA has checked.
    pub fn add(
        &mut self,
        origin: Origin,
        record: &[u8],
        flows: &ShardFlows,
    ) -> Result<(), Dropped> {
        if !self.has_http[origin.group] {
            return Err(Dropped::Forged);
        }
        let response: abi::Response = bytemuck::pod_read_unaligned(&record[..abi::RESPONSE_SIZE]);
        let class = Count::of_status(response.status);
        let counters = self.scope.counters();
        counters.add(class, 1);
        if response.status == ABANDONED {
            counters.add(Count::AbandonedRequests, 1);
        } else {
            self.scope.chain.recent_responses.add(matches!(class, Count::Responses5xx));
        }

        let Some(access_log) = &mut self.access_log else { return Ok(()) };
        let (address, port) = match flows.find_client(origin.conn) {
            Some(key) => (key.client, key.client_port),
            None => (origin.client.map(FlowKey::octets).unwrap_or_default(), 0),
        };
        let stamp = Stamp { time_ns: origin.now_ns, address, port, ..Stamp::default() };
        if access_log.push(&stamp, record).is_err() {
            counters.add(Count::AccessLinesLost, 1);
        }
        Ok(())
    }

    /// Whether the shard's instances must wait, so that the access log's writer can catch up.
    pub fn must_wait(&mut self, now_ns: u64) -> bool {
        self.access_log.as_mut().is_some_and(|log| log.must_wait(now_ns))
    }

    /// Takes the processor time that the writer has spent on this shard since the last call.
    pub fn take_cost_ns(&self) -> u64 {
        self.access_log.as_ref().map_or(0, Sender::take_cost_ns)
    }
}
