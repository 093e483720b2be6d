//! Takes a booting guest to the point where it can have a client: waits until it listens, and is
//! the client of its warm-up. This blocks, so it runs on a helper thread and never on a worker.

use super::relay::Relay;
use super::settings::Settings;
use crate::{Outcome, Sandbox};
use mma::abi::{self, Header, Peer};
use std::time::{Duration, Instant};

struct Start<'a> {
    relay: &'a mut Relay,
    deadline: Instant,
    log: &'a mut dyn FnMut(&[u8]),
}

/// `log` gets each line of the console. An error completes a sentence whose subject is the program.
pub(super) fn start(
    relay: &mut Relay,
    settings: &Settings,
    timeout: Duration,
    log: &mut dyn FnMut(&[u8]),
) -> Result<(), String> {
    let port = settings.network.port;
    let mut start = Start { relay, deadline: Instant::now() + timeout, log };
    while !start.relay.is_ready {
        start.wait().ok_or_else(|| {
            format!(
                "did not listen on port {port} within its `start_timeout` of {timeout:?}\n\
                 It may have exited, which some kernels do not report."
            )
        })?;
        start.exchange(0)?;
    }
    for (conn, target) in (1..).zip(
        settings
            .warm_up
            .iter()
            .flat_map(|warm_up| std::iter::repeat_n(&warm_up.target, warm_up.times as usize)),
    ) {
        start.send_request(conn, target);
        while !start.exchange(conn)? {
            start.wait().ok_or_else(|| {
                format!(
                    "did not answer the warm-up {target} within its `start_timeout` of {timeout:?}"
                )
            })?;
        }
        start.send(Header::new(abi::EVENT_CLOSE, conn), &[]);
    }
    start.exchange(0).map(drop)
}

impl Start<'_> {
    /// Waits for the guest's output. Returns `None` once the time is up.
    fn wait(&mut self) -> Option<()> {
        let left = self.deadline.checked_duration_since(Instant::now())?;
        if self.relay.mailbox().inbox.is_empty() {
            self.relay.wait(left + Duration::from_millis(1));
        }
        Some(())
    }

    fn send(&mut self, header: Header, body: &[u8]) {
        // The inbox is emptied after every few messages, so it has room.
        let _ = self.relay.mailbox().inbox.push(header, &[body]);
    }

    fn send_request(&mut self, conn: u32, target: &str) {
        let peer = Peer { protocol: libc::IPPROTO_TCP as u8, ..Peer::default() };
        self.send(Header::new(abi::EVENT_OPEN, conn), bytemuck::bytes_of(&peer));
        let request =
            format!("GET {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n");
        self.send(Header::new(abi::EVENT_DATA, conn), request.as_bytes());
    }

    /// Runs the relay once, and discards what the guest has sent on `conn`. Returns whether the
    /// guest has ended that connection.
    fn exchange(&mut self, conn: u32) -> Result<bool, String> {
        let outcome = self.relay.run(Duration::ZERO);
        let mailbox = self.relay.mailbox();
        let mut has_ended = false;
        let mut credit = 0;
        // The log is read even after a fault, which it may explain.
        let read = mailbox.inbox.sync().and(mailbox.outbox.sync()).and_then(|()| {
            mailbox.empty_outbox(None, None, |message, _| match message.header.event {
                abi::EVENT_LOG => (self.log)(message.read(&mut [0; abi::MAX_LOG])),
                _ if message.header.conn != conn => {}
                abi::EVENT_DATA => credit += message.header.len + abi::SLOT as u32,
                abi::EVENT_END | abi::EVENT_CLOSE => has_ended = true,
                _ => {}
            })
        });
        if let Outcome::Faulted(fault) = outcome {
            return Err(fault.to_string());
        }
        read.map_err(|corrupt| corrupt.to_string())?;
        if credit > 0 {
            self.send(Header::new(abi::EVENT_CREDIT, conn), &credit.to_le_bytes());
        }
        Ok(has_ended)
    }
}
