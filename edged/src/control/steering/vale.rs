//! Installs the plugin in the kernel too, as the lookup function of a VALE switch (netmap's
//! software switch). That applies only if this host's interface is a port of the switch that the
//! kernel module `edgectl_vale` runs. The module is driven through its parameters in sysfs.

use crate::control::mode::Mode;
use anyhow::{Context, Result};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::{fs, io};
use switch::plugin::{Plugin, kernel};

const MODULE_PARAMETERS: &str = "/sys/module/edgectl_vale/parameters";
/// Written to the parameter `program` in place of a descriptor, this removes the lookup function.
const NO_PROGRAM: &str = "-1";

fn parameter_path(name: &str) -> PathBuf {
    Path::new(MODULE_PARAMETERS).join(name)
}

/// Returns an empty string if the module is not loaded.
fn read_parameter(name: &str) -> String {
    fs::read_to_string(parameter_path(name)).unwrap_or_default()
}

/// Installs the plugin that the host starts with, and returns whether it went into the kernel.
///
/// A host that starts without a plugin removes any that an earlier host left in the kernel, unless
/// the switch has several hosts, since the plugin may then be another host's.
pub(crate) fn install_at_start(plugin: Option<&Plugin>, mode: &Mode) -> Result<bool> {
    if plugin.is_some() {
        return install(plugin, mode);
    }
    let has_several_hosts = read_parameter("interfaces").contains(',');
    if !has_several_hosts {
        install(None, mode)?;
    }
    Ok(false)
}

/// Gives the module a copy of the plugin and its maps, or with `None` removes the module's copy.
/// Returns false, and does nothing, unless this host is on the module's switch.
pub(crate) fn install(plugin: Option<&Plugin>, mode: &Mode) -> Result<bool> {
    if !is_on_switch(mode) {
        return Ok(false);
    }
    write_program(plugin).context("cannot make the plugin the VALE switch's lookup function")?;
    Ok(true)
}

/// A port is named `SWITCH:PORT`, and the module's parameter `clients` is one port of its switch.
fn is_on_switch(mode: &Mode) -> bool {
    let clients_port = read_parameter("clients");
    match (mode.interface(), clients_port.split_once(':')) {
        (Some(interface), Some((switch, _))) => interface.starts_with(&format!("{switch}:")),
        _ => false,
    }
}

fn write_program(plugin: Option<&Plugin>) -> io::Result<()> {
    let Some(plugin) = plugin else { return fs::write(parameter_path("program"), NO_PROGRAM) };
    let loaded = kernel::Loaded::new(&plugin.program)?;
    for map in &plugin.maps {
        for (key, value) in map.entries() {
            loaded.set(&map.shape.name, key, &value)?;
        }
    }
    fs::write(parameter_path("program"), loaded.fd.as_raw_fd().to_string())
}
