//! The files that a chain's manifest names by digest. Each is one *layer* (a blob of the bundle),
//! or from bundle format 2 on may be joined from slices of layers, so that a bundle holds once what
//! several of its images share.

use super::oci::{Descriptor, Files, parse_json};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::borrow::Cow;
use std::collections::HashMap;

const SLICES_TYPE: &str = "application/vnd.edgectl.slices+json";
/// The most slices in one bundle. A build's slices average 8 KiB or more, so 512 MiB of images and
/// their source lines need under a third of this.
const MAX_SLICES: usize = 1 << 18;

/// A range of a layer's stored bytes. The bundle format has it as `[layer, offset, length]`.
#[derive(Deserialize)]
#[serde(from = "(String, usize, usize)")]
struct Slice {
    /// The layer's digest.
    layer: String,
    offset: usize,
    length: usize,
}

impl From<(String, usize, usize)> for Slice {
    fn from((layer, offset, length): (String, usize, usize)) -> Self {
        Self { layer, offset, length }
    }
}

/// A file, as the pieces of the bundle's bytes that join to make it.
struct File<'a> {
    parts: Vec<&'a [u8]>,
    /// The sum of the parts' lengths. It is computed once, since a manifest may name a file of many
    /// parts many times.
    size: usize,
}

impl<'a> File<'a> {
    fn of(parts: Vec<&'a [u8]>) -> Self {
        Self { size: parts.iter().map(|part| part.len()).sum(), parts }
    }
}

/// The files, by the digest of the layer that holds each one or lists its slices.
pub(super) struct Layers<'a>(HashMap<&'a str, File<'a>>);

impl<'a> Layers<'a> {
    /// Checks each layer against its digest. Until `resolve_slices`, each layer is one whole file.
    pub(super) fn verify(files: &Files<'a>, descriptors: &'a [Descriptor]) -> Result<Self> {
        let mut layers = HashMap::new();
        for descriptor in descriptors {
            if !layers.contains_key(descriptor.digest.as_str()) {
                layers.insert(descriptor.digest.as_str(), File::of(vec![files.blob(descriptor)?]));
            }
        }
        Ok(Self(layers))
    }

    /// Replaces each list of slices with the parts that it names. A slice is of a layer's stored
    /// bytes, so lists cannot nest or loop.
    pub(super) fn resolve_slices(&mut self, descriptors: &'a [Descriptor]) -> Result<()> {
        let stored = |digest: &str| self.0.get(digest).and_then(|file| file.parts.first().copied());
        let mut joined = HashMap::new();
        let mut count = 0;
        for descriptor in descriptors.iter().filter(|layer| layer.media_type == SLICES_TYPE) {
            let digest = descriptor.digest.as_str();
            if joined.contains_key(digest) {
                continue;
            }
            let slices: Vec<Slice> =
                parse_json("list of slices", stored(digest).unwrap_or_default())?;
            count += slices.len();
            ensure!(count <= MAX_SLICES, "it has more than {MAX_SLICES} slices");
            let parts = slices.iter().map(|Slice { layer, offset, length }| {
                let bytes = stored(layer).with_context(|| format!("it has no layer {layer:?}"))?;
                let part = bytes.get(*offset..).and_then(|rest| rest.get(..*length));
                part.with_context(|| format!("a slice is outside layer {layer:?}"))
            });
            joined.insert(digest, File::of(parts.collect::<Result<_>>()?));
        }
        self.0.extend(joined);
        Ok(())
    }

    /// The file's size in bytes, or 0 if there is no such file.
    pub(super) fn size(&self, digest: &str) -> usize {
        self.0.get(digest).map_or(0, |file| file.size)
    }

    /// Returns a file that must be in one piece, and so needs no copy.
    pub(super) fn unsliced(&self, digest: &str) -> Result<&'a [u8]> {
        let file = self.0.get(digest).with_context(|| format!("it has no layer {digest:?}"))?;
        let [whole] = file.parts[..] else { bail!("its layer {digest:?} may not have slices") };
        Ok(whole)
    }

    /// Returns the file's contents. Slices may repeat, so a file can be far larger than the bundle,
    /// and the caller must have checked its `size` first.
    pub(super) fn file(&self, digest: &str) -> Result<Cow<'a, [u8]>> {
        let File { parts, size } =
            self.0.get(digest).with_context(|| format!("it has no layer {digest:?}"))?;
        if let [whole] = parts[..] {
            return Ok(Cow::Borrowed(whole));
        }
        let mut file = Vec::new();
        file.try_reserve_exact(*size).context("there is no memory for its images")?;
        for part in parts {
            file.extend_from_slice(part);
        }
        Ok(Cow::Owned(file))
    }
}
