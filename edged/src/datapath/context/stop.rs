//! How far a host's orderly stop has come. `control::draining` takes the workers through it.

#[derive(Clone, Copy, PartialEq)]
pub enum StopPhase {
    /// No new client is taken, and the requests in flight are finishing.
    Finishing,
    /// The instances that have asked for notice of their end get it.
    GivingNotice,
}

#[derive(Clone, Copy)]
pub struct Stop {
    pub since_ns: u64,
    pub phase: StopPhase,
}
