//! Whether this host's processor can run an instance that another has run.
//!
//! A guest chooses its code once, by the features that it finds, and a program keeps its threads'
//! registers in memory, in the processor's own layout. So the new processor needs every feature of
//! the old one that a guest can use, and the same layout for the old one's registers.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::collections::BTreeSet;

#[derive(Serialize, Deserialize)]
pub(crate) struct Processor {
    arch: String,
    features: BTreeSet<String>,
}

/// The names of those of the listed features that this processor has.
macro_rules! detected {
    ($detect:ident: $($name:tt)*) => {
        [$(($name, std::arch::$detect!($name))),*]
            .into_iter()
            .filter_map(|(name, is_there)| is_there.then(|| name.to_owned()))
            .collect::<BTreeSet<String>>()
    };
}

#[cfg(target_arch = "x86_64")]
fn features() -> BTreeSet<String> {
    use std::arch::x86_64::__cpuid_count;
    const XSAVE_LEAF: u32 = 0xd;
    let mut features = detected!(is_x86_feature_detected:
        "sse3" "ssse3" "sse4.1" "sse4.2" "sse4a" "popcnt" "lzcnt" "movbe" "cmpxchg16b" "bmi1" "bmi2"
        "adx" "tbm" "rtm" "rdrand" "rdseed" "aes" "pclmulqdq" "sha" "sha512" "sm3" "sm4" "gfni" "vaes"
        "vpclmulqdq" "xsave" "xsaveopt" "xsavec" "f16c" "fma" "avx" "avx2" "avxvnni" "avxifma"
        "avxneconvert" "avxvnniint8" "avxvnniint16" "avx512f" "avx512cd" "avx512bw" "avx512dq"
        "avx512vl" "avx512ifma" "avx512vbmi" "avx512vbmi2" "avx512vnni" "avx512bitalg" "avx512bf16"
        "avx512fp16" "avx512vpopcntdq" "avx512vp2intersect");
    if features.contains("xsave") {
        // The first two components, x87 and SSE, are in the same place everywhere.
        let components = __cpuid_count(XSAVE_LEAF, 0).eax;
        for component in (2..u32::BITS).filter(|number| components >> number & 1 == 1) {
            let offset = __cpuid_count(XSAVE_LEAF, component).ebx;
            features.insert(format!("XSAVE component {component} at offset {offset}"));
        }
    }
    features
}

#[cfg(target_arch = "aarch64")]
fn features() -> BTreeSet<String> {
    detected!(is_aarch64_feature_detected:
        "aes" "pmull" "sha2" "sha3" "sm4" "crc" "lse" "rcpc" "rdm" "fp16" "dotprod" "i8mm" "bf16"
        "sve" "sve2")
}

impl Processor {
    pub(crate) fn of_this_host() -> Self {
        Self { arch: std::env::consts::ARCH.into(), features: features() }
    }

    /// Fails, and says why, unless this processor can run what `other` has run.
    pub(crate) fn check_can_follow(&self, other: &Self) -> Result<()> {
        ensure!(
            self.arch == other.arch,
            "its processor is {}, and the image is for {:.20}",
            self.arch,
            other.arch
        );
        let missing: Vec<&str> =
            other.features.difference(&self.features).map(|it| &**it).collect();
        ensure!(missing.is_empty(), "its processor lacks {:.300}", missing.join(", "));
        Ok(())
    }
}
