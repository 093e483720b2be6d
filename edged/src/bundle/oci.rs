//! Reads a bundle's outer form: an OCI image layout in an uncompressed tar file. Each blob is
//! checked against its digest, and none is copied.

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use std::{collections::HashMap, io::Cursor};

/// The most files in the tar file, and the most layers in the artifact.
pub(super) const MAX_FILES: usize = 256;
const MAX_JSON_SIZE: usize = 4 << 20;
const TAR_BLOCK: usize = 512;

/// OCI's reference to a blob.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: String,
    size: usize,
}

/// An OCI manifest, which lists the bundle's blobs. The chain's own manifest is the blob that
/// `config` names.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Artifact {
    pub artifact_type: String,
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

/// The contents of the tar file's members, by path.
pub(super) struct Files<'a>(HashMap<String, &'a [u8]>);

impl<'a> Files<'a> {
    /// Fails if the padding after a member, or anything after the last member, is not all zeros.
    pub(super) fn of_tar(bytes: &'a [u8]) -> Result<Self> {
        let mut files = HashMap::new();
        // Where the previous member's contents end.
        let mut end = 0_usize;
        let is_padding =
            |gap: Option<&[u8]>| gap.is_some_and(|gap| gap.iter().all(|&byte| byte == 0));
        // Raw, since otherwise an extended header of any size would be copied to memory. No name in
        // a layout needs one.
        let mut archive = tar::Archive::new(Cursor::new(bytes));
        for (count, entry) in archive.entries_with_seek()?.raw(true).enumerate() {
            ensure!(count < MAX_FILES, "it has more than {MAX_FILES} files");
            let entry = entry.ok().context("it is not a whole tar file")?;
            let start = entry.raw_file_position() as usize;
            ensure!(
                is_padding(bytes.get(end..end.next_multiple_of(TAR_BLOCK))),
                "it has stray bytes"
            );
            end = start.saturating_add(entry.size() as usize);
            let contents = bytes.get(start..end).context("it is cut short")?;
            files.insert(
                entry.path()?.to_string_lossy().trim_start_matches("./").to_owned(),
                contents,
            );
        }
        // A tar file ends with two blocks of zeros.
        ensure!(bytes.len() >= end + 2 * TAR_BLOCK, "it is cut short");
        ensure!(is_padding(bytes.get(end..)), "it has stray bytes");
        Ok(Self(files))
    }

    fn get(&self, name: &str) -> Result<&'a [u8]> {
        self.0.get(name).copied().with_context(|| format!("it has no {name:?}"))
    }

    /// Returns the blob, once it is checked against the descriptor's digest and size.
    pub(super) fn blob(&self, descriptor: &Descriptor) -> Result<&'a [u8]> {
        let bytes = self.get(&format!("blobs/{}", descriptor.digest.replace(':', "/")))?;
        let hex = hex::encode(Sha256::digest(bytes));
        let matches =
            descriptor.digest == format!("sha256:{hex}") && descriptor.size == bytes.len();
        ensure!(matches, "blob {:?} does not match its digest", descriptor.digest);
        Ok(bytes)
    }
}

/// Parses JSON of a limited size. `what` names the file in an error.
pub(super) fn parse_json<T: DeserializeOwned>(what: &str, bytes: &[u8]) -> Result<T> {
    ensure!(bytes.len() <= MAX_JSON_SIZE, "its {what} is larger than 4 MiB");
    serde_json::from_slice(bytes).with_context(|| format!("its {what} is not valid"))
}

pub(super) struct FoundArtifact {
    /// The digest of the artifact's OCI manifest, which identifies the bundle.
    pub digest: String,
    pub artifact: Artifact,
}

/// Reads the one OCI manifest that the layout's index names.
pub(super) fn find_artifact(files: &Files) -> Result<FoundArtifact> {
    let layout: Value = parse_json("oci-layout", files.get("oci-layout")?)?;
    ensure!(layout == json!({"imageLayoutVersion": "1.0.0"}), "its layout has an unknown version");
    let index: Value = parse_json("index", files.get("index.json")?)?;
    let first = &index["manifests"][0];
    let is_one_manifest = index["schemaVersion"] == 2
        && first["mediaType"] == "application/vnd.oci.image.manifest.v1+json"
        && index["manifests"][1].is_null();
    ensure!(is_one_manifest, "its index does not name one manifest");
    let descriptor = Descriptor::deserialize(first).context("its index is not valid")?;
    let artifact = parse_json("OCI manifest", files.blob(&descriptor)?)?;
    Ok(FoundArtifact { digest: descriptor.digest, artifact })
}
