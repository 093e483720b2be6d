//! Loading a plugin and editing its maps, here and in the kernel.

use crate::control::mode::Mode;
use anyhow::{Context, Result, anyhow, bail};
use nix::sys::resource::{Resource, setrlimit};
use serde::Deserialize;
use serde_json::{Value, json};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use switch::plugin::{self, Map, Plugin, Program, Refusal, kernel};

const VERIFIER_SECONDS: u64 = 20;
const VERIFIER_MEMORY: u64 = 2 << 30;
const VALE_MODULE: &str = "/sys/module/edgectl_vale/parameters";

#[derive(Deserialize)]
pub struct Hex(#[serde(with = "hex")] pub Vec<u8>);

/// The body of `edged verify`.
pub fn verify_standard_input() -> Result<Result<Program, Refusal>> {
    for (resource, most) in [
        (Resource::RLIMIT_CPU, VERIFIER_SECONDS),
        (Resource::RLIMIT_AS, VERIFIER_MEMORY),
        (Resource::RLIMIT_CORE, 0),
    ] {
        let _ = setrlimit(resource, most, most);
    }
    let mut object = Vec::new();
    std::io::stdin().read_to_end(&mut object)?;
    Ok(plugin::verify(&object))
}

fn verify_aside(name: &str, object: &[u8]) -> Result<Program> {
    let mut command = Command::new("/proc/self/exe");
    let mut child = command
        .arg("verify")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    let _ = child.stdin.take().map(|mut input| input.write_all(object));
    let verdict = serde_json::from_slice(&child.wait_with_output()?.stdout);
    let gave_up = || Refusal {
        reason: format!("the verifier failed, or needed over {VERIFIER_SECONDS} s or 2 GiB"),
        line: None,
    };
    verdict
        .unwrap_or_else(|_| Err(gave_up()))
        .map_err(|refusal| anyhow!("plugin {name} is refused: {}", refusal.reason))
}

#[derive(Clone, Default)]
pub(crate) struct Editor {
    pub plugin: Option<Plugin>,
    plugin_name: String,
}

impl Editor {
    pub(crate) fn load_plugin(&mut self, name: String, object: &[u8]) -> Result<()> {
        self.plugin = Some(Plugin::new(verify_aside(&name, object)?, self.plugin.as_ref()));
        self.plugin_name = name;
        Ok(())
    }

    pub(crate) fn edit_map(
        &mut self,
        name: &str,
        replace: bool,
        remove: &[Hex],
        set: &[(Hex, Hex)],
    ) -> Result<()> {
        let maps = &mut self.plugin.as_mut().context("no plugin is loaded")?.maps;
        let Some(map) =
            maps.iter_mut().find(|map| map.shape.name == name && !map.shape.is_section())
        else {
            bail!("the plugin has no map {name:?}");
        };
        let old = replace.then(|| std::mem::replace(map, Arc::new(Map::new(map.shape.clone()))));
        let map = Arc::make_mut(map);
        let removed = remove.iter().try_for_each(|key| map.remove(&key.0));
        removed
            .and_then(|()| set.iter().try_for_each(|(key, value)| map.set(&key.0, &value.0)))
            .with_context(|| format!("map {name}"))?;
        old.inspect(|old| map.inherit(old));
        Ok(())
    }

    pub(crate) fn describe_plugin(&self) -> Value {
        let Some(plugin) = &self.plugin else { return Value::Null };
        let maps = plugin.maps.iter().enumerate().filter(|(_, map)| !map.shape.is_section()).map(
            |(number, map)| {
                let mut row = json!(map.shape);
                (row["number"], row["entries"]) = (number.into(), map.len().into());
                row.as_object_mut().map(|row| row.remove("initial"));
                row
            },
        );
        json!({"name": self.plugin_name, "instructions": plugin.program.code.len(), "maps": maps.collect::<Vec<_>>()})
    }

    pub(crate) fn list_map(&self, number: usize) -> Result<Value> {
        let map = self
            .plugin
            .as_ref()
            .and_then(|plugin| plugin.maps.get(number))
            .context("no such map")?;
        Ok(map
            .entries()
            .map(|(key, value)| json!([hex::encode(key), hex::encode(value)]))
            .collect())
    }

    /// Returns whether a plugin was installed. Without one, a switch's only host clears the last.
    pub(crate) fn start_in_vale(&self, mode: &Mode) -> Result<bool> {
        let hosts =
            std::fs::read_to_string(Path::new(VALE_MODULE).join("interfaces")).unwrap_or_default();
        let has_plugin = self.plugin.is_some();
        let is_on_it = (has_plugin || !hosts.contains(',')) && self.install_in_vale(mode)?;
        Ok(is_on_it && has_plugin)
    }

    /// Gives the VALE module a copy of the plugin and its maps, if it runs the switch that the host is
    /// on. Returns whether it does.
    pub(crate) fn install_in_vale(&self, mode: &Mode) -> Result<bool> {
        let parameter = |name| Path::new(VALE_MODULE).join(name);
        let switch = std::fs::read_to_string(parameter("clients")).unwrap_or_default();
        let is_on_it = |interface: &str| {
            switch
                .split_once(':')
                .is_some_and(|(switch, _)| interface.starts_with(&format!("{switch}:")))
        };
        if !matches!(mode, Mode::Packets { interface, .. } if is_on_it(interface)) {
            return Ok(false);
        }
        let install = || -> std::io::Result<()> {
            let Some(plugin) = &self.plugin else {
                return std::fs::write(parameter("program"), "-1");
            };
            let loaded = kernel::Loaded::new(&plugin.program)?;
            for map in &plugin.maps {
                map.entries()
                    .try_for_each(|(key, value)| loaded.set(&map.shape.name, key, &value))?;
            }
            std::fs::write(parameter("program"), loaded.fd.as_raw_fd().to_string())
        };
        install().map(|()| true).context("cannot make the plugin the VALE switch's lookup function")
    }
}
