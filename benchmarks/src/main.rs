//! The native halves of the benchmarks. Each prints JSON.

mod cache_load;
mod copy;
mod cycle;
mod decide;
mod endless;
mod frame_load;
mod frames;
mod switch;
mod work_load;
mod workers;

use anyhow::Result;
use clap::Parser;

#[global_allocator]
static ALLOCATOR: edged::process::allocations::Counting = edged::process::allocations::Counting;

#[derive(Parser)]
enum Command {
    CacheLoad(cache_load::Arguments),
    Copy {
        rounds: usize,
    },
    Cycle(cycle::Arguments),
    Decide {
        jobs: u32,
        turns: u32,
    },
    FrameLoad(frame_load::Arguments),
    Switch(switch::Arguments),
    WorkLoad(work_load::Arguments),
    Workers(workers::Arguments),
    /// A host has its own program verify a plugin
    Verify,
}

fn main() -> Result<()> {
    match Command::parse() {
        Command::CacheLoad(arguments) => cache_load::run(arguments),
        Command::Copy { rounds } => copy::run(rounds),
        Command::Cycle(arguments) => cycle::run(arguments),
        Command::Decide { jobs, turns } => decide::run(jobs, turns),
        Command::FrameLoad(arguments) => frame_load::run(arguments),
        Command::Switch(arguments) => switch::run(arguments),
        Command::WorkLoad(arguments) => work_load::run(arguments),
        Command::Workers(arguments) => workers::run(arguments),
        Command::Verify => {
            println!(
                "{}",
                serde_json::to_string(&edged::control::steering::verify_standard_input()?)?
            );
            Ok(())
        }
    }
}
