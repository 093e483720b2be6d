//! The worker threads and all that they own. Once a worker serves, it neither allocates nor blocks.
//! Only constructors and the sending end of a `CommandQueue` run on other threads, and the
//! constructors reserve all the memory that their tables will need.
//!
//! Each module uses only those below it:
//!
//! | Module | Job |
//! | --- | --- |
//! | `worker` | The event loop, and the commands by which other threads change a worker |
//! | `shard` | One version of one chain on one worker, and its handling of each event |
//! | `context` | What a worker's shards share: the scheduler, timers, sockets and parking arena |
//! | `instances` | The instance table, and the policies over it. It uses no kernel and no clock. |
//! | `handoff`, `arrival_queue` | Rings that carry packets between workers, or hold them in a backlog |

mod arrival_queue;
mod context;
pub(crate) mod handoff;
mod instances;
pub(crate) mod shard;
pub(crate) mod worker;
