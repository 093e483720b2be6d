//! All that happens before the snapshot: the program starts, listens, serves its warm-up, and
//! settles. Each step is taken when all of its threads wait.

mod early;
mod settings;

pub use settings::Settings;

use crate::Errno;
use crate::files::{FileId, output};
use crate::host::abi::{self, Header};
use crate::host::clock::{self, MILLISECOND};
use crate::host::{self, rings};
use crate::kernel::Kernel;
use crate::loader::{Command, ExecError};
use crate::net::{SOCK_DGRAM, SOCK_STREAM};
use crate::process::{self, NO_FORK};
use alloc::{
    boxed::Box, collections::VecDeque, format, string::String, string::ToString, vec::Vec,
};
use core::fmt;
use linux_raw_sys::general::{AT_FDCWD, O_RDONLY, O_WRONLY};
use linux_raw_sys::net::MSG_NOSIGNAL;
use settings::WarmUp;

/// A warm-up request is over once the program has been silent for this long after answering.
const SILENCE: u64 = 250 * MILLISECOND;
/// How far the clock is moved on after the warm-up, with its timers firing, so that no instance has
/// to fire those. Node, for one, keeps the text of its `Date` header for a second.
const SETTLING_TIME: u64 = 1100 * MILLISECOND;
/// The same, for a program that has had no warm-up.
const SHORT_SETTLING_TIME: u64 = 20 * MILLISECOND;

/// A warm-up request that the program is serving.
struct Request {
    socket: FileId,
    /// The start of the response, which has its status.
    start: Vec<u8>,
    /// When the last of the response came.
    answered_ns: Option<u64>,
}

enum Step {
    AwaitingListener,
    WarmingUp(Option<Request>),
    Settling { until_ns: u64 },
}

pub struct Startup {
    step: Step,
    timeout_ns: u64,
    deadline_ns: u64,
    port: Option<u16>,
    protocols: String,
    warm_up: VecDeque<WarmUp>,
    settling_ns: u64,
    /// All of the settings, in case the program has to be started again.
    settings: Settings,
    /// How many entries of the warm-up have had a request sent.
    warm_ups_begun: usize,
    /// Whether the program stands still for an early snapshot.
    is_paused: bool,
    /// In an instance: the messages of the clients that wait for the program to listen.
    from_clients: Vec<(Header, Vec<u8>)>,
}

impl Startup {
    /// When the start-up has next to be looked at, if the program has no timer before that.
    pub fn wake_ns(&self) -> u64 {
        match self.step {
            Step::WarmingUp(Some(Request { answered_ns: Some(at), .. })) => at + SILENCE,
            _ => self.deadline_ns,
        }
    }

    /// The name and kind of each protocol that the chain listens for.
    fn kinds(&self) -> Vec<(&'static str, u32)> {
        let all = [("tcp", SOCK_STREAM), ("udp", SOCK_DGRAM)];
        all.into_iter().filter(|(name, _)| self.protocols.contains(name)).collect()
    }
}

fn list(ports: &[u16]) -> String {
    ports.iter().map(u16::to_string).collect::<Vec<_>>().join(", ")
}

impl Kernel {
    pub fn start_program(&mut self, settings: Settings, timeout_ns: u64) {
        let Settings { arguments, environment, working_folder, port, protocols, warm_up, .. } =
            settings.clone();
        self.startup = Some(Box::new(Startup {
            step: Step::AwaitingListener,
            timeout_ns,
            deadline_ns: clock::now() + timeout_ns,
            port,
            protocols,
            settling_ns: if warm_up.is_empty() { SHORT_SETTLING_TIME } else { SETTLING_TIME },
            warm_up: warm_up.into(),
            settings: settings.clone(),
            warm_ups_begun: 0,
            is_paused: false,
            from_clients: Vec::new(),
        }));
        self.network.backends = settings.backends;
        self.process.prefixes = settings.prefixes;
        self.fs.add_special_files();
        let _ = self.set_id(&[settings.uid as usize], false);
        let _ = self.set_id(&[settings.gid as usize], true);
        self.instance.is_per_key = settings.is_per_key;
        self.instance.may_ask_for_notice = settings.gets_notice;
        if settings.is_per_key {
            self.fs.add_key_files();
        }
        if settings.has_storage {
            self.fs.add_volume();
        }
        for (path, flags) in
            [("/dev/null", O_RDONLY), ("/dev/stdout", O_WRONLY), ("/dev/stderr", O_WRONLY)]
        {
            let _ = self.open_path(AT_FDCWD, path.as_bytes(), flags, 0);
        }
        match self.make_folders(working_folder.as_bytes()) {
            Ok(ino) => self.fs.working_folder = ino,
            Err(_) => self.fail_startup(format_args!(
                "cannot work in {working_folder}, which is not a folder."
            )),
        }

        let path = self.search_path(arguments.first().map_or(&[], |name| name), &environment);
        if let Err(ExecError { error, path }) =
            self.execute(Command { path, arguments, environment })
        {
            let cause = match error {
                Errno::ENOENT => "is not among its files.\nAdd it under `files`.",
                Errno::EACCES => "is not an executable file.\nUse `chmod +x` on it.",
                Errno::ENOEXEC => {
                    "is neither a program for x86-64 Linux nor a script with a `#!` line."
                }
                error => error.description().unwrap_or_default(),
            };
            self.fail_startup(format_args!("cannot be started: {path} {cause}"));
        }
    }

