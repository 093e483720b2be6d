//! Reads a program stage's settings. Under `process` and `kvm` the Linux layer does that inside the
//! guest.

use crate::microvm::bridge::{BackendAddress, Network};

#[derive(Default)]
pub(super) struct Settings {
    /// The command. For a tenant's own kernel, only the arguments.
    pub args: Vec<String>,
    /// Each variable, as `NAME=VALUE`.
    pub env: Vec<String>,
    pub cwd: String,
    pub warm_up: Vec<WarmUp>,
    /// For a tenant's own Unikraft image: where its parts are among the bundle's files.
    pub kernel: Option<String>,
    pub initrd: Option<String>,
    pub network: Network,
}

/// An HTTP GET that each guest serves before it gets a client.
pub(super) struct WarmUp {
    pub times: u32,
    pub target: String,
}

fn parse_warm_up(value: &str) -> Option<WarmUp> {
    let (times, target) = value.split_once(' ')?;
    Some(WarmUp { times: times.parse().ok()?, target: target.into() })
}

fn parse_backend(value: &str) -> Option<BackendAddress> {
    let mut words = value.split(' ');
    let (address, port) = (words.next()?.parse().ok()?, words.next()?.parse().ok()?);
    Some(BackendAddress { address, port, name: words.next()?.into() })
}

impl Settings {
    /// `encoded` is as `abi.h` describes, and the entries of each list are in order. An error
    /// completes a sentence whose subject is the program.
    pub(super) fn parse(mut encoded: &[u8]) -> Result<Self, String> {
        if encoded.len() > mma::abi::MAX_SETTINGS {
            return Err("has settings that are larger than 64 KiB".into());
        }
        let mut settings = Self::default();
        while let [_stage, rest @ ..] = encoded {
            let mut parts = rest.splitn(3, |&byte| byte == 0);
            let mut text = || String::from_utf8_lossy(parts.next().unwrap_or_default());
            let (name, value) = (text(), text());
            settings.set(&name, &value).ok_or(format!("has an invalid setting {name}"))?;
            encoded = parts.next().unwrap_or_default();
        }
        if settings.network.port == 0 {
            return Err("has no `port`, which under unikraft cannot be found out\n\
                        Add the port that it listens on."
                .into());
        }
        Ok(settings)
    }

    fn set(&mut self, name: &str, value: &str) -> Option<()> {
        match name.split_once('.').unwrap_or((name, "")) {
            ("arg", _) => self.args.push(value.into()),
            ("env", variable) => self.env.push(format!("{variable}={value}")),
            ("cwd", _) => self.cwd = value.into(),
            ("warm_up", _) => self.warm_up.push(parse_warm_up(value)?),
            ("kernel", _) => self.kernel = Some(value.into()),
            ("initrd", _) => self.initrd = Some(value.into()),
            ("port", _) => self.network.port = value.parse().ok()?,
            ("protocols", _) => {
                self.network.has_tcp = value.contains("tcp");
                self.network.has_udp = value.contains("udp");
            }
            // The guest has no IPv6, so a backend's IPv6 address is left out.
            ("backend", _) => self.network.backends.extend(parse_backend(value)),
            _ => {}
        }
        Some(())
    }
}
