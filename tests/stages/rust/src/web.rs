//! Answers HTTP requests. A query is the length of the body to answer with.

use fwp::{Connection, Direction, Request, Result, Stage};

const PART: usize = 251 * 200; // a multiple of the body's period

pub struct Web {
    received: usize,
    parts_left: usize,
}

fn body(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8).collect()
}

impl Stage for Web {
    fn init() -> Result<Self> {
        Ok(Self { received: 0, parts_left: 0 })
    }

    fn on_request(&mut self, request: Request) -> Result {
        self.received += request.body().len();
        if request.has_more() {
            return Ok(());
        }
        match request.path() {
            "/whole" | "/close" | "/exit" => {
                request.respond(200, &[], body(request.query().parse()?))?;
                match request.path() {
                    "/close" => request.connection().close()?,
                    "/exit" => fwp::exit(),
                    _ => {}
                }
            }
            "/parts" => {
                self.parts_left = request.query().parse::<usize>()? / PART;
                request.connection().start_response(200, &[], None)?;
                self.on_drain(request.connection())?;
            }
            "/pass" => request.forward()?,
            path => {
                let (method, query, name) =
                    (request.method(), request.query(), request.header("name"));
                let zero = request.respond(200, &[("A", "\0")], "");
                let text = format!("{method} {path} {query} {name:?} {} {zero:?}", self.received);
                request.respond(201, &[("Served-By", "Rust")], text)?;
            }
        }
        Ok(())
    }

    fn on_drain(&mut self, connection: Connection) -> Result {
        while self.parts_left > 0 && !connection.is_blocked(Direction::Reply) {
            self.parts_left -= 1;
            match self.parts_left {
                0 => connection.finish_body(body(PART))?,
                _ => connection.send_body(body(PART))?,
            }
        }
        Ok(())
    }
}
