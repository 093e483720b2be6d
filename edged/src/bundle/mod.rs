//! Opens a bundle, and checks its manifest and its images. Nothing in it is written to a disk.

mod layers;
pub mod lines;
pub(crate) mod manifest;
mod oci;

use crate::bundle::lines::Lines;
use crate::bundle::manifest::{FORMAT, MAX_STAGES, Manifest};
use anyhow::{Context, Result, bail, ensure};
use layers::Layers;
use mma::abi;
use oci::{Files, MAX_FILES, find_artifact, parse};
use pool::{Image, Isolation};
use serde::Deserialize;
use std::env::consts::ARCH;
use std::{fmt, fs::File, io::Read, path::Path};

/// The format in which an image or its source lines may be joined from slices of layers.
const SLICED_FORMAT: u64 = 2;
const MAX_SIZE: u64 = 512 << 20;
const MAX_LINES: usize = 32 << 20;
const MICRO_VMS: [Isolation; 2] = [Isolation::Firecracker, Isolation::Unikraft];
const ARTIFACT_TYPE: &str = "application/vnd.edgectl.bundle";

pub struct Bundle {
    pub digest: String,
    pub manifest: Manifest,
    /// One for each group, for this processor.
    pub programs: Vec<Program>,
}

pub struct Program {
    pub image: Image,
    pub image_size: usize,
    pub lines: Lines,
    /// Its images for the isolations that boot one.
    pub micro_vms: Vec<MicroVmProgram>,
}

pub struct MicroVmProgram {
    pub isolation: Isolation,
    pub image: Vec<u8>,
    pub footprint: usize,
    pub lines: Lines,
}

