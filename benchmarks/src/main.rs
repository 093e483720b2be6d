//! The parts of the benchmarks that must be native code. The Python scripts in `benchmarks/` run
//! them.
//!
//! Each command is a module, whose first comment says what it measures, and prints its result as
//! JSON.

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

/// The daemon's own allocator, so that tables get huge pages as they do there.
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
    /// Verify a plugin, as `edged verify` does. A host runs its own executable for that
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
            let verdict = edged::control::steering::verify_standard_input()?;
            println!("{}", serde_json::to_string(&verdict)?);
            Ok(())
        }
    }
}
