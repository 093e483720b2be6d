//! The program's settings, which the build has made from chain.yaml. `docs/bundles.md` lists them.

use crate::loader::Prefix;
use crate::net::Backend;
use alloc::{string::String, vec::Vec};

/// An HTTP GET that is served before the snapshot.
#[derive(Clone)]
pub struct WarmUp {
    pub times: usize,
    pub target: String,
}

#[derive(Clone, Default)]
pub struct Settings {
    pub arguments: Vec<Vec<u8>>,
    /// Each as `NAME=VALUE`.
    pub environment: Vec<Vec<u8>>,
    pub prefixes: Vec<Prefix>,
    pub working_folder: String,
    pub uid: u32,
    pub gid: u32,
    pub port: Option<u16>,
    /// What the chain listens for: `tcp`, `udp` or both.
    pub protocols: String,
    pub warm_up: Vec<WarmUp>,
    pub backends: Vec<Backend>,
    pub is_per_key: bool,
    pub has_storage: bool,
    /// Whether the program gets SIGTERM before its instance is ended.
    pub gets_notice: bool,
}

impl Settings {
    /// Each setting is a byte for the stage, then its name and its value, each ending in a zero.
    /// They come in the order of their names, secrets last. One that is malformed is ignored.
    pub fn parse(bytes: &[u8]) -> Self {
        let mut settings = Self::default();
        // The stage's byte is 0 too, and so gives an empty string.
        let mut strings = bytes.split(|&byte| byte == 0).map(String::from_utf8_lossy);
        while let (Some(_), Some(name), Some(value)) =
            (strings.next(), strings.next(), strings.next())
        {
            settings.add(&name, &value);
        }
        settings
    }

    fn add(&mut self, name: &str, value: &str) -> Option<()> {
        match name.split_once('.').unwrap_or((name, "")) {
            ("arg", _) => self.arguments.push(value.into()),
            ("env", name) => self.environment.push([name, "=", value].concat().into()),
            ("prefix", name) => {
                self.prefixes.push(Prefix { name: name.into(), text: value.into() })
            }
            ("cwd", _) => self.working_folder = value.into(),
            ("uid", _) => self.uid = value.parse().ok()?,
            ("gid", _) => self.gid = value.parse().ok()?,
            ("port", _) => self.port = value.parse().ok(),
            ("protocols", _) => self.protocols = value.into(),
            ("per_key", _) => self.is_per_key = true,
            ("storage", _) => self.has_storage = true,
            ("notice", _) => self.gets_notice = true,
            ("warm_up", _) => {
                let (times, target) = value.split_once(' ')?;
                self.warm_up.push(WarmUp { times: times.parse().ok()?, target: target.into() });
            }
            ("backend", _) => {
                let mut words = value.split(' ');
                let (ip, port) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
                self.backends.push(Backend { ip, port, name: words.next()?.into() });
            }
            _ => {}
        }
        Some(())
    }
}
