//! Times an instance's whole life cycle: a start, one message and a reset. It uses the daemon's
//! code, and takes a set of sandboxes round robin.
//!
//! Prints `[CYCLE, MAKING]`: the mean nanoseconds for a cycle, and for making a sandbox. The chain
//! must answer its first datagram with "1\n", which shows that each reset worked.

use anyhow::{Context, Result, ensure};
use edged::bundle::Bundle;
use edged::chain::{Chain, Options};
use mma::abi::{self, Header, Peer};
use pool::pipeline::{Limits, MessageSink, Pipeline, Progress, SLICE};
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
    /// Keep the sandboxes until standard input ends
    #[arg(long)]
    hold: bool,
}

/// The one connection that each instance gets.
const CONNECTION: u32 = 1;
const WARM_UP_USES: u32 = 3;
const CPU_LIMIT: Duration = Duration::from_secs(1);

/// Stands in for the gateway, and checks the reply.
struct ReplyChecker {
    is_fresh: bool,
}

impl MessageSink for ReplyChecker {
    fn receive(&mut self, _: usize, reply: &mma::Message, _: &mut mma::Producer) {
        self.is_fresh = reply.read(&mut [0; 8]) == b"1\n";
    }
}

fn cycle(mut pipeline: Pipeline) -> Result<Pipeline> {
    pipeline.start(&[], || [7; abi::SEED_SIZE]);
    let inbox = pipeline.inbox(0);
    let peer = Peer { ip_version: 4, ..Peer::default() };
    let opened = inbox.push(Header::new(abi::EVENT_OPEN, CONNECTION), &[bytemuck::bytes_of(&peer)]);
    let sent = inbox.push(Header::new(abi::EVENT_DATA, CONNECTION), &[b"hi"]);
    ensure!(opened.is_ok() && sent.is_ok());
    let mut checker = ReplyChecker { is_fresh: false };
    loop {
        match pipeline.advance(
            Limits { cpu_limit: CPU_LIMIT, last_slice: SLICE },
            None,
            &mut checker,
        ) {
            Progress::Idle => break,
            progress => ensure!(matches!(progress, Progress::Busy { .. }), "{progress:?}"),
        }
    }
    ensure!(checker.is_fresh, "the instance did not answer as a fresh one");
    ensure!(pool::slice::finish(|slice| pipeline.recycle(slice)), "a reset failed");
    Ok(pipeline)
}

pub fn run(arguments: Arguments) -> Result<()> {
    let options = Options {
        isolation: Some(arguments.isolation),
        sockets: true,
        workers: 0,
        ledgers: None,
        stores: None,
        key_spaces: Default::default(),
        debug_folder: None,
        cache: PathBuf::new(),
    };
    let bundle = Bundle::open(&arguments.bundle)?;
    let tenant = edged::tenancy::tenant::Tenants::default().register(&bundle.manifest)?;
    let chain = Chain::load(bundle, &options, &Default::default(), None, 0, tenant, |_, _, _| {})?;
    let make = |_| Pipeline::new(&chain.templates, None);
    let start = Instant::now();
    let mut pipelines: VecDeque<_> =
        (0..arguments.sandboxes).map(make).collect::<Result<_, _>>()?;
    let mean_making = start.elapsed() / arguments.sandboxes as u32;
    let mut tick = Tick::new()?;
    tick.start()?;
    let mut time_cycles = |cycles: u32| -> Result<Duration> {
        let start = Instant::now();
        for _ in 0..cycles {
            let next = pipelines.pop_front().context("no sandboxes")?;
            pipelines.push_back(cycle(next)?);
        }
        Ok(start.elapsed() / cycles)
    };
    // To warm up, each sandbox is used until the pages that it keeps have settled.
    time_cycles(WARM_UP_USES * arguments.sandboxes as u32)?;
    let mean_cycle = time_cycles(arguments.cycles)?;
    println!("{:?}", [mean_cycle.as_nanos(), mean_making.as_nanos()]);
    if arguments.hold {
        std::io::stdin().read_line(&mut String::new())?;
    }
    Ok(())
}
