//! A middlebox that ends each UDP packet over IPv4 with its `mark` setting, and counts the packet.

use fwp::{Direction, Kind, Message, Result, Stage};

const UDP_CHECKSUM: std::ops::Range<usize> = 26..28;

pub struct Stamp {
    mark: u8,
}

impl Stage for Stamp {
    fn init() -> Result<Self> {
        Ok(Self { mark: fwp::setting("mark").ok_or("no mark")?.parse()? })
    }

    fn on_settings(&mut self) -> Result {
        *self = Self::init()?;
        Ok(())
    }

    fn on_message(&mut self, mut message: Message) -> Result {
        assert_eq!(message.kind(), Kind::Packet);
        let packet = message.data_mut();
        packet[UDP_CHECKSUM].fill(0); // which means that it has none
        packet[packet.len() - 1] = self.mark;
        message.connection().count(Direction::Forward, 1, 77)?;
        Ok(message.forward()?)
    }
}