    /// The path of the command `name`, as a shell would find it.
    fn search_path(&mut self, name: &[u8], environment: &[Vec<u8>]) -> Vec<u8> {
        let folders = environment.iter().find_map(|variable| variable.strip_prefix(b"PATH="));
        let folders = folders.filter(|_| !name.contains(&b'/')).into_iter();
        let mut paths = folders
            .flat_map(|it| it.split(|&byte| byte == b':'))
            .map(|it| [it, b"/", name].concat());
        paths.find(|path| self.find_executable(path).is_ok()).unwrap_or(name.into())
    }

    /// Tells the host why the program will not be ready. `cause` follows the program's name.
    pub fn fail_startup(&mut self, cause: fmt::Arguments) -> ! {
        self.output.flush();
        let mut cause = cause.to_string();
        // A long traceback may have pushed this out of the lines that the host shows.
        if self.output.has_logged(NO_FORK) {
            cause = format!("{cause}\nBefore that, {NO_FORK}");
        }
        if self.instance.has_started {
            self.fail_resuming(&cause);
        }
        let cause = &cause.as_bytes()[..cause.len().min(abi::MAX_LOG)];
        rings::put_urgent(Header::new(abi::EVENT_EXIT, 0), cause);
        rings::publish();
        host::yield_now()
    }

    pub fn check_start_timeout(&mut self, now_ns: u64) {
        if self.storage.is_awaited() && !self.fs.volume.is_mounted {
            return self.renew_start_timeout();
        }
        let Some(startup) = self.startup.take_if(|startup| now_ns >= startup.deadline_ns) else {
            return;
        };
        let within =
            format!("within its `start_timeout` of {} ms", startup.timeout_ns / MILLISECOND);
        let cause = match (&startup.step, startup.warm_up.front()) {
            (Step::WarmingUp(_), Some(warm_up)) => {
                format!("did not finish its `warm_up` of {} {within}.", warm_up.target)
            }
            _ => match self.missing_listener(&startup) {
                Some(missing) => format!("did not listen {within}. {missing}"),
                None => format!("listens, but was never idle {within}."),
            },
        };
        self.fail_startup(format_args!("{cause}"));
    }

    /// Says what the program has yet to listen on, if anything.
    fn missing_listener(&self, startup: &Startup) -> Option<String> {
        startup.kinds().into_iter().find_map(|(name, kind)| {
            match (startup.port, &self.ports(kind)[..]) {
                (Some(port), ports) if ports.contains(&port) => None,
                (Some(port), []) => Some(format!("Nothing listens on {name}/{port}.")),
                (Some(port), ports) => Some(format!(
                    "It listens on {name} port {}, and `port` is {port}.",
                    list(ports)
                )),
                (None, []) => Some(format!("It has no {name} port.")),
                (None, _) => None,
            }
        })
    }

