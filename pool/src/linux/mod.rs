//! The host's side of a program's sandbox, under `process` and `kvm`.
//!
//! The Linux layer, inside the guest, answers the program's system calls. It needs three things that
//! stages do not:
//!
//! - the program's `files`, mapped read-only;
//! - an `address_space` as large as Linux's, with the layer's own `protections` on its pages;
//! - to be told of each `trap`: a fault of the program's, or that the program has run for long.
//!
//! `start` is a program's init, and `rehearsal` finds the pages that its clients will write.

pub(crate) mod address_space;
mod files;
pub(crate) mod protections;
pub(crate) mod rehearsal;
pub(crate) mod start;
pub(crate) mod trap;

pub use files::Files;
