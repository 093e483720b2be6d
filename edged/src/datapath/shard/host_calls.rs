//! Takes the host calls that leave an instance during its turn. It checks that the group has been
//! granted the service, and answers the call or passes it to the service's thread.
//!
//! The guest wrote the whole call, so all that limits it is kept here and in the flow table.

use super::egress::Egress;
use super::pending_calls::Caller;
use crate::bundle::manifest::Service;
use crate::services::call::{self, Failure};
use crate::services::granted_to;
use crate::services::tls::{Answer, Tickets, Tls};
use crate::telemetry::counters::Count;
use crate::telemetry::log_queue::Event;
use mma::abi::{self, Header, LedgerRequest};
use mma::{Full, Message, Producer};
use std::time::{SystemTime, UNIX_EPOCH};
use switch::{Dropped, Handshake};

/// The most calls that are taken in one turn, since a worker spends tens of microseconds on some.
const CALLS_PER_TURN: u32 = 64;

/// What has become of a call that was carried out.
#[expect(clippy::large_enum_variant, reason = "a worker may not allocate")]
enum Outcome {
    Answered(Answer),
    /// Another thread will answer.
    Pending,
}

impl Egress<'_> {
    /// Acts on an `EVENT_CALL`. `inbox` has room for an answer of `abi::QUICK_ANSWER` bytes.
    pub(super) fn take_call(
        &mut self,
        group: usize,
        message: &Message,
        inbox: &mut Producer,
    ) -> Result<(), Dropped> {
        let header = Header {
            kind: message.header.kind,
            ..Header::new(abi::EVENT_CALL, message.header.conn)
        };
        let caller = Caller { instance: self.instance, group, header };
        self.calls_taken += 1;
        let scratch = std::mem::take(&mut self.scratch);
        let result = self.carry_out(caller, message.read(scratch));
        self.scratch = scratch;
        let body = match &result {
            Ok(Outcome::Pending) => {
                *self.own_pending_calls += 1;
                return Ok(());
            }
            Ok(Outcome::Answered(answer)) => &answer[..],
            Err(_) => &[],
        };
        let header = Header { more: call::status(&result), ..header };
        inbox.push(header, &[body]).map_err(|Full| Dropped::RingFull)?;
        match result {
            Err(Failure::Refused) => Err(Dropped::Forged),
            Err(Failure::Busy) => Err(Dropped::ServiceBusy),
            _ => Ok(()),
        }
    }

    /// Acts on an `EVENT_LEDGER`, which is how a bundle without host calls uses the ledger.
    pub(super) fn take_ledger_message(
        &mut self,
        group: usize,
        message: &Message,
        inbox: &mut Producer,
    ) -> Result<(), Dropped> {
        if self.scope.chain.manifest.has_host_calls() {
            return Err(Dropped::Forged);
        }
        let mut request = [0; abi::ASK_SIZE];
        let answer = self.ask_ledger(group, message.read(&mut request)).or(Err(Dropped::Forged))?;
        inbox.push(Header::new(abi::EVENT_LEDGER, 0), &[&answer]).map_err(|Full| Dropped::RingFull)
    }

    fn carry_out(&mut self, caller: Caller, request: &[u8]) -> Result<Outcome, Failure> {
        let scope = self.scope;
        let tls = granted_to(&scope.chain.services.tls, caller.group).ok_or(Failure::Refused);
        match caller.header.kind {
            abi::CALL_READ | abi::CALL_WRITE => self.ask_store(caller, request),
            _ if self.calls_taken > CALLS_PER_TURN => Err(Failure::Busy),
            abi::CALL_LEDGER => self.ask_ledger(caller.group, request).map(Outcome::Answered),
            abi::CALL_SIGN_1_2 | abi::CALL_SIGN_1_3 => self.sign(tls?, caller, request),
            abi::CALL_CHECK_TICKET | abi::CALL_RESUME | abi::CALL_SEAL_TICKET => {
                let tickets = tls?.tickets.as_ref().ok_or(Failure::Refused)?;
                self.use_tickets(tickets, caller.header, request).map(Outcome::Answered)
            }
            _ => Err(Failure::Refused),
        }
    }

    /// Whether the instance may pass one more call to another thread. A shared instance takes no
    /// other instance's room, so only the shard's own bound holds for it.
    fn has_room_for_pending_call(&self) -> bool {
        self.scope.chain.is_shared() || (*self.own_pending_calls as usize) < abi::PENDING_CALLS
    }

    fn ask_store(&mut self, caller: Caller, request: &[u8]) -> Result<Outcome, Failure> {
        let is_granted =
            self.scope.chain.manifest.group_with(Service::Storage) == Some(caller.group);
        let key_use = self.key_use.filter(|_| is_granted).ok_or(Failure::Refused)?;
        let may_call = self.calls_taken <= CALLS_PER_TURN && self.has_room_for_pending_call();
        self.pending_calls.ask_store(caller, key_use, request, may_call)?;
        Ok(Outcome::Pending)
    }

    fn ask_ledger(&self, group: usize, request: &[u8]) -> Result<Answer, Failure> {
        let ledger =
            granted_to(&self.scope.chain.services.ledger, group).ok_or(Failure::Refused)?;
        let mut request: LedgerRequest =
            bytemuck::try_pod_read_unaligned(request).or(Err(Failure::Refused))?;
        ledger.answer(&mut request);
        if let Some(error) = ledger.take_failure() {
            let _ = self.log_line(group, Event::LedgerNotStored(error));
        }
        Answer::try_from(bytemuck::bytes_of(&request)).or(Err(Failure::Failed))
    }

    /// The id of the flow that a call names, if that is a TCP connection that a client of this
    /// instance has completed, and its handshake has got exactly as far as `expected`.
    fn connection_at(&self, header: Header, expected: Handshake) -> Result<u32, Failure> {
        // The guest may not have heard yet that the connection has closed.
        let table = &self.flows.table;
        let id = table.find_conn(self.instance, header.conn).ok_or(Failure::Failed)?;
        let flow = &table[id];
        if flow.closed {
            return Err(Failure::Failed);
        }
        let is_accepted = flow.key.is_tcp() && !header.is_backend() && !flow.is_half_open;
        if is_accepted && flow.handshake == expected { Ok(id) } else { Err(Failure::Refused) }
    }

    fn sign(&mut self, tls: &Tls, caller: Caller, request: &[u8]) -> Result<Outcome, Failure> {
        let flow = self.connection_at(caller.header, Handshake::Unproven)?;
        let signing = tls.check_signing(caller.header.kind, request)?;
        let outcome = if signing.is_quick() {
            Outcome::Answered(signing.sign()?)
        } else if !self.has_room_for_pending_call() {
            return Err(Failure::Busy);
        } else {
            self.pending_calls.ask_signer(caller, request)?;
            Outcome::Pending
        };
        let is_1_3 = caller.header.kind == abi::CALL_SIGN_1_3;
        self.flows.table[flow].handshake = if is_1_3 { Handshake::Proven } else { Handshake::Over };
        self.scope.counters().add(Count::TlsSignatures, 1);
        Ok(outcome)
    }

    fn use_tickets(
        &mut self,
        tickets: &Tickets,
        header: Header,
        request: &[u8],
    ) -> Result<Answer, Failure> {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs());
        if header.kind == abi::CALL_SEAL_TICKET {
            let flow = self.connection_at(header, Handshake::Proven)?;
            self.flows.table[flow].handshake = Handshake::Over;
            return tickets.seal(request, now);
        }
        let flow = self.connection_at(header, Handshake::Unproven)?;
        if header.kind == abi::CALL_CHECK_TICKET {
            return tickets.check(request, now);
        }
        // A connection has one try.
        self.flows.table[flow].handshake = Handshake::Over;
        let handshake_secret = tickets.resume(request, now)?;
        self.flows.table[flow].handshake = Handshake::Proven;
        self.scope.counters().add(Count::TlsResumptions, 1);
        Ok(handshake_secret)
    }
}
