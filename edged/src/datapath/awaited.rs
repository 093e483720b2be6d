//! Which chains have had packets before they were loaded. A host that is starting loads those first.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// Chains whose numbers are equal modulo this share a flag, which can only change their order.
const FLAGS: usize = 4096;

pub struct AwaitedChains(Box<[AtomicBool]>);

impl Default for AwaitedChains {
    fn default() -> Self {
        Self((0..FLAGS).map(|_| AtomicBool::new(false)).collect())
    }
}

impl AwaitedChains {
    pub fn add(&self, number: u32) {
        self.0[number as usize % FLAGS].store(true, Relaxed);
    }

    pub fn contains(&self, number: u32) -> bool {
        self.0[number as usize % FLAGS].load(Relaxed)
    }
}
