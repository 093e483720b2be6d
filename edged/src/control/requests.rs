//! The local control socket, through which `edgectl` asks and steers over HTTP.

use crate::bundle::manifest::Secrets;
use crate::control::capture::{self, Capture};
use crate::control::http::Request;
use crate::control::loader::Loader;
use crate::control::registry::ChainRegistry;
use crate::control::resolver;
use crate::control::status;
use crate::control::steering::Change;
use crate::control::threads::WorkerHandle;
use crate::datapath::worker::Common;
use crate::process::settings;
use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use std::path::PathBuf;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

const HEALTH_TIMEOUT: Duration = Duration::from_secs(1);
const REAP_EVERY: Duration = Duration::from_millis(50);

pub(crate) struct Control {
    pub common: Arc<Common>,
    pub loader: Loader,
    pub handles: Vec<WorkerHandle>,
    pub registry: Mutex<ChainRegistry>,
    /// Whether chains come and go by `edgectl serve`'s word.
    pub is_managed: bool,
    pub retired: Condvar,
    pub capture: Mutex<Option<Capture>>,
}

#[derive(Deserialize)]
struct Load {
    bundle: PathBuf,
    secrets: Secrets,
    number: u32,
    /// Only find out whether it would start.
    is_trial: bool,
}

impl Control {
    pub(crate) fn registry(&self) -> MutexGuard<'_, ChainRegistry> {
        self.registry.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Frees the versions that have been retired, as their clients leave.
    pub(crate) fn reap_forever(&self) {
        let mut registry = self.registry();
        loop {
            // A failure leaves the versions as they were, so the next round tries again.
            let patience = if registry.reap().unwrap_or(true) {
                REAP_EVERY
            } else {
                settings::return_free_memory();
                resolver::EVERY
            };
            registry = self
                .retired
                .wait_timeout(registry, patience)
                .unwrap_or_else(PoisonError::into_inner)
                .0;
        }
    }

    pub(crate) fn resolve_forever(&self) {
        loop {
            thread::sleep(resolver::EVERY);
            let chains = self.registry().serving();
            chains.iter().for_each(|chain| resolver::resolve(chain, &self.loader.log));
        }
    }

    pub(crate) fn handle(&self, mut request: Request) {
        let answer = match request.url.as_str() {
            "/v1/capture" => match self.wish(&mut request) {
                Ok(wish) => {
                    let ports = self.registry().listeners.ports.clone();
                    let mut capture = self.capture.lock().unwrap_or_else(PoisonError::into_inner);
                    drop(capture.take());
                    *capture = Capture::start(wish, self.common.taps.clone(), ports, request);
                    return;
                }
                Err(error) => Err(error),
            },
            _ => self.answer(&mut request),
        };
        request.respond(answer);
    }

    /// Wakes every worker, and waits until each has gone round its loop. It takes no lock, so a
    /// deploy does not hold it up.
    fn check_health(&self) -> Result<Value> {
        let heartbeats = &self.common.heartbeats;
        let before: Vec<_> = heartbeats.iter().map(|count| count.load(SeqCst)).collect();
        self.handles.iter().for_each(|handle| handle.commands.wake_worker());
        let deadline = Instant::now() + HEALTH_TIMEOUT;
        for (worker, (count, before)) in heartbeats.iter().zip(before).enumerate() {
            while count.load(SeqCst) == before {
                ensure!(Instant::now() < deadline, "worker {worker} has not answered for a second");
                thread::sleep(Duration::from_micros(200));
            }
        }
        Ok(Value::Null)
    }

    fn wish(&self, request: &mut Request) -> Result<capture::Wish> {
        #[derive(Deserialize)]
        struct Named {
            chain: Option<String>,
            #[serde(default)]
            group: u8,
            count: Option<u64>,
        }
        let Named { chain, group, count } = request.json()?;
        let number = chain.map(|name| self.registry().number_of(&name)).transpose()?;
        Ok(capture::Wish { edge: number.map(|number| (number as usize, group.into())), count })
    }

    fn answer(&self, request: &mut Request) -> Result<String> {
        let url = request.url.clone();
        let (route, value) = url.split_once('=').unwrap_or((&url, ""));
        let chain_route = route.strip_prefix("/v1/chains/");
        if let Some(chain) = chain_route.and_then(|it| it.strip_suffix("/clients?name")) {
            return Ok(self.registry().show_subscriber(chain, value)?.to_string());
        }
        let subscribers_of = chain_route.and_then(|it| it.strip_suffix("/clients"));
        let steer = |changes| Ok(json!({"in_kernel": self.registry().steer(changes, false)?}));
        let answer = match (route, subscribers_of) {
            ("/health", _) => self.check_health(),
            ("/v1/status", _) => return Ok(status::status(self, None)?),
            ("/v1/status?tenant", _) => return Ok(status::status(self, Some(value))?),
            ("/v1/logs?after", _) => Ok(json!(self.loader.log.after(value.parse()?))),
            ("/v1/flows" | "/v1/flows?tenant", _) => {
                let registry = self.registry();
                let own =
                    registry.newest().filter(|it| value.is_empty() || it.tenant.name == value);
                let (chains, flow_statistics) =
                    (own.cloned().collect::<Vec<_>>(), registry.common.flow_statistics.clone());
                drop(registry);
                Ok(flow_statistics.list(chains.iter()))
            }
            ("/v1/map?number", _) => self.registry().editor.list_map(value.parse()?),
            ("/v1/steering", _) => steer(request.json()?),
            (_, Some(name)) if request.method == "GET" => self.registry().list_subscribers(name),
            (_, Some(name)) => {
                steer(vec![Change::Subscribers { chain: name.into(), edit: request.json()? }])
            }
            _ => self.manage(route, request),
        };
        Ok(answer?.to_string())
    }

    fn manage(&self, route: &str, request: &mut Request) -> Result<Value> {
        ensure!(
            self.is_managed,
            "this host was started by `edgectl run`, and serves only the chains that it was given.\nFor this command, start one with `edgectl serve`."
        );
        match route {
            "/load" => return self.load(request.json()?),
            "/version" => return Ok(status::version(self.registry().version(request.json()?)?)),
            "/switch" => self.registry().switch(&[request.json()?])?,
            "/retire" => {
                let (slot, drain_ns) = request.json()?;
                self.registry().retire(slot, Duration::from_nanos(drain_ns))?;
                self.retired.notify_one();
            }
            "/try" => {
                let (name, edit): (String, _) = request.json()?;
                self.registry().try_edit(&name, edit)?;
            }
            "/open" => self.registry().open()?,
            _ => bail!("no such route"),
        }
        Ok(Value::Null)
    }

    /// Returns the version's slot, and the memory of its warm pools.
    fn load(&self, Load { bundle, secrets, number, is_trial }: Load) -> Result<Value> {
        let bundle = self.loader.open(&bundle)?;
        self.registry().check((number, &bundle.manifest))?;
        let chain = Arc::new(self.loader.load(bundle, &secrets, number)?);
        let others: Vec<_> =
            self.registry().newest().filter(|it| it.number != number).cloned().collect();
        self.loader.check_memory(others.iter().chain([&chain]).map(Arc::as_ref))?;
        if is_trial {
            return Ok(Value::Null);
        }
        let pools = self.loader.warm(&chain, &self.handles)?;
        let tenants = self.loader.tenants().all.clone();
        let memory = chain.spare_size * chain.warm();
        let slot = self.registry().add(chain, pools, &tenants)?;
        settings::return_free_memory();
        Ok(json!([slot, memory]))
    }
}
