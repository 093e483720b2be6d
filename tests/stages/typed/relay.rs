//! Serves mirror.proto by calling another chain's, as relay.c does.

use fwp::{Answer, Call, CallError, Message, Stage};
use procedures::{All, Colour, Line, mirror};
use std::time::Duration;

fwp::procedures!();

struct Relay {
    results: u32,
}

impl Stage for Relay {
    fn init() -> fwp::Result<Self> {
        Ok(Self { results: 0 })
    }

    fn on_message(&mut self, message: Message) -> fwp::Result {
        procedures::dispatch(self, message)
    }
}

impl procedures::Mirror for Relay {
    fn echo(&mut self, request: All, answer: Answer<All>) -> fwp::Result {
        mirror::echo(Call::new(), &request, |relay: &mut Self, result| {
            relay.results += 1;
            answer.send(&result?);
            Ok(())
        })?;
        Ok(())
    }

    fn print(&mut self, request: All, answer: Answer<Line>) -> fwp::Result {
        mirror::print(Call::new(), &request, |_: &mut Self, result| {
            answer.send(&result?);
            Ok(())
        })?;
        Ok(())
    }

    /// With a colour it shows what Rust makes of the request, and otherwise of the call's error.
    fn spoil(&mut self, request: All, answer: Answer<All>) -> fwp::Result {
        match request.colour {
            Colour::BLUE => answer.fail(format!("{} {:?}", self.results, request.inners)),
            Colour::BELOW => answer.send(&All { blob: vec![0; 6], ..All::default() }),
            Colour::RED => {
                let options = Call::new().key(&request.text).timeout(Duration::from_secs(60));
                mirror::spoil(options, &request, |_: &mut Self, result| {
                    let CallError { kind, may_have_run, text, .. } = result.unwrap_err();
                    answer.fail(format!("{kind:?} {may_have_run} {text}"));
                    Ok(())
                })?;
            }
            Colour(other) => return Err(format!("no colour {other}").into()),
        }
        Ok(())
    }
}

fwp::stage!(Relay);