/// A refusal that building the same chain again would not mend.
#[derive(Debug)]
struct TooLarge(&'static str);

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

#[derive(Deserialize)]
struct Versions {
    format: u64,
    abi: u64,
}

impl Bundle {
    pub fn open(path: &Path) -> Result<Self> {
        let (bundle, arch) = Self::open_for_any(path)?;
        ensure!(
            arch == ARCH,
            "{}: this bundle is for {arch}, and this machine is {ARCH}\nMake it again with `edgectl build --arch {ARCH}`.",
            path.display()
        );
        Ok(bundle)
    }

    /// Also says which processor its programs are for: this one, if it has those.
    pub fn open_for_any(path: &Path) -> Result<(Self, &'static str)> {
        let read = || {
            let file = File::open(path)?;
            ensure!(file.metadata()?.len() <= MAX_SIZE, "it is larger than 512 MiB");
            let mut bytes = Vec::new();
            file.take(MAX_SIZE).read_to_end(&mut bytes)?;
            Ok(bytes)
        };
        let bytes =
            read().with_context(|| format!("{}: cannot read the bundle", path.display()))?;
        Self::parse(&bytes).map_err(|error| {
            let fix = if error.is::<TooLarge>() {
                "Use fewer groups, or set `isolation`: with `auto`, each group has three images."
            } else {
                "Make it again with `edgectl build`."
            };
            anyhow::anyhow!("{}: this bundle cannot be used: {error:#}\n{fix}", path.display())
        })
    }

    /// Adds the groups of an operator's middlebox at the start or at the end.
    pub(crate) fn require(&mut self, mut required: Self, at_start: bool) -> Result<()> {
        let (name, own) = (&required.manifest.name, &mut self.manifest);
        let is_plain = required.manifest.backends.is_empty()
            && required.manifest.stages().all(|stage| stage.secrets.is_empty());
        ensure!(
            required.manifest.is_middlebox() && is_plain,
            "chain {name} cannot be put around others.\nIt needs `match: all`, and no backends or secrets."
        );
        // An endpoint's traffic ends in its last stage.
        if at_start || own.is_middlebox() {
            required.manifest.groups.iter_mut().for_each(|group| group.is_required = true);
            let at = if at_start { 0 } else { own.groups.len() };
            own.groups.splice(at..at, required.manifest.groups);
            self.programs.splice(at..at, required.programs);
        }
        ensure!(
            own.groups.len() <= MAX_STAGES,
            "with those of {name}, chain {} has over {MAX_STAGES} groups",
            own.name
        );
        Ok(())
    }

    fn parse(bytes: &[u8]) -> Result<(Self, &'static str)> {
        let damaged = "it is damaged";
        let files = Files::of_tar(bytes).context(damaged)?;
        let (digest, artifact) = find_artifact(&files).context(damaged)?;
        ensure!(artifact.artifact_type == ARTIFACT_TYPE, "it is another kind of OCI artifact");
        ensure!(artifact.layers.len() <= MAX_FILES, "it has more than {MAX_FILES} layers");
        let config = files.blob(&artifact.config).context(damaged)?;
        let mut layers = Layers::verify(&files, &artifact.layers).context(damaged)?;

        let Versions { format, abi } = parse("manifest", config)?;
        if !(FORMAT..=SLICED_FORMAT).contains(&format) || abi != abi::VERSION as u64 {
            bail!(
                "it has format {format} and interface version {abi}, and this edgectl knows formats up to \
                 {SLICED_FORMAT} and version {}; one from a newer edgectl needs an upgrade here",
                abi::VERSION
            );
        }
        let manifest: Manifest = parse("manifest", config)?;
        manifest.check()?;
        if format >= SLICED_FORMAT {
            layers.resolve_slices(&artifact.layers)?;
        }

        let arches = arches(&manifest);
        let arch = arches.first().filter(|_| !arches.contains(&ARCH)).map_or(ARCH, |other| other);
        let platform = format!("{arch}-sandbox");
        // Many groups may name one file, and each gets a copy.
        let named = manifest.groups.iter().flat_map(|group| group.images.values());
        let images =
            named.clone().map(|blobs| layers.size(&blobs.image)).fold(0, usize::saturating_add);
        ensure!(
            images <= MAX_SIZE as usize,
            TooLarge("its groups' images take over 512 MiB together")
        );
        let lines = named.map(|blobs| layers.size(&blobs.lines)).fold(0, usize::saturating_add);
        ensure!(lines <= MAX_LINES, TooLarge("its source lines take over 32 MiB"));
        // Slices can join to far more than the file's size, and loading copies an image a few times.
        ensure!(
            pool::reserve::check_address_space(4 * (images + lines)).is_ok(),
            TooLarge("this host is short of memory for its images")
        );
        let names = MICRO_VMS.map(|isolation| format!("{arch}-{isolation}"));
        let programs = manifest.groups.iter().map(|group| {
            let blobs = group
                .images
                .get(&platform)
                .with_context(|| format!("it has no image for {platform}"))?;
            let file = layers.file(&blobs.image)?;
            let image = Image::parse(&file, arch)
                .with_context(|| format!("the image of group {} is refused", group.name))?;
            let lines = |digest: &str| {
                serde_json::from_slice(&layers.file(digest)?)
                    .context("its source lines are not valid")
            };
            let mut micro_vms = Vec::new();
            for (isolation, name) in MICRO_VMS.into_iter().zip(&names) {
                if let Some(blobs) = group.images.get(name) {
                    let (image, footprint) =
                        (layers.file(&blobs.image)?.into_owned(), blobs.footprint);
                    micro_vms.push(MicroVmProgram {
                        isolation,
                        image,
                        footprint,
                        lines: lines(&blobs.lines)?,
                    });
                }
            }
            Ok(Program { image, image_size: file.len(), lines: lines(&blobs.lines)?, micro_vms })
        });
        Ok((Self { digest, programs: programs.collect::<Result<_>>()?, manifest }, arch))
    }
}

/// The processors for which every group has an image.
pub fn arches(manifest: &Manifest) -> Vec<&'static str> {
    let has = |arch: &&str| {
        manifest.groups.iter().all(|group| group.images.contains_key(&format!("{arch}-sandbox")))
    };
    Image::ARCHES.into_iter().map(|(arch, _)| arch).filter(has).collect()
}
