//! `edged-load`, the load generator that `edgectl bench` runs. It is not a public interface.
//!
//! Without an argument, it talks to its parent in lines:
//!
//! 1. It reads a `Plan` as JSON, warms up, and prints `ready`.
//! 2. It reads any line, which starts the clock.
//! 3. It prints the statistics as JSON. Its clients stay connected until its input ends.
//!
//! With a port as its argument, it is a UDP and TCP echo server, for the far side of a middlebox.

use anyhow::{Context, Result};
use load::{Load, Plan};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use std::io::{self, Write};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::{process::ExitCode, thread};

fn next_line() -> Result<String> {
    Ok(io::stdin().lines().next().context("its input has ended")??)
}

fn generate() -> Result<()> {
    let plan: Plan = serde_json::from_str(&next_line()?)?;
    let mut load = Load::prepare(&plan)?;
    writeln!(io::stdout(), "ready")?;
    next_line()?;
    let mut report = load.run()?.report(plan.seconds);
    report["clients"] = load.clients_made.into();
    writeln!(io::stdout(), "{report}")?;
    wait_for_end_of_input()
}

fn wait_for_end_of_input() -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    Ok(())
}

/// Echoes datagrams and streams on this port, until standard input ends.
fn echo(port: u16) -> Result<()> {
    let address = (Ipv4Addr::UNSPECIFIED, port);
    let datagrams = UdpSocket::bind(address)?;
    let streams = TcpListener::bind(address)?;
    thread::spawn(move || {
        let mut buffer = vec![0; 1 << 16];
        while let Ok((len, source)) = datagrams.recv_from(&mut buffer) {
            let _ = datagrams.send_to(&buffer[..len], source);
        }
    });
    thread::spawn(move || {
        for stream in streams.incoming().flatten() {
            let _ = stream.set_nodelay(true);
            let _ = thread::Builder::new().spawn(move || io::copy(&mut &stream, &mut &stream));
        }
    });
    writeln!(io::stdout(), "ready")?;
    wait_for_end_of_input()
}

fn execute() -> Result<()> {
    // Each client may need a socket of its own.
    let (_, hard_limit) = getrlimit(Resource::RLIMIT_NOFILE)?;
    setrlimit(Resource::RLIMIT_NOFILE, hard_limit, hard_limit)?;
    match std::env::args().nth(1) {
        Some(port) => echo(port.parse()?),
        None => generate(),
    }
}

fn main() -> ExitCode {
    match execute() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        }
    }
}