    /// Takes the start-up's next step. Returns false if there is nothing to do but yield.
    pub fn advance_startup(&mut self) -> bool {
        let Some(mut startup) = self.startup.take() else { return false };
        let entries_left = startup.warm_up.len();
        let has_advanced = match &mut startup.step {
            Step::AwaitingListener if self.storage.is_awaited() => false,
            Step::AwaitingListener => self.find_ports(&mut startup),
            Step::WarmingUp(_) if self.instance.has_started => {
                for (header, body) in startup.from_clients {
                    self.receive_from_chain(header, &body);
                }
                return true;
            }
            Step::WarmingUp(request) => match startup.warm_up.front_mut() {
                Some(warm_up) => {
                    startup.warm_ups_begun = startup.settings.warm_up.len() + 1 - entries_left;
                    let has_advanced = self.warm_up(request, warm_up);
                    startup.warm_up.pop_front_if(|warm_up| warm_up.times == 0);
                    has_advanced
                }
                None => {
                    startup.step = Step::Settling { until_ns: clock::now() + startup.settling_ns };
                    true
                }
            },
            Step::Settling { .. } if self.chain.awaits_outbox() => false,
            Step::Settling { until_ns } => {
                let Some(due_ns) = self.next_timer().filter(|due_ns| due_ns <= until_ns) else {
                    self.output.flush();
                    if self.instance.is_per_key {
                        output::log(
                            b"edgectl: the snapshot was taken with the program ready for clients.",
                        );
                    }
                    self.memory.prepare_for_snapshot();
                    return false;
                };
                let skipped_ns = due_ns.saturating_sub(clock::now());
                self.clock.shift(skipped_ns);
                startup.deadline_ns += skipped_ns;
                self.fire_timers(due_ns);
                true
            }
        };
        self.startup = Some(startup);
        has_advanced
    }

    /// Notes the ports for the chain's clients, and returns true, if the program listens on them.
    fn find_ports(&mut self, startup: &mut Startup) -> bool {
        if let Some(missing) = self.missing_listener(startup) {
            let awaits_host = self.chain.awaits_outbox() || self.chain.has_backends();
            if self.next_timer().is_none() && !awaits_host {
                self.fail_startup(format_args!(
                    "does not listen, and waits for what will never come. {missing}"
                ));
            }
            return false;
        }
        for (name, kind) in startup.kinds() {
            let port = match (startup.port, &self.ports(kind)[..]) {
                (Some(port), _) | (None, &[port]) => port,
                (None, ports) => self.fail_startup(format_args!(
                    "listens on the {name} ports {}.\nSay with `port` which one is for clients.",
                    list(ports)
                )),
            };
            *(if kind == SOCK_STREAM {
                &mut self.chain.tcp_port
            } else {
                &mut self.chain.udp_port
            }) = port;
        }
        startup.step = Step::WarmingUp(None);
        true
    }

    /// Sends the next request, or reads the response to the last. Returns whether it did either.
    fn warm_up(&mut self, slot: &mut Option<Request>, warm_up: &mut WarmUp) -> bool {
        let target = &warm_up.target;
        let Some(request) = slot else {
            let Some(socket) = self.connect_as_client(self.chain.tcp_port) else {
                self.fail_startup(format_args!("has no tcp port for its `warm_up` of {target}."));
            };
            let text = format!(
                "GET {target} HTTP/1.1\r\nHost: localhost\r\nUser-Agent: {}-warm-up\r\nAccept: */*\r\n\
                 Connection: close\r\n\r\n",
                process::HOST_NAME
            );
            let _ = self.send_bytes(socket, text.as_bytes(), MSG_NOSIGNAL);
            *slot = Some(Request { socket, start: Vec::new(), answered_ns: None });
            return true;
        };
        let mut buffer = [0; 4096];
        match self.take_input(request.socket, &mut [&mut buffer], 0, 0).map(|it| it.len) {
            Ok(len @ 1..) => {
                request.start.extend(buffer[..len].iter().take(64 - request.start.len()));
                request.answered_ns = Some(clock::now());
                return true;
            }
            Err(Errno::EAGAIN)
                if request.answered_ns.is_none_or(|at| clock::now() < at + SILENCE) =>
            {
                return false;
            }
            _ => {}
        }
        let start = String::from_utf8_lossy(&request.start);
        let Some(status) = start.lines().next() else {
            self.fail_startup(format_args!(
                "closed the connection of its `warm_up` of {target} without answering."
            ));
        };
        warm_up.times = warm_up.times.saturating_sub(1);
        let code = status.strip_prefix("HTTP/").and_then(|rest| rest.split(' ').nth(1));
        if warm_up.times == 0 && code.is_some_and(|code| code.starts_with('5')) {
            self.fail_startup(format_args!("answered its `warm_up` of {target} with {status}."));
        }
        if warm_up.times == 0 && !code.is_some_and(|code| code.starts_with(['2', '3'])) {
            output::log(
                format!("edgectl: the `warm_up` of {target} was answered with {status}").as_bytes(),
            );
        }
        self.release(request.socket);
        *slot = None;
        true
    }
}
