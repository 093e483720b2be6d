//! Everything that changes a running host or reports on it.
//!
//! None of it runs on a worker, so all of it may allocate and block. It runs on the *control
//! threads*: `control` while the host starts, then a `request` thread for each request on the
//! control socket, and the `reaper`, `resolver`, `lookup` and `capture` threads. They change a
//! worker only through its `CommandQueue`.
//!
//! A module uses only those in later rows of this table.
//!
//! | Modules | Job |
//! | --- | --- |
//! | `requests`, `background` | The control socket's routes; the periodic jobs |
//! | `pooled_keys` | The routes by which a host pool manages keys, a few partitions at a time |
//! | `instances` | The routes for a `per-key` chain's instances and stored data |
//! | `draining` | The orderly stop |
//! | `host_pool` | The routes for links to other hosts, the lease and key spaces |
//! | `status`, `capture`, `http` | Reports; packet captures; the socket's HTTP server |
//! | `loading`, `transfer` | Adds a version; takes instances to and from another daemon |
//! | `protocol` | The messages between `edgectl` and the daemon |
//! | `state` | `Control`, which the control threads share |
//! | `registry`, `source`, `loader`, `resolver` | The host's chains; what each came from; loading one; its backends' addresses |
//! | `listeners`, `sockets`, `ports`, `claims`, `steering` | Which traffic goes to which chain |
//! | `threads`, `mode` | The worker and spawner threads; socket mode or packet mode |

pub(crate) mod background;
pub(crate) mod capture;
pub(crate) mod claims;
pub(crate) mod draining;
mod host_pool;
pub(crate) mod http;
mod instances;
pub(crate) mod listeners;
pub(crate) mod loader;
mod loading;
pub(crate) mod mode;
pub(crate) mod moves;
mod pooled_keys;
pub(crate) mod ports;
pub mod protocol;
pub(crate) mod registry;
pub(crate) mod requests;
pub(crate) mod resolver;
pub(crate) mod sockets;
pub(crate) mod source;
pub(crate) mod state;
pub(crate) mod status;
pub mod steering;
pub(crate) mod threads;
pub(crate) mod transfer;
