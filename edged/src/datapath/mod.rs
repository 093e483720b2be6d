//! The worker threads and all that they own. Once a worker serves, it neither allocates nor blocks,
//! because all of its clients would wait meanwhile. It waits only for the guest whose turn it is,
//! and for events when it has nothing to do.
//!
//! Other threads construct and drop its tables, and
//! the constructors reserve all the memory that the tables will need. Those threads change a
//! running worker only through its `CommandQueue`, which carries a function for the worker to call.
//!
//! Each module uses only those in later rows of this table:
//!
//! | Module | Job |
//! | --- | --- |
//! | `worker` | The event loop, and the commands by which other threads change a worker |
//! | `shard` | One version of one chain on one worker, and its handling of each event |
//! | `context` | What shards share: the scheduler, timers, sockets and parked instances' memory |
//! | `instances` | The instance table, and the rules for admission, parking, deadlines and spares |
//! | `handoff`, `arrival_queue` | Rings that carry packets between workers, or hold them in a backlog |
//! | `awaited` | Which chains have had packets before they were loaded |
//!
//! `instances` makes no system call and is given the time as an argument, so tests can simulate it.

mod arrival_queue;
pub(crate) mod awaited;
pub(crate) mod context;
pub(crate) mod handoff;
pub(crate) mod instances;
pub(crate) mod shard;
pub(crate) mod worker;
