//! When requests leave, and when they count as lost.
//!
//! A request that is due while every client is busy waits for one, and that wait is in its time.

use crate::plan::Protocol;
use crate::{Clients, Next, Plan, Statistics, multi_source::Datagrams, sockets::Sockets};
use anyhow::{Result, bail};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

/// Requests sent before it looks for replies again.
const BURST: usize = 8;
/// Clients that get acquainted at once. More would overflow some servers' listen queues.
const ACQUAINTING: usize = 16;
const ACQUAINTING_TIMEOUT: f64 = 5.0;
const CHECK_EVERY: Duration = Duration::from_millis(50);

struct Stretch {
    requests: u64,
    at_once: usize,
    rate: Option<f64>,
    seconds: f64,
    timeout: Duration,
    stops_at_a_loss: bool,
}

pub struct Load<'a> {
    plan: &'a Plan,
    clients: Box<dyn Clients + 'a>,
    free: VecDeque<usize>,
    /// When each client's open request was due.
    due: Vec<Option<Instant>>,
    /// When a client last became free while none was.
    unblocked: Instant,
    /// The clients that there have been, each with a source of its own.
    pub made: u64,
    statistics: Statistics,
}

impl<'a> Load<'a> {
    /// Has each client that stays get one reply, or else one client that leaves.
    pub fn prepare(plan: &'a Plan) -> Result<Self> {
        plan.check()?;
        let mut clients: Box<dyn Clients> = match (plan.protocol, plan.target, plan.sources) {
            (Protocol::Udp, SocketAddr::V4(target), Some(sources)) => {
                Box::new(Datagrams::new(plan, target, sources)?)
            }
            _ => Box::new(Sockets::new(plan)?),
        };
        (0..plan.clients).try_for_each(|id| clients.renew(id))?;
        let mut load = Self {
            plan,
            clients,
            free: (0..plan.clients).collect(),
            due: vec![None; plan.clients],
            unblocked: Instant::now(),
            made: plan.clients as u64,
            statistics: Statistics::default(),
        };
        // The first goes alone, since few packets can wait for an address to be resolved.
        for requests in [1, if plan.is_fresh { 0 } else { plan.clients as u64 - 1 }] {
            let stretch = Stretch {
                requests,
                at_once: ACQUAINTING,
                rate: None,
                seconds: f64::INFINITY,
                timeout: Duration::from_secs_f64(plan.timeout.max(ACQUAINTING_TIMEOUT)),
                stops_at_a_loss: true,
            };
            if let Some(problem) = &load.go(&stretch)?.problem {
                bail!("{problem}");
            }
        }
        Ok(load)
    }

    pub fn run(&mut self) -> Result<&Statistics> {
        let &Plan { clients, rate, seconds, timeout, .. } = self.plan;
        self.go(&Stretch {
            requests: self.plan.requests(),
            at_once: clients,
            rate,
            seconds,
            timeout: Duration::from_secs_f64(timeout),
            stops_at_a_loss: false,
        })
    }

    fn busy(&self) -> usize {
        self.due.len() - self.free.len()
    }

    fn go(&mut self, stretch: &Stretch) -> Result<&Statistics> {
        self.statistics = Statistics::default();
        let (start, mut ended) = (self.statistics.start, Vec::new());
        let (mut number, mut requests, mut check) = (0, stretch.requests, start + CHECK_EVERY);
        let too_late = || format!("no reply came within {:?}", stretch.timeout);
        while (number < requests || self.busy() > 0)
            && !(stretch.stops_at_a_loss && self.statistics.lost > 0)
        {
            let (began, before) = (Instant::now(), number);
            let is_over = (began - start).as_secs_f64() >= stretch.seconds;
            if is_over && stretch.rate.is_none() {
                requests = number;
            }
            while number < requests && number < before + BURST as u64 {
                let now = Instant::now();
                let due = stretch
                    .rate
                    .map_or(now, |rate| start + Duration::from_secs_f64(number as f64 / rate));
                if now < due {
                    break;
                } else if now - due > stretch.timeout {
                    self.statistics.lose(too_late);
                } else if self.busy() < stretch.at_once {
                    self.ask(due, now)?;
                } else {
                    break;
                }
                number += 1;
            }
            let has_worked = self.clients.poll(&mut ended)? || number > before;
            let now = Instant::now();
            for (id, outcome) in ended.drain(..) {
                let is_late = self.due[id].is_some_and(|due| now - due > stretch.timeout);
                self.end(
                    id,
                    if is_late { Err(too_late()) } else { outcome.map_err(|it| it.to_string()) },
                    now,
                )?;
            }
            if now >= check {
                check = now + CHECK_EVERY;
                for id in 0..self.due.len() {
                    if self.due[id].is_some_and(|due| now - due > stretch.timeout) {
                        self.end(id, Err(too_late()), now)?;
                    }
                }
            }
            if !has_worked && !is_over {
                self.statistics.idle += began.elapsed();
            }
        }
        Ok(&self.statistics)
    }

    fn ask(&mut self, due: Instant, now: Instant) -> Result<()> {
        let Some(id) = self.free.pop_front() else { bail!("no client is free") };
        self.due[id] = Some(due);
        self.statistics.sent_late(now - due.max(self.unblocked));
        self.clients.ask(id).or_else(|error| self.end(id, Err(error.to_string()), now))
    }

    /// A client that lost a reply is replaced, so that a late one is not taken for the next.
    fn end(&mut self, id: usize, outcome: Result<Next, String>, now: Instant) -> Result<()> {
        if self.plan.is_fresh || outcome != Ok(Next::AskAgain) {
            self.clients.renew(id)?;
            self.made += 1;
        }
        let Some(due) = self.due[id].take() else { return Ok(()) };
        match outcome {
            Ok(_) => self.statistics.answered(due, now),
            Err(why) => self.statistics.lose(|| why),
        }
        if self.free.is_empty() {
            self.unblocked = now;
        }
        self.free.push_back(id);
        Ok(())
    }
}
