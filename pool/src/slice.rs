//! A `Slice` bounds how long a reset, a park or a wake holds a worker. Work that does not fit in
//! one slice carries on in another, after the worker has served other clients.

use nix::errno::Errno;

/// What each step costs, in units of about a quarter of a microsecond.
pub(crate) mod cost {
    /// Copying or comparing a page.
    pub const PAGE: u32 = 1;
    /// Asking the kernel for a memory file's next page.
    pub const SEEK: u32 = 2;
    /// Having the kernel allocate a page.
    pub const NEW_PAGE: u32 = 8;
    /// Having the kernel unmap a page from guest and host, and free it.
    pub const FREED_PAGE: u32 = 16;
    /// Having the kernel map, unmap or free a run of pages.
    pub const REMAP: u32 = 32;
}

/// The units in a slice, which so takes about as long as a guest's time slice.
const UNITS: u32 = 1024;

/// Why sliced work has not finished.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stop {
    /// The same call, with a new slice, carries on.
    SliceEnded,
    Failed,
}

impl From<Errno> for Stop {
    fn from(_: Errno) -> Self {
        Self::Failed
    }
}

/// The units of work that are left.
pub struct Slice(u32);

impl Default for Slice {
    fn default() -> Self {
        Self(UNITS)
    }
}

impl Slice {
    /// Pays for a step that is about to be taken, unless the slice has ended.
    pub(crate) fn spend(&mut self, units: u32) -> Result<(), Stop> {
        if self.0 == 0 {
            return Err(Stop::SliceEnded);
        }
        self.charge(units);
        Ok(())
    }

    /// Pays for a step that cannot be put off.
    pub(crate) fn charge(&mut self, units: u32) {
        self.0 = self.0.saturating_sub(units);
    }
}

/// Does `work` in as many slices as it takes, for callers that hold up no client. Returns whether
/// the work succeeded.
pub fn finish(mut work: impl FnMut(&mut Slice) -> Result<(), Stop>) -> bool {
    loop {
        match work(&mut Slice::default()) {
            Err(Stop::SliceEnded) => {}
            result => return result.is_ok(),
        }
    }
}
