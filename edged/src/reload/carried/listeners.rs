//! The listening sockets of socket mode. The new daemon takes the same sockets, so whatever waits
//! in their queues is still there when its workers start to read.

use crate::control::sockets::Sockets;
use crate::control::state::Control;
use anyhow::{Context, Result};
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};
use switch::{Claim, ListeningSockets};

/// How long a wildcard socket goes on beside the sockets that replace it, so that the handshakes
/// that it has begun can finish.
const HANDSHAKE_TIME: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct CarriedSockets {
    claim: Claim,
    /// The index of their listener in the workers' gateways.
    index: Option<usize>,
    files: Vec<usize>,
}

pub(super) fn collect(sockets: &Sockets, files: &mut Descriptors) -> Result<Vec<CarriedSockets>> {
    let mut carried = Vec::new();
    for (claim, held) in sockets.all() {
        let files =
            held.sockets.fds().map(|socket| files.add(socket)).collect::<io::Result<_>>()?;
        carried.push(CarriedSockets { claim, index: held.index, files });
    }
    Ok(carried)
}

pub(super) fn restore(
    carried: Vec<CarriedSockets>,
    sockets: &mut Sockets,
    files: &mut Descriptors,
) -> Result<()> {
    for CarriedSockets { claim, index, files: indices } in carried {
        let taken =
            indices.into_iter().map(|index| files.take(index)).collect::<io::Result<_>>()?;
        sockets.keep(claim, ListeningSockets::inherit(claim, taken)?, index);
    }
    Ok(())
}

/// Makes the changes that had to wait for the commit, because they take traffic from the inherited
/// sockets or change the XDP filter.
pub(super) fn acquire(control: &Arc<Control>) -> Result<()> {
    let mut registry = control.registry();
    registry.listeners.is_borrowed = false;
    if let Some(filter) = &registry.listeners.ports.filter {
        filter.take_over().context("cannot replace the XDP filter")?;
    }
    registry.listeners.sockets.release_reserved();
    registry.listeners.sockets.grow(control.workers.len());
    registry.listen_again()?;
    if registry.listeners.sockets.has_too_wide() {
        let control = control.clone();
        thread::Builder::new().name("narrowing".into()).spawn(move || close_too_wide(&control))?;
    }
    Ok(())
}

fn close_too_wide(control: &Control) {
    loop {
        thread::sleep(HANDSHAKE_TIME);
        let mut registry = control.registry();
        // The next daemon may have the sockets by now, and closes them itself if it takes over.
        if !registry.is_handing_over {
            registry.listeners.sockets.replace_too_wide();
            if let Err(error) = registry.listen_again() {
                control.loader.log.host_error(&format!("after the reload: {error:#}"));
            }
            return;
        }
    }
}
