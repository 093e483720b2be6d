//! The files that a manifest names by digest. Each is a layer, or from format 2 on may be joined
//! from slices of layers, so that a bundle holds once what several of its images share.

use super::oci::{Descriptor, Files, parse};
use anyhow::{Context, Result, ensure};
use std::borrow::Cow;
use std::collections::HashMap;

const SLICES_TYPE: &str = "application/vnd.edgectl.slices+json";
/// In one bundle. A build's slices average 8 KiB or more, so 512 MiB of images and their source
/// lines need under a third of this.
const MAX_SLICES: usize = 1 << 18;

struct File<'a> {
    parts: Vec<&'a [u8]>,
    /// Kept, since a manifest may name one file of many parts many times.
    size: usize,
}

impl<'a> File<'a> {
    fn of(parts: Vec<&'a [u8]>) -> Self {
        Self { size: parts.iter().map(|part| part.len()).sum(), parts }
    }
}

/// By digest.
pub(super) struct Layers<'a>(HashMap<&'a str, File<'a>>);

impl<'a> Layers<'a> {
    /// Holds each layer to its digest, and takes it as a whole file.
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
        let (mut joined, mut count) = (HashMap::new(), 0);
        for descriptor in descriptors.iter().filter(|each| each.media_type == SLICES_TYPE) {
            let digest = descriptor.digest.as_str();
            if joined.contains_key(digest) {
                continue;
            }
            let slices: Vec<(String, usize, usize)> =
                parse("list of slices", stored(digest).unwrap_or_default())?;
            count += slices.len();
            ensure!(count <= MAX_SLICES, "it has more than {MAX_SLICES} slices");
            let parts = slices.iter().map(|(layer, offset, length)| {
                let bytes = stored(layer).with_context(|| format!("it has no layer {layer:?}"))?;
                let part = bytes.get(*offset..).and_then(|rest| rest.get(..*length));
                part.with_context(|| format!("a slice is outside layer {layer:?}"))
            });
            joined.insert(digest, File::of(parts.collect::<Result<_>>()?));
        }
        self.0.extend(joined);
        Ok(())
    }

    /// Zero for a file that is missing.
    pub(super) fn size(&self, digest: &str) -> usize {
        self.0.get(digest).map_or(0, |file| file.size)
    }

    /// Slices may repeat, so the caller must have limited the file's `size`.
    pub(super) fn file(&self, digest: &str) -> Result<Cow<'a, [u8]>> {
        let File { parts, size } =
            self.0.get(digest).with_context(|| format!("it has no layer {digest:?}"))?;
        if let [whole] = parts[..] {
            return Ok(Cow::Borrowed(whole));
        }
        let mut file = Vec::new();
        file.try_reserve_exact(*size).context("there is no memory for its images")?;
        parts.iter().for_each(|part| file.extend_from_slice(part));
        Ok(Cow::Owned(file))
    }
}
