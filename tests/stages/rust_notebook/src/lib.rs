//! Uses storage as notebook.c does, and keys and the idle hook too.

use fwp::storage::{self, List};
use fwp::{Connection, Direction, Fetch, Message, Request, Response, Result, Stage};
use std::collections::HashMap;
use std::fmt::Write;

#[derive(Default)]
struct Notebook {
    /// The counter at the instance's start.
    loaded: Option<u64>,
    requests: u64,
    /// The client that waits for each call to another key.
    clients: HashMap<Connection, Connection>,
}

fn number(value: Option<&[u8]>) -> Result<u64> {
    Ok(std::str::from_utf8(value.unwrap_or(b"0"))?.parse()?)
}

fn write_all(body: &str) -> Result {
    for line in body.lines() {
        match line.split(' ').collect::<Vec<_>>()[..] {
            ["put", name, len, seed] => {
                let bytes = (seed.parse::<u64>()?..).map(|it| (it % 251) as u8);
                storage::put(name, bytes.take(len.parse()?).collect::<Vec<_>>())?
            }
            ["delete", name] => storage::delete(name)?,
            _ => return Err("not a write".into()),
        }
    }
    Ok(())
}

fn list(client: Connection, query: &str, names_only: bool) -> Result {
    let [limit, prefix, after] = query.split(',').collect::<Vec<_>>()[..] else {
        return Err("not a list".into());
    };
    let mut list = List::new(prefix).after(after);
    if limit != "0" {
        list = list.limit(limit.parse()?);
    }
    if names_only {
        list = list.names_only();
    }
    Ok(list.read(move |_: &mut Notebook, page| {
        let (page, mut text) = (page?, String::new());
        for (name, value) in page.entries() {
            let sum: u32 = value.iter().copied().map(u32::from).sum();
            writeln!(text, "{name} {} {sum}", value.len())?;
        }
        Ok(client.respond(if page.next_after().is_some() { 206 } else { 200 }, &[], text)?)
    })?)
}

fn reply_after_commit(client: Connection) -> Result {
    Ok(storage::sync(move |_: &mut Notebook, result| match result {
        Err(storage::Error::Full) => Ok(client.respond(507, &[], "")?),
        other => Ok(client.respond(other.map(|()| 200)?, &[], "")?),
    })?)
}

impl Notebook {
    fn save(&mut self) -> Result {
        Ok(storage::put("requests", self.requests.to_string())?)
    }
}

impl Stage for Notebook {
    fn init() -> Result<Self> {
        if fwp::setting("saves_when_idle").is_some() {
            fwp::on_idle(Self::save);
        }
        Ok(Self::default())
    }

    fn on_start(&mut self) -> Result {
        Ok(storage::get("count", |stage: &mut Self, value| {
            stage.loaded = Some(number(value?)?);
            Ok(())
        })?)
    }

    fn on_request(&mut self, request: Request) -> Result {
        let (client, query) = (request.connection(), request.query());
        self.requests += 1;
        write_all(std::str::from_utf8(request.body())?)?;
        match request.path() {
            "/get" => storage::get(query, move |_: &mut Self, value| match value? {
                Some(value) => Ok(client.respond(200, &[], value)?),
                None => Ok(client.respond(404, &[], "")?),
            })?,
            "/list" => list(client, query, false)?,
            "/names" => list(client, query, true)?,
            "/sync" => reply_after_commit(client)?,
            "/count" => storage::get("count", move |_: &mut Self, value| {
                let count = (number(value?)? + 1).to_string();
                storage::put("count", &count)?;
                Ok(client.respond(200, &[], count)?)
            })?,
            "/loaded" => client.respond(200, &[], self.loaded.ok_or("too soon")?.to_string())?,
            "/exit" => {
                reply_after_commit(client)?;
                fwp::exit();
            }
            "/key" => client.respond(200, &[], format!("{:?}", fwp::key()))?,
            "/key-of" => {
                let call = Connection::connect_key("app", query)?;
                call.send(Direction::Forward, "GET /key HTTP/1.1\r\nHost: app\r\n\r\n")?;
                self.clients.insert(call, client);
            }
            "/fetch-key" => {
                let fetch = Fetch::new("app", "GET", "/key").for_connection(client);
                if query.is_empty() { fetch } else { fetch.key(query) }.send()?;
            }
            _ => client.respond(200, &[], "0")?,
        }
        Ok(())
    }

    fn on_response(&mut self, response: Response) -> Result {
        let client = response.connection().ok_or("no client waits")?;
        Ok(client.respond(response.status(), &[], response.body())?)
    }

    fn on_reply(&mut self, message: Message) -> Result {
        let client = self.clients.remove(&message.connection()).ok_or("no client waits")?;
        client.respond(200, &[], message.data())?;
        Ok(message.connection().close()?)
    }
}

fwp::stage!(Notebook);
