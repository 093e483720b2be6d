//! An OCI image layout in a tar file, with each blob held to its digest.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::collections::HashMap;

pub(super) const MAX_FILES: usize = 256;
const MAX_MANIFEST: usize = 4 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    size: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Artifact {
    pub artifact_type: String,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

pub(super) struct Files<'a>(HashMap<String, &'a [u8]>);

impl<'a> Files<'a> {
    pub(super) fn of_tar(bytes: &'a [u8]) -> Result<Self> {
        const BLOCK: usize = 512;
        let mut files = HashMap::new();
        let mut end = 0_usize;
        let is_padding =
            |gap: Option<&[u8]>| gap.is_some_and(|gap| gap.iter().all(|&byte| byte == 0));
        for (count, entry) in tar::Archive::new(bytes).entries()?.enumerate() {
            ensure!(count < MAX_FILES, "it has more than {MAX_FILES} files");
            let entry = entry.ok().context("it is not a whole tar file")?;
            let start = entry.raw_file_position() as usize;
            ensure!(is_padding(bytes.get(end..end.next_multiple_of(BLOCK))), "it has stray bytes");
            end = start.saturating_add(entry.size() as usize);
            let contents = bytes.get(start..end).context("it is cut short")?;
            files.insert(
                entry.path()?.to_string_lossy().trim_start_matches("./").to_owned(),
                contents,
            );
        }
        ensure!(bytes.len() >= end + 2 * BLOCK, "it is cut short");
        ensure!(is_padding(bytes.get(end..)), "it has stray bytes");
        Ok(Self(files))
    }

    fn get(&self, name: &str) -> Result<&'a [u8]> {
        self.0.get(name).copied().with_context(|| format!("it has no {name:?}"))
    }

    pub(super) fn blob(&self, descriptor: &Descriptor) -> Result<&'a [u8]> {
        let bytes = self.get(&format!("blobs/{}", descriptor.digest.replace(':', "/")))?;
        let hex = hex::encode(Sha256::digest(bytes));
        let matches =
            descriptor.digest == format!("sha256:{hex}") && descriptor.size == bytes.len();
        ensure!(matches, "blob {:?} does not match its digest", descriptor.digest);
        Ok(bytes)
    }
}

pub(super) fn parse<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    ensure!(bytes.len() <= MAX_MANIFEST, "its {what} is larger than 4 MiB");
    serde_json::from_slice(bytes).with_context(|| format!("its {what} is not valid"))
}

/// With its digest.
pub(super) fn find_artifact(files: &Files) -> Result<(String, Artifact)> {
    let layout: Value = parse("oci-layout", files.get("oci-layout")?)?;
    ensure!(layout == json!({"imageLayoutVersion": "1.0.0"}), "its layout has an unknown version");
    let index: Value = parse("index", files.get("index.json")?)?;
    let only = &index["manifests"][0];
    let is_one_manifest = index["schemaVersion"] == 2
        && only["mediaType"] == "application/vnd.oci.image.manifest.v1+json"
        && index["manifests"][1].is_null();
    ensure!(is_one_manifest, "its index does not name one manifest");
    let descriptor = Descriptor::deserialize(only).context("its index is not valid")?;
    let artifact = parse("OCI manifest", files.blob(&descriptor)?)?;
    Ok((descriptor.digest, artifact))
}
