//! Times a start, one message and a reset, going round a set of sandboxes with the daemon's code.
//!
//! Prints the mean nanoseconds for a cycle, and for making a sandbox. The chain must answer its
//! first datagram with "1\n".

use anyhow::{Context, Result, ensure};
use edged::bundle::Bundle;
use edged::chain::{Chain, Options};
use mma::abi::{self, Header, Peer};
use pool::pipeline::{Outside, Pipeline, Progress};
use pool::{Isolation, Tick};
use std::collections::VecDeque;
use std::path::PathBuf;
use std::time::{Duration, Instant};

#[derive(clap::Args)]
pub struct Arguments {
    bundle: PathBuf,
    isolation: Isolation,
    sandboxes: usize,
    cycles: u32,
}

struct Answered(bool);

impl Outside for Answered {
    fn take(&mut self, _: usize, reply: &mma::Message, _: &mut mma::Producer) {
        self.0 = reply.read(&mut [0; 8]) == b"1\n";
    }
}

fn cycle(mut pipeline: Pipeline) -> Result<Pipeline> {
    pipeline.start(&[], || [7; abi::SEED_SIZE]);
    let inbox = pipeline.inbox(0);
    let peer = Peer { ip_version: 4, ..Peer::default() };
    let opened = inbox.push(Header::new(abi::EVENT_OPEN, 1), &[bytemuck::bytes_of(&peer)]);
    ensure!(opened.and(inbox.push(Header::new(abi::EVENT_DATA, 1), &[b"hi"])).is_ok());
    let mut answered = Answered(false);
    loop {
        match pipeline.advance(Duration::from_secs(1), None, &mut answered) {
            Progress::Idle => break,
            progress => ensure!(matches!(progress, Progress::Busy { .. }), "{progress:?}"),
        }
    }
    ensure!(answered.0, "the instance did not answer as a fresh one");
    ensure!(pipeline.recycle(), "a reset failed");
    Ok(pipeline)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let options = Options {
        isolation: Some(arguments.isolation),
        sockets: true,
        workers: 0,
        ledgers: None,
        cache: PathBuf::new(),
    };
    let bundle = Bundle::open(&arguments.bundle)?;
    let tenant = edged::tenancy::tenant::Tenants::default().enrol(&bundle.manifest)?;
    let chain = Chain::load(bundle, &options, &Default::default(), 0, tenant, |_, _, _| {})?;
    let make = |_| Pipeline::new(&chain.templates, None);
    let start = Instant::now();
    let mut all: VecDeque<_> = (0..arguments.sandboxes).map(make).collect::<Result<_, _>>()?;
    let making = start.elapsed() / arguments.sandboxes as u32;
    let mut tick = Tick::new()?;
    tick.start()?;
    let mut go_round = |cycles: u32| -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..cycles {
            let next = all.pop_front().context("no sandboxes")?;
            all.push_back(cycle(next)?);
        }
        Ok(start.elapsed() / cycles)
    };
    go_round(arguments.sandboxes as u32)?;
    println!("{:?}", [go_round(arguments.cycles)?, making].map(|it| it.as_nanos()));
    Ok(())
}
