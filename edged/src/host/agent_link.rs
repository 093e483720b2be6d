//! A managed host's standard input and output, whose other ends its parent has.

use crate::control::threads::spawn_critical;
use crate::reload;
use anyhow::Result;
use serde::Serialize;
use std::io::Write;
use std::sync::mpsc::{self, Receiver};

/// Starts the `orphan` thread, which ends the process when standard input closes: a host that has
/// lost its parent must not keep the runtime folder's lock. Each line that comes before is passed on.
pub(super) fn watch_input() -> Result<Receiver<String>> {
    let (sender, lines) = mpsc::channel();
    spawn_critical("orphan", move || {
        for line in std::io::stdin().lines().map_while(Result::ok) {
            let _ = sender.send(line);
        }
        if !reload::has_handed_over() {
            std::process::exit(1);
        }
        Ok(())
    })?;
    Ok(lines)
}

/// Prints one line of JSON.
pub(super) fn report(message: &impl Serialize) {
    let _ = writeln!(std::io::stdout(), "{}", serde_json::json!(message));
}

/// Says why this daemon cannot take over, and ends it with no clean-up, since all that it has open is
/// still the old daemon's.
pub(super) fn fail_to_take_over(error: &anyhow::Error) -> ! {
    report(&serde_json::json!({"error": format!("{error:#}")}));
    std::process::exit(1)
}
