//! What an instance's present work is for. The host passes this on with the instance's calls to other
//! chains, so no guest can choose its own deadline or depth.

use mma::pipe::Label;
use pool::pipeline::NEVER;

/// The origin of the input that an instance got last.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Cause {
    /// How many calls lie between the client and the instance.
    pub depth: u64,
    /// When the client's own message arrived.
    pub asked_ns: u64,
    /// When the earliest deadline of the chains on the way runs out, or `NEVER`.
    pub due_ns: u64,
}

impl Cause {
    pub const NONE: Self = Self { depth: 0, asked_ns: NEVER, due_ns: NEVER };

    pub fn from_label([depth, asked_ns, due_ns]: Label) -> Self {
        Self { depth, asked_ns, due_ns }
    }

    pub fn label(self) -> Label {
        [self.depth, self.asked_ns, self.due_ns]
    }

    /// The cause of one turn's work on two inputs. The host cannot tell which of them a call is for,
    /// so the call gets the earlier deadline, and the lesser depth: one client's loop must not make
    /// another client's calls fail.
    pub fn merge(self, other: Self) -> Self {
        Self {
            depth: self.depth.min(other.depth),
            asked_ns: self.asked_ns.min(other.asked_ns),
            due_ns: self.due_ns.min(other.due_ns),
        }
    }
}

/// An instance's `Cause`, as inputs and turns change it.
pub struct Causes {
    pub current: Cause,
    /// No turn has finished since the last input.
    is_fresh: bool,
}

impl Default for Causes {
    fn default() -> Self {
        Self { current: Cause::NONE, is_fresh: false }
    }
}

impl Causes {
    pub fn add(&mut self, cause: Cause) {
        self.current = if self.is_fresh { self.current.merge(cause) } else { cause };
        self.is_fresh = true;
    }

    /// Records that the instance has worked through its input. Its deadline has then been served. Its
    /// depth stays, so that a loop which goes through a timer or a store is still bounded.
    pub fn finish(&mut self) {
        *self =
            Self { current: Cause { depth: self.current.depth, ..Cause::NONE }, is_fresh: false };
    }
}
