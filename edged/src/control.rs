//! The local control socket, through which `edgectl status` and `edgectl logs` ask over HTTP.

use crate::counters::{total_counts, total_drops};
use crate::gateways::Mode;
use crate::log::Log;
use crate::worker::Common;
use anyhow::{Result, anyhow};
use serde_json::{Value, json};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use tiny_http::{Response, Server};

/// The right to be a folder's host. The kernel gives it up however the daemon ends.
pub struct Seat {
    folder: File,
}

impl Seat {
    /// Returns None if another host has it.
    pub fn take(folder: &Path) -> Result<Option<Self>> {
        DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
        fs::set_permissions(folder, Permissions::from_mode(0o700))?;
        let folder = File::open(folder)?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => Ok(None),
            locked => Ok(locked.map(|()| Some(Self { folder }))?),
        }
    }

    /// By way of the descriptor, because a socket's path may be only 107 bytes long.
    fn socket(&self) -> PathBuf {
        format!("/proc/self/fd/{}/control.sock", self.folder.as_raw_fd()).into()
    }

    pub fn listen(&self) -> Result<Server> {
        let _ = fs::remove_file(self.socket());
        Server::http_unix(&self.socket()).map_err(|error| anyhow!(error))
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        let _ = fs::remove_file(self.socket());
    }
}

pub fn serve(server: &Server, mode: &Mode, common: &Common, log: &Log) {
    for request in server.incoming_requests() {
        let after =
            request.url().strip_prefix("/v1/logs?after=").and_then(|number| number.parse().ok());
        let (code, body) = match after {
            Some(after) => (200, json!(log.after(after, Duration::ZERO))),
            None if request.url() == "/v1/status" => (200, status(mode, common)),
            None => (404, json!({"error": "no such route"})),
        };
        let _ = request.respond(Response::from_string(body.to_string()).with_status_code(code));
    }
}

fn status(mode: &Mode, common: &Common) -> Value {
    let chains = common.chains.iter().map(|chain| {
        let manifest = &chain.manifest;
        let mut row = json!({
            "tenant": manifest.tenant,
            "name": manifest.name,
            "digest": chain.digest,
            "isolation": chain.isolation,
            "instance": manifest.instance,
            "addresses": mode.addresses(manifest),
            "listen": manifest.listen.iter().map(ToString::to_string).collect::<Vec<_>>(),
            "instances": chain.live.load(Relaxed),
            "drops": total_drops(&chain.counters),
        });
        total_counts(&chain.counters).into_iter().for_each(|(name, count)| row[name] = count);
        row
    });
    json!({
        "pid": std::process::id(),
        "interface": if let Mode::Packets(interface) = mode { Some(interface) } else { None },
        "workers": common.counters.len(),
        "packet_path_allocations": crate::allocations::count(),
        "drops": total_drops(&common.counters),
        "chains": chains.collect::<Vec<_>>(),
    })
}
