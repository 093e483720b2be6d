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
}

/// What an instance has been given.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Input {
    /// Data on a call that the instance has made.
    Answer,
    /// Data from a client or a caller.
    Request,
}

/// An instance's `Cause`, as inputs and turns change it.
pub struct Causes {
    pub current: Cause,
    /// The greatest kind of input since the instance was last idle.
    input: Option<Input>,
}

impl Default for Causes {
    fn default() -> Self {
        Self { current: Cause::NONE, input: None }
    }
}

impl Causes {
    /// If one turn has several inputs, the host cannot tell which of them a call is for. So the call
    /// gets the earliest deadline, and the least depth: one client's loop must not make another
    /// client's calls fail. But answers give way to requests, since a loop's own answers are all
    /// less deep than its newest request.
    pub fn add(&mut self, input: Input, cause: Cause) {
        let before = if self.input.is_some() { self.current } else { cause };
        let depth = match self.input {
            Some(earlier) if earlier > input => before.depth,
            Some(earlier) if earlier == input => before.depth.min(cause.depth),
            _ => {
                self.input = Some(input);
                cause.depth
            }
        };
        let asked_ns = before.asked_ns.min(cause.asked_ns);
        self.current = Cause { depth, asked_ns, due_ns: before.due_ns.min(cause.due_ns) };
    }

    /// Records that the instance has worked through its input. Its deadline has then been served. Its
    /// depth stays, so that a loop which goes through a timer or a store is still bounded.
    pub fn finish(&mut self) {
        *self = Self { current: Cause { depth: self.current.depth, ..Cause::NONE }, input: None };
    }
}
