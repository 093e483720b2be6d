//! `tests/test_forwarding.py` tests calls, TLS and the fence, through real daemons.

mod frames;
mod model;
