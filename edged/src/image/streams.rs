//! The streams of instances that go to another daemon. They follow the instances' images, since a
//! stream can be handed over only once its instance has stopped for good.
//!
//! Each is a `StreamRecord`, what `Streams::save` wrote, and in a reload what `End::save` wrote for a
//! pipe. The sockets, and in a move the pipes, go beside these bytes, in the same order.

use super::batch::Origin;
use bytemuck::{Pod, Zeroable, pod_read_unaligned};
use mma::pipe::End;
use std::ops::Range;
use switch::stream::SavedStream;

/// Stands for no instance in `Origin::slot`, and for no backend.
pub const NONE: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct StreamRecord {
    /// A stream that has outlived its flow has no instance.
    pub instance: Origin,
    pub conn: u32,
    /// The sender's index of the tenant that pays.
    pub tenant: u32,
    /// The index of the backend that the stream leads to, among its chain's.
    pub backend: u32,
    pub state_size: u32,
    pub pipe_size: u32,
}

impl StreamRecord {
    /// The most bytes of one stream.
    pub const MAX_SIZE: usize = size_of::<Self>() + SavedStream::MAX_SIZE + End::MAX_SAVED_SIZE;
}

/// A stream's record, and where its other two parts are.
pub struct Located {
    pub record: StreamRecord,
    pub state: Range<usize>,
    pub pipe: Range<usize>,
}

/// Returns `None` if the bytes are cut short, or no stream could be in one of their states.
pub fn locate(bytes: &[u8]) -> Option<Vec<Located>> {
    let (mut streams, mut start) = (Vec::new(), 0);
    while start < bytes.len() {
        let end = start + size_of::<StreamRecord>();
        let record: StreamRecord = pod_read_unaligned(bytes.get(start..end)?);
        let state = end..end + record.state_size as usize;
        let pipe = state.end..state.end + record.pipe_size as usize;
        SavedStream::parse(bytes.get(state.clone())?)?;
        bytes.get(pipe.clone())?;
        start = pipe.end;
        streams.push(Located { record, state, pipe });
    }
    Some(streams)
}
