//! Paces the requests: decides when each is sent, and when it counts as lost.
//!
//! A request that is due while every client is busy waits for a free client, and that wait counts
//! in its latency.

use crate::clients::{Clients, Completion};
use crate::multi_source::DatagramClients;
use crate::plan::{Plan, Protocol};
use crate::reply::Next;
use crate::sockets::SocketClients;
use crate::statistics::Statistics;
use anyhow::{Result, bail};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// The most requests that are sent before replies are polled for again.
const BURST: u64 = 8;
/// How many clients warm up at once. More would overflow some servers' listen queues.
const WARM_UP_CONCURRENCY: usize = 16;
const MIN_WARM_UP_TIMEOUT_SECONDS: f64 = 5.0;
/// How often all open requests are checked for a timeout.
const TIMEOUT_CHECK_INTERVAL: Duration = Duration::from_millis(50);

/// A part of the load that has statistics of its own: a warm-up, or the measured run.
struct Phase {
    requests: u64,
    /// The most requests that may be open at once.
    concurrency: usize,
    /// Requests a second. Without a rate, a request is due whenever a client is free, until
    /// `seconds` have passed.
    rate: Option<f64>,
    seconds: f64,
    timeout: Duration,
    stops_at_a_loss: bool,
}

impl Phase {
    fn timeout_message(&self) -> String {
        format!("no reply came within {:?}", self.timeout)
    }
}

/// A plan's clients, and the state of their requests.
pub struct Load<'a> {
    plan: &'a Plan,
    clients: Box<dyn Clients + 'a>,
    /// The ids of the clients that have no request open.
    free: VecDeque<usize>,
    /// When each client's open request was due, by the client's id.
    due: Vec<Option<Instant>>,
    /// When a client last became free after all had been busy. A request that was due earlier is
    /// late because of the server, so the generator's own lag counts only from this time.
    unblocked: Instant,
    /// How many clients there have been in all, each with a source of its own.
    pub clients_made: u64,
    statistics: Statistics,
}

impl<'a> Load<'a> {
    /// Makes the clients and warms them up: each gets one reply. If the plan has a new client for
    /// each request, only one request is made.
    pub fn prepare(plan: &'a Plan) -> Result<Self> {
        plan.check()?;
        let mut clients: Box<dyn Clients> = match (plan.protocol, plan.target, plan.sources) {
            (Protocol::Udp, SocketAddr::V4(target), Some(sources)) => {
                Box::new(DatagramClients::new(plan, target, sources)?)
            }
            _ => Box::new(SocketClients::new(plan)?),
        };
        for id in 0..plan.clients {
            clients.renew(id)?;
        }
        let mut load = Self {
            plan,
            clients,
            free: (0..plan.clients).collect(),
            due: vec![None; plan.clients],
            unblocked: Instant::now(),
            clients_made: plan.clients as u64,
            statistics: Statistics::default(),
        };
        // The first request goes alone, since the kernel queues few packets while it resolves the
        // server's link address.
        load.warm_up(1)?;
        if !plan.is_fresh {
            load.warm_up(plan.clients as u64 - 1)?;
        }
        Ok(load)
    }

    /// Makes this many requests, and fails if any is lost.
    fn warm_up(&mut self, requests: u64) -> Result<()> {
        let phase = Phase {
            requests,
            concurrency: WARM_UP_CONCURRENCY,
            rate: None,
            seconds: f64::INFINITY,
            timeout: Duration::from_secs_f64(self.plan.timeout.max(MIN_WARM_UP_TIMEOUT_SECONDS)),
            stops_at_a_loss: true,
        };
        if let Some(problem) = &self.run_phase(&phase)?.problem {
            bail!("{problem}");
        }
        Ok(())
    }

    /// Makes the measured run.
    pub fn run(&mut self) -> Result<&Statistics> {
        let &Plan { clients, rate, seconds, timeout, .. } = self.plan;
        self.run_phase(&Phase {
            requests: self.plan.requests(),
            concurrency: clients,
            rate,
            seconds,
            timeout: Duration::from_secs_f64(timeout),
            stops_at_a_loss: false,
        })
    }

