//! Answers datagrams of the form `COMMAND ARGUMENT`.

use fwp::{Connection, Direction, Message, Result, Stage};
use regex::Regex;
use std::cell::Cell;
use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::hint::black_box;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

static LOCKED: Mutex<u32> = Mutex::new(10);
thread_local! {
    static LOCAL: Cell<u32> = const { Cell::new(20) };
}

pub struct Commands {
    pattern: Regex,
    seen: HashMap<String, u32>,
    started: Option<Instant>,
    timer_is_for: Option<Connection>,
    /// The client that each connection to the backend is for.
    clients: HashMap<Connection, Connection>,
}

impl Stage for Commands {
    fn init() -> Result<Self> {
        LOCAL.set(LOCAL.get() + 100);
        Ok(Self {
            pattern: Regex::new("([a-z]+)@([a-z]+)")?,
            seen: HashMap::new(),
            started: None,
            timer_is_for: None,
            clients: HashMap::new(),
        })
    }

    fn on_start(&mut self) -> Result {
        self.started = Some(Instant::now());
        Ok(())
    }

    fn on_message(&mut self, message: Message) -> Result {
        let text = std::str::from_utf8(message.data())?.to_lowercase();
        let (command, argument) = text.split_once(' ').unwrap_or((&text, ""));
        match command {
            "refuse" => message.refuse(),
            "timer" => {
                self.timer_is_for = Some(message.connection());
                fwp::set_timer(Duration::from_millis(argument.parse()?));
            }
            "backend" => {
                let backend = Connection::to_backend(argument)?;
                self.clients.insert(backend, message.connection());
                backend.send(Direction::Forward, "hello")?;
            }
            _ => message.reply(self.answer(command, argument, &message)?)?,
        }
        Ok(())
    }

    fn on_reply(&mut self, message: Message) -> Result {
        Ok(self.clients[&message.connection()].send(Direction::Reply, message.data())?)
    }

    fn on_end(&mut self, backend: Connection, _: Direction) -> Result {
        Ok(backend.close()?)
    }

    fn on_close(&mut self, connection: Connection) -> Result {
        if let Some(client) = self.clients.remove(&connection) {
            client.send(Direction::Reply, "closed")?;
        }
        Ok(())
    }

    fn on_timer(&mut self) -> Result {
        let elapsed = self.started.ok_or("on_start did not run")?.elapsed();
        let client = self.timer_is_for.ok_or("no timer was set")?;
        Ok(client.send(Direction::Reply, elapsed.as_millis().to_string())?)
    }
}

impl Commands {
    fn answer(&mut self, command: &str, argument: &str, message: &Message) -> Result<String> {
        Ok(match command {
            "count" => {
                let seen = self.seen.entry(argument.into()).or_default();
                let mut locked = LOCKED.lock()?;
                *seen += 1;
                *locked += 1;
                LOCAL.set(LOCAL.get() + 1);
                format!("{seen} {locked} {}", LOCAL.get())
            }
            "peer" => {
                let peer = message.connection().peer().ok_or("no peer")?;
                format!("{:?} {} {}", message.kind(), peer.address, peer.local_address.port())
            }
            "setting" => format!("{:?}", fwp::setting(argument)),
            "clock" => SystemTime::UNIX_EPOCH.elapsed()?.as_secs().to_string(),
            "cancel" => format!("{:?}", fwp::cancel_timer()),
            "print" => {
                print!("one ");
                println!("line");
                eprintln!("{:.2}", 2f64.powf(argument.parse()?));
                String::new()
            }
            "random" => random_numbers()?.map(|it| format!("{it:x}")).join(" "),
            "json" => {
                let value: serde_json::Value = serde_json::from_str(argument)?;
                serde_json::json!({"last": value["list"][1]}).to_string()
            }
            "regex" => self.pattern.replace_all(argument, "$2:$1").into_owned(),
            "errors" => {
                let too_big = message.reply(vec![0; fwp::MAX_LEN + 1]);
                format!("{too_big:?} {:?}", message.connection().pause(Direction::Forward))
            }
            "file" => format!("{:?}", std::fs::read(argument).map_err(|error| error.kind())),
            "exit" => format!("{:?}", fwp::exit()),
            "unwrap" => parse(argument).to_string(), // the call
            "allocate" => black_box(vec![1u8; argument.parse()?]).len().to_string(),
            _ => return Err(format!("no command {command}").into()),
        })
    }
}

#[inline(never)]
fn parse(text: &str) -> u8 {
    text.split(',').map(|word| word.parse::<u8>().expect("a small number")).sum() // the panic
}

fn random_numbers() -> Result<[u64; 5]> {
    let (mut own, mut old) = ([0; 8], [0; 8]);
    fwp::fill_random(&mut own);
    old_getrandom::getrandom(&mut old).map_err(|error| error.to_string())?;
    let new = getrandom::u64()?;
    let hash = RandomState::new().hash_one(0);
    Ok([u64::from_le_bytes(own), u64::from_le_bytes(old), new, rand::random(), hash])
}
