//! The local control socket, through which `edgectl` asks and steers over HTTP.

use crate::capture::{self, Capture};
use crate::gateways::Mode;
use crate::handoff::Bell;
use crate::log::Log;
use crate::status::status;
use crate::steering::{Change, Editor};
use crate::worker::Common;
use anyhow::{Context, Result, anyhow, bail};
use serde::Deserialize;
use serde_json::{Value, json};
use std::fs::{self, DirBuilder, File, Permissions, TryLockError};
use std::io::{BufReader, Read};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;
use tiny_http::{Request, Response, Server};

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

const MAX_BODY: u64 = 256 << 20;

pub struct Control {
    pub mode: Mode,
    pub ports: Vec<String>,
    pub common: Arc<Common>,
    pub log: Arc<Log>,
    pub editor: Editor,
    pub bells: Vec<Arc<Bell>>,
    pub capture: Option<Capture>,
}

fn body<T: for<'a> Deserialize<'a>>(request: &mut Request) -> Result<T> {
    serde_json::from_reader(BufReader::new(request.as_reader().take(MAX_BODY)))
        .context("the request is not valid, or is over 256 MiB")
}

impl Control {
    pub fn serve(mut self, server: &Server) {
        for mut request in server.incoming_requests() {
            let answer = match request.url() {
                "/v1/capture" => match body::<capture::Wish>(&mut request) {
                    Ok(wish) => {
                        drop(self.capture.take());
                        self.capture = Capture::start(
                            wish,
                            self.common.taps.clone(),
                            self.ports.clone(),
                            request,
                        )
                        .ok();
                        continue;
                    }
                    Err(error) => Err(error),
                },
                _ => self.answer(&mut request),
            };
            let code = if answer.is_ok() { 200 } else { 400 };
            let body = answer.unwrap_or_else(|error| json!({"error": format!("{error:#}")}));
            let _ = request.respond(Response::from_string(body.to_string()).with_status_code(code));
        }
    }

    fn answer(&mut self, request: &mut Request) -> Result<Value> {
        let url = request.url().to_owned();
        let (route, value) = url.split_once('=').unwrap_or((&url, ""));
        Ok(match route {
            "/v1/status" => {
                let mut status = status(&self.mode, &self.common);
                (status["ports"], status["plugin"]) =
                    (json!(self.ports), self.editor.describe_plugin());
                status
            }
            "/v1/logs?after" => json!(self.log.after(value.parse()?, Duration::ZERO)),
            "/v1/flows" => self.common.tallies.list(&self.common.chains),
            "/v1/clients?chain" => self.editor.list_clients(value.parse()?)?,
            "/v1/map?number" => self.editor.list_map(value.parse()?)?,
            "/v1/steering" => self.steer(body(request)?)?,
            _ => bail!("no such route"),
        })
    }

    /// Makes all of the changes or none, and returns once every worker follows them.
    fn steer(&mut self, changes: Vec<Change>) -> Result<Value> {
        let manifests: Vec<_> = self.common.chains.iter().map(|chain| &chain.manifest).collect();
        let concerns_plugin =
            changes.iter().any(|change| !matches!(change, Change::Clients { .. }));
        let edited = self.editor.apply(changes, &manifests)?;
        let in_kernel = concerns_plugin && edited.install_in_vale(&self.mode)?;
        self.editor = edited;
        self.common
            .steering
            .publish(self.editor.policy.clone(), || self.bells.iter().for_each(|bell| bell.ring()));
        Ok(json!({"in_kernel": in_kernel}))
    }
}
