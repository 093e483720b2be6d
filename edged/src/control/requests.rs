//! The routes of the control socket, through which `edgectl` queries and changes the host.
//!
//! `http` parses each request and calls `Control::handle`: on a new thread, or on the accepting
//! thread if none can be started. `protocol` has a table of the routes, and the types of their
//! messages.
//!
//! The `/v1` routes are also part of the public HTTP API, and carry its version. They say `clients`
//! for a chain's subscribers. *Steering* is the choice of a chain and a client for each packet,
//! which the lookup plugin, its maps and the subscribers configure.

use crate::control::capture::{self, Capture};
use crate::control::http::Request;
use crate::control::protocol::{
    CaptureRequest, DrainRequest, RetireRequest, RevisionRequest, SteeringReply, TryEditRequest,
    VersionRequest,
};
use crate::control::state::Control;
use crate::control::status;
use crate::control::steering::{Change, Occasion};
use crate::storage::{ObjectStoreSettings, Stores};
use crate::telemetry::access_log::Start;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use std::sync::PoisonError;
use std::sync::atomic::Ordering::SeqCst;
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
            // This number is the index of one of the lookup plugin's maps.
            "/v1/map?number" => {
                let entries = self.registry().plugin_editor.list_map(parameter.parse()?)?;
                return Ok(serde_json::to_string(&entries)?);
            }
            "/v1/steering" => self.steer(request.json()?)?,
            _ => {
                if let Some((chain, action)) = instances_in(route) {
                    self.route_instances(chain, action, request)?
                } else if let Some(chain) = chain_in(route, "/access-log") {
                    return self.shared.access_logs.read(chain, Start::After(Default::default()));
                } else if let Some(chain) = chain_in(route, "/access-log?after") {
                    return self.shared.access_logs.read(chain, Start::After(parameter.parse()?));
                } else if let Some(chain) = chain_in(route, "/access-log?last") {
                    return self.shared.access_logs.read(chain, Start::Last(parameter.parse()?));
                } else if let Some(chain) = chain_in(route, "/clients?name") {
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

    /// The routes that only a *managed* host has: one whose parent process (the agent of
    /// `edgectl serve`, or `edgectl run --watch`) adds and removes its chains. They name a version
    /// of a chain by its *slot*, the index that `/load` returned for it.
    fn route_for_agent(&self, route: &str, request: &mut Request) -> Result<Value> {
        ensure!(
            self.is_managed,
            "this host was started by `edgectl run`, and serves only the chains that it was given.\nFor this command, start one with `edgectl serve`."
        );
        match route {
            "/load" => return Ok(json!(self.load(request.json()?)?)),
            "/version" => {
                let VersionRequest { slot } = request.json()?;
                return Ok(status::version_health(self.registry().version(slot)?));
            }
            "/revision" => {
                let RevisionRequest { slot, revision } = request.json()?;
                self.registry().version(slot)?.chain.revision.store(revision, SeqCst);
            }
            "/switch" => {
                let VersionRequest { slot } = request.json()?;
                self.registry().switch(&[slot])?;
            }
            "/retire" => {
                let RetireRequest { slot, drain_ns, is_provisional } = request.json()?;
                self.registry().retire(slot, Duration::from_nanos(drain_ns), is_provisional)?;
                self.version_retired.notify_one();
            }
            // Checks an edit of subscribers. A chain is tried by `/load`, with `is_trial`.
            "/try" => {
                let TryEditRequest { chain, edit } = request.json()?;
                self.registry().check_edit(&chain, edit)?;
            }
            "/object-store" => {
                self.stores()?.set_object_store(request.json::<ObjectStoreSettings>()?)?
            }
            "/object-store/check" => self.stores()?.check_object_store()?,
            "/open" => self.registry().open_ports()?,
            "/reserve" => {
                let reservations: Vec<_> = request.json()?;
                self.registry().reserve(&reservations)?;
            }
            "/unreserve" => self.registry().unreserve(request.json()?)?,
            "/awaited" => return Ok(json!(self.registry().awaited())),
            "/filling" => return Ok(json!(self.loader.unfilled.is_any_filling())),
            "/drain" => {
                let DrainRequest { timeout_ns } = request.json()?;
                return Ok(json!(self.drain(Duration::from_nanos(timeout_ns))?));
            }
            _ if route.starts_with("/keys/") => {
                return self.route_pooled_keys(&route["/keys".len()..], request.json()?);
            }
            _ => return self.route_for_host_pool(route, request),
        }
        Ok(Value::Null)
    }

    /// The stores, for a request that reads or changes what is in them.
    pub(super) fn released_stores(&self) -> Result<&Stores> {
        self.await_release()?;
        self.stores()
    }

    fn stores(&self) -> Result<&Stores> {
        self.loader.options.stores.as_deref().context("this host has no storage")
    }

    /// Wakes every worker, and waits until each has answered. The check takes no lock, so a deploy
    /// does not hold it up.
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

    /// Applies changes to the steering of a running host, as opposed to one that is starting. The
    /// reply says whether the plugin was also installed in the kernel, for a VALE switch.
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
        // The taps are where workers copy traffic. The old capture turns them off as it ends, so it
        // must end before the new one starts.
        *capture = None;
        *capture = Capture::start(options, self.shared.taps.clone(), port_names, request);
    }

    fn capture_options(&self, request: &mut Request) -> Result<capture::Options> {
        let request: CaptureRequest = request.json()?;
        let target = match &request.chain {
            Some(name) => {
                let registry = self.registry();
                let number = registry.number_of(name)?;
                let newest = registry.newest().find(|chain| chain.number == number);
                let chain = newest.with_context(|| format!("chain {name} is not serving"))?;
                capture::Target::in_chain(chain, &request)?
            }
            None => capture::Target::Ports,
        };
        Ok(capture::Options { target, max_frames: request.count })
    }
}

/// Returns `CHAIN` and the rest from a route of the form `/v1/chains/CHAIN/instances{rest}`. A
/// tenant or a chain may itself be named `instances`.
fn instances_in(route: &str) -> Option<(&str, &str)> {
    let path = route.strip_prefix("/v1/chains/")?;
    let (chain, rest) = path.split_at(path.match_indices('/').nth(1)?.0);
    Some((chain, rest.strip_prefix("/instances")?))
}

/// Returns `CHAIN`, which is a `tenant/name`, from a route of the form `/v1/chains/CHAIN{suffix}`.
fn chain_in<'a>(route: &'a str, suffix: &str) -> Option<&'a str> {
    route.strip_prefix("/v1/chains/")?.strip_suffix(suffix)
}
