//! The routes of the control socket, through which `edgectl` queries and steers the host.
//!
//! `http` parses each request and calls `Control::handle`, normally on a thread of the request's
//! own. `protocol` has a table of the routes, and the types of their messages.

use crate::control::capture::{self, Capture};
use crate::control::claims::Claimant;
use crate::control::http::Request;
use crate::control::protocol::{
    CaptureRequest, LoadReply, LoadRequest, RetireRequest, SteeringReply, TryEditRequest,
    VersionRequest,
};
use crate::control::state::Control;
use crate::control::status;
use crate::control::steering::{Change, Occasion};
use crate::process::settings;
use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);
const HEALTH_POLL_INTERVAL: Duration = Duration::from_micros(200);

impl Control {
    /// Answers a request.
    pub(crate) fn handle(&self, mut request: Request) {
        if request.url == "/v1/capture" {
            self.start_capture(request);
        } else {
            let answer = self.route(&mut request);
            request.respond(answer);
        }
    }

    /// Returns the answer as JSON.
    fn route(&self, request: &mut Request) -> Result<String> {
        // A URL has at most one query parameter. Its name is matched as a part of the route.
        let url = request.url.clone();
        let (route, parameter) = url.split_once('=').unwrap_or((&url, ""));
        let answer = match route {
            "/health" => self.check_health()?,
            "/v1/status" => return Ok(status::host_json(self, None)?),
            "/v1/status?tenant" => return Ok(status::host_json(self, Some(parameter))?),
            "/v1/logs?after" => json!(self.loader.log.after(parameter.parse()?)),
            "/v1/flows" | "/v1/flows?tenant" => {
                let tenant = if parameter.is_empty() { None } else { Some(parameter) };
                status::flows(self, tenant)
            }
            "/v1/map?number" => {
                let entries = self.registry().plugin_editor.list_map(parameter.parse()?)?;
                return Ok(serde_json::to_string(&entries)?);
            }
            "/v1/steering" => self.steer(request.json()?)?,
            _ => {
                if let Some(chain) = chain_in(route, "/clients?name") {
                    self.registry().show_subscriber(chain, parameter)?
                } else if let Some(chain) = chain_in(route, "/clients") {
                    self.list_or_edit_subscribers(chain, request)?
                } else {
                    self.route_for_agent(route, request)?
                }
            }
        };
        Ok(answer.to_string())
    }

    /// The routes that only a managed host has. They name a version by its slot.
    fn route_for_agent(&self, route: &str, request: &mut Request) -> Result<Value> {
        ensure!(
            self.is_managed,
            "this host was started by `edgectl run`, and serves only the chains that it was given.\nFor this command, start one with `edgectl serve`."
        );
        match route {
            "/load" => return Ok(json!(self.load(request.json()?)?)),
            "/version" => {
                let VersionRequest { slot } = request.json()?;
                return Ok(status::version(self.registry().version(slot)?));
            }
            "/switch" => {
                let VersionRequest { slot } = request.json()?;
                self.registry().switch(&[slot])?;
            }
            "/retire" => {
                let RetireRequest { slot, drain_ns } = request.json()?;
                self.registry().retire(slot, Duration::from_nanos(drain_ns))?;
                self.version_retired.notify_one();
            }
            "/try" => {
                let TryEditRequest { chain, edit } = request.json()?;
                self.registry().check_edit(&chain, edit)?;
            }
            "/open" => self.registry().open_ports()?,
            _ => bail!("no such route"),
        }
        Ok(Value::Null)
    }

    /// Wakes every worker, and waits until each has gone round its loop. It takes no lock, so a
    /// deploy does not hold it up.
    fn check_health(&self) -> Result<Value> {
        let heartbeats = &self.shared.heartbeats;
        let before: Vec<_> = heartbeats.iter().map(|count| count.load(SeqCst)).collect();
        for worker in &self.workers {
            worker.commands.wake_worker();
        }
        let deadline = Instant::now() + HEALTH_TIMEOUT;
        for (worker, (count, before)) in heartbeats.iter().zip(before).enumerate() {
            while count.load(SeqCst) == before {
                ensure!(Instant::now() < deadline, "worker {worker} has not answered for a second");
                thread::sleep(HEALTH_POLL_INTERVAL);
            }
        }
        Ok(Value::Null)
    }

    fn steer(&self, changes: Vec<Change>) -> Result<Value> {
        let in_kernel = self.registry().steer(changes, Occasion::Request)?;
        Ok(json!(SteeringReply { in_kernel }))
    }

    fn list_or_edit_subscribers(&self, chain: &str, request: &mut Request) -> Result<Value> {
        if request.method == "GET" {
            return self.registry().list_subscribers(chain);
        }
        self.steer(vec![Change::Subscribers { chain: chain.into(), edit: request.json()? }])
    }

    /// Ends any capture that is running, and starts one that answers this request with its frames.
    fn start_capture(&self, mut request: Request) {
        let options = match self.capture_options(&mut request) {
            Ok(options) => options,
            Err(error) => return request.respond(Err(error)),
        };
        let port_names = self.registry().listeners.ports.names.clone();
        let mut capture = self.capture.lock().unwrap_or_else(PoisonError::into_inner);
        // The old capture turns the taps off as it ends, so it must end before the new one starts.
        *capture = None;
        *capture = Capture::start(options, self.shared.taps.clone(), port_names, request);
    }

    fn capture_options(&self, request: &mut Request) -> Result<capture::Options> {
        let CaptureRequest { chain, group, count } = request.json()?;
        let target = match chain {
            Some(name) => capture::Target::BeforeGroup {
                chain: self.registry().number_of(&name)?,
                group: group.into(),
            },
            None => capture::Target::Ports,
        };
        Ok(capture::Options { target, max_frames: count })
    }

    /// Loads a version, fills its warm pools and adds it to the registry, where it waits for
    /// `/switch`. A trial stops short of the warm pools, and returns `None`.
    fn load(
        &self,
        LoadRequest { bundle, secrets, number, is_trial }: LoadRequest,
    ) -> Result<Option<LoadReply>> {
        let bundle = self.loader.open_bundle(&bundle)?;
        self.registry().check_claims(Claimant { number, manifest: &bundle.manifest })?;
        let chain = Arc::new(self.loader.load(bundle, &secrets, number)?);
        let other_chains: Vec<_> =
            self.registry().newest().filter(|other| other.number != number).cloned().collect();
        self.loader.check_memory(other_chains.iter().chain([&chain]).map(Arc::as_ref))?;
        if is_trial {
            return Ok(None);
        }
        let pools = self.loader.fill_warm_pools(&chain, &self.workers)?;
        let tenants = self.loader.tenants().all.clone();
        let memory = chain.warm_pools_size();
        let slot = self.registry().add(chain, pools, &tenants)?;
        settings::return_free_memory();
        Ok(Some(LoadReply { slot, memory }))
    }
}

/// The chain's `tenant/name`, if the route is `/v1/chains/`, then that, and then `suffix`.
fn chain_in<'a>(route: &'a str, suffix: &str) -> Option<&'a str> {
    route.strip_prefix("/v1/chains/")?.strip_suffix(suffix)
}
