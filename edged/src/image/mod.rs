//! The instance image: a parked instance in a form that another daemon can take. A reload and a
//! move both use it, and `docs/images.md` has the format.
//!
//! | Module | Job | Runs on a worker |
//! | --- | --- | --- |
//! | `batch` | Instances as bytes, and the checks on those that come | yes |
//! | `streams` | The records of their streams | yes |
//! | `processor` | Whether a host can run what another has run | no |

pub(crate) mod batch;
pub(crate) mod processor;
pub(crate) mod streams;

use anyhow::{Result, ensure};

/// The version of all that is in this module, and of a snapshot's bytes.
pub(crate) const FORMAT: u32 = 1;

/// Fails unless this daemon reads images of this format.
pub(crate) fn check_format(format: u32) -> Result<()> {
    ensure!(
        format <= FORMAT,
        "the image is newer: its format is version {format}, and this edgectl reads up to {FORMAT}"
    );
    ensure!(format > 0, "the image is damaged: it has no format");
    Ok(())
}
