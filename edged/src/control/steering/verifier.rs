//! Verifies a plugin in a child process, `edged verify`, whose time and memory are limited.
//!
//! A hostile program can make the verifier slow, large or crash, and none of that may harm the
//! daemon. The child reads the object on standard input, and writes its verdict to standard output
//! as JSON.

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, setrlimit};
use std::io::{Read, Write};
use std::process::{Command, Stdio};
use switch::plugin::{self, Program, Refusal};

const MAX_CPU_SECONDS: u64 = 20;
const MAX_MEMORY: u64 = 2 << 30;

/// The child's side: limits this process, and verifies the object on standard input.
pub fn verify_standard_input() -> Result<Result<Program, Refusal>> {
    for (resource, limit) in [
        (Resource::RLIMIT_CPU, MAX_CPU_SECONDS),
        (Resource::RLIMIT_AS, MAX_MEMORY),
        (Resource::RLIMIT_CORE, 0),
    ] {
        let _ = setrlimit(resource, limit, limit);
    }
    let mut object = Vec::new();
    std::io::stdin().read_to_end(&mut object)?;
    Ok(plugin::verify(&object))
}

/// The daemon's side: runs the child, and blocks until it ends. `name` is the plugin's, for errors.
pub(super) fn verify_in_child(name: &str, object: &[u8]) -> Result<Program> {
    let mut child = Command::new("/proc/self/exe")
        .arg("verify")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()?;
    if let Some(mut input) = child.stdin.take() {
        // If the child has died, its missing verdict shows that.
        let _ = input.write_all(object);
    }
    let output = child.wait_with_output()?;
    let reason = match serde_json::from_slice::<Result<Program, Refusal>>(&output.stdout) {
        Ok(Ok(program)) => return Ok(program),
        Ok(Err(refusal)) => refusal.reason,
        Err(_) => format!("the verifier failed, or needed over {MAX_CPU_SECONDS} s or 2 GiB"),
    };
    Err(anyhow!("plugin {name} is refused: {reason}"))
}