    fn open_requests(&self) -> usize {
        self.due.len() - self.free.len()
    }

    /// Sends and polls, without ever sleeping, until every request of the phase has ended.
    fn run_phase(&mut self, phase: &Phase) -> Result<&Statistics> {
        self.statistics = Statistics::default();
        let start = self.statistics.start;
        let mut completions = Vec::new();
        let mut total = phase.requests;
        let mut issued = 0;
        let mut next_timeout_check = start + TIMEOUT_CHECK_INTERVAL;
        while issued < total || self.open_requests() > 0 {
            if phase.stops_at_a_loss && self.statistics.lost > 0 {
                break;
            }
            let round_start = Instant::now();
            let is_time_up = (round_start - start).as_secs_f64() >= phase.seconds;
            if is_time_up && phase.rate.is_none() {
                total = issued;
            }

            let issued_before = issued;
            while issued < total.min(issued_before + BURST) && self.issue(phase, issued)? {
                issued += 1;
            }
            let has_polled_any = self.clients.poll(&mut completions)?;

            let now = Instant::now();
            for Completion { id, outcome } in completions.drain(..) {
                let outcome = if self.has_timed_out(id, phase, now) {
                    Err(phase.timeout_message())
                } else {
                    outcome.map_err(|error| error.to_string())
                };
                self.end_request(id, outcome, now)?;
            }
            if now >= next_timeout_check {
                next_timeout_check = now + TIMEOUT_CHECK_INTERVAL;
                self.end_timed_out_requests(phase, now)?;
            }
            if issued == issued_before && !has_polled_any && !is_time_up {
                self.statistics.idle += round_start.elapsed();
            }
        }
        Ok(&self.statistics)
    }

    /// Sends the phase's request with this number, or counts it as lost if it has waited too long.
    /// Returns false if the request has to wait: for its time, or for a free client.
    fn issue(&mut self, phase: &Phase, number: u64) -> Result<bool> {
        let now = Instant::now();
        let due = match phase.rate {
            Some(rate) => self.statistics.start + Duration::from_secs_f64(number as f64 / rate),
            None => now,
        };
        if now < due {
            return Ok(false);
        }
        if now - due > phase.timeout {
            self.statistics.lose(|| phase.timeout_message());
            return Ok(true);
        }
        if self.open_requests() >= phase.concurrency {
            return Ok(false);
        }
        let Some(id) = self.free.pop_front() else { bail!("no client is free") };
        self.due[id] = Some(due);
        self.statistics.sent_late(now - due.max(self.unblocked));
        if let Err(error) = self.clients.send_request(id) {
            self.end_request(id, Err(error.to_string()), now)?;
        }
        Ok(true)
    }

    fn has_timed_out(&self, id: usize, phase: &Phase, now: Instant) -> bool {
        self.due[id].is_some_and(|due| now - due > phase.timeout)
    }

    fn end_timed_out_requests(&mut self, phase: &Phase, now: Instant) -> Result<()> {
        for id in 0..self.due.len() {
            if self.has_timed_out(id, phase, now) {
                self.end_request(id, Err(phase.timeout_message()), now)?;
            }
        }
        Ok(())
    }

    /// Records the outcome of a client's request, and frees the client. A client that lost its
    /// reply is replaced, so that a late reply is not taken for the next request's.
    fn end_request(
        &mut self,
        id: usize,
        outcome: Result<Next, String>,
        now: Instant,
    ) -> Result<()> {
        if self.plan.is_fresh || outcome != Ok(Next::AskAgain) {
            self.clients.renew(id)?;
            self.clients_made += 1;
        }
        // A connection can also fail between two requests.
        let Some(due) = self.due[id].take() else { return Ok(()) };
        match outcome {
            Ok(_) => self.statistics.answered(due, now),
            Err(reason) => self.statistics.lose(|| reason),
        }
        if self.free.is_empty() {
            self.unblocked = now;
        }
        self.free.push_back(id);
        Ok(())
    }
}
