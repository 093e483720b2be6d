//! A stage in the middle of a group, which the next stage answers during its sends.

use fwp::{Connection, Direction, Kind, Message, Result, Stage};

pub struct Filter {
    forwarded: u32,
}

impl Stage for Filter {
    fn init() -> Result<Self> {
        Ok(Self { forwarded: 0 })
    }

    fn on_open(&mut self, connection: Connection) -> Result {
        if let Some(fact) = fwp::setting("fact") {
            connection.hold_open();
            connection.open(&[("fact", &fact)])?;
        }
        Ok(())
    }

    fn on_message(&mut self, mut message: Message) -> Result {
        if message.kind() != Kind::Request {
            message.data_mut().make_ascii_uppercase();
        }
        message.forward()?;
        self.forwarded += 1;
        Ok(())
    }

    /// A datagram gets the count, which shows whether `on_message` has finished.
    fn on_reply(&mut self, message: Message) -> Result {
        if message.kind() != Kind::Datagram {
            return Ok(message.forward()?);
        }
        let suffix = format!(" #{}", self.forwarded);
        let data = [message.data(), suffix.as_bytes()].concat();
        Ok(message.connection().send(Direction::Reply, data)?)
    }
}
