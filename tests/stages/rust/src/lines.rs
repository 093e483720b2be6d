//! Sends a stream back in brackets, one line for each tick of the timer.

use fwp::{Connection, Direction, Message, Result, Stage};
use std::time::Duration;

pub struct Lines {
    paused: Option<Connection>,
}

impl Stage for Lines {
    fn init() -> Result<Self> {
        Ok(Self { paused: None })
    }

    fn on_open(&mut self, connection: Connection) -> Result {
        Ok(connection.send(Direction::Reply, format!("{:?}", connection.fact("fact")))?)
    }

    fn on_message(&mut self, mut message: Message) -> Result {
        let line = message.data().split_inclusive(|&byte| byte == b'\n').next().unwrap_or_default();
        message.reply([b"[", line, b"]"].concat())?;
        message.advance(line.len());
        if !message.data().is_empty() {
            self.paused = Some(message.connection());
            message.keep()?;
            fwp::set_timer(Duration::from_millis(1));
        }
        Ok(())
    }

    fn on_timer(&mut self) -> Result {
        Ok(self.paused.take().ok_or("nothing is paused")?.resume(Direction::Forward)?)
    }

    fn on_end(&mut self, connection: Connection, _: Direction) -> Result {
        connection.send(Direction::Reply, "end")?;
        Ok(connection.end(Direction::Reply)?)
    }
}
