//! Opens a bundle, and checks its manifest and its images. A bundle is untrusted input, and opening
//! it writes nothing to a disk.
//!
//! A bundle has two manifests. The *OCI manifest* lists its blobs. The chain's `Manifest`, which
//! "manifest" alone means, describes the chain and its *groups*: stages that share a sandbox, and
//! are linked into one image. Each image comes with *source lines*, a table from its code addresses
//! to places in the source.
//!
//! From the outside in: `file` holds the bytes, `oci` reads them as a tar file, `layers` finds the
//! files that the manifest names, `manifest` and `check` describe the chain, and `lines` is an
//! image's table for backtraces. `settings` encodes the manifest's settings for a guest.
//!
//! All of this runs on the main thread or on a control thread. Workers only read a `Manifest`.

pub(crate) mod check;
mod file;
mod layers;
pub mod lines;
pub(crate) mod manifest;
mod oci;
pub(crate) mod settings;

use anyhow::{Context, Result, anyhow, bail, ensure};
use check::MAX_STAGES;
use file::{Contents, MAX_SIZE, ProgramFiles};
use layers::Layers;
use lines::Lines;
use manifest::{Group, LinuxProgram, Manifest};
use mma::abi;
use oci::{Files, FoundArtifact, MAX_FILES, find_artifact, parse_json};
use pool::{Image, Isolation, Layout};
use serde::Deserialize;
use std::env::consts::ARCH;
use std::{fmt, path::Path, sync::Arc};

const OLDEST_FORMAT: u64 = 1;
/// The format from which on an image or its source lines may be joined from slices of layers
/// (the bundle's blobs), so that data which several images contain is stored only once.
const SLICED_FORMAT: u64 = 2;
/// The newest format, in which a group may have an unmodified program and its files.
const PROGRAM_FORMAT: u64 = 3;
const MAX_PROGRAM_LAYERS: usize = 200;
/// The most bytes of source lines, for all images together.
const MAX_LINES_SIZE: usize = 32 << 20;
/// An image is copied a few times while it is loaded. So the host must have address space for this
/// multiple of the size of the images and their source lines.
const COPIES_WHILE_LOADING: usize = 4;
const ARTIFACT_TYPE: &str = "application/vnd.edgectl.bundle";

pub struct Bundle {
    /// The digest of the OCI manifest, which identifies the bundle.
    pub digest: String,
    pub manifest: Manifest,
    /// One for each group, all for the same processor.
    pub programs: Vec<Program>,
    /// Another daemon's snapshot of each group that runs, to take the place of the inits. A bundle's
    /// file has none.
    pub snapshots: Vec<Vec<u8>>,
}

/// A group's code.
pub struct Program {
    /// The image that the isolations `process` and `kvm` run.
    pub image: Image,
    /// The size of that image's file and of `files`, in bytes.
    pub image_size: usize,
    pub lines: Lines,
    /// For an unmodified program: its files.
    pub files: Option<ProgramFiles>,
    /// The group's images for microVMs, if the bundle has any.
    pub micro_vms: Vec<MicroVmProgram>,
}

pub struct MicroVmProgram {
    pub isolation: Isolation,
    pub image: Vec<u8>,
    /// The bytes of memory that the microVM needs to load the image.
    pub footprint: usize,
    pub lines: Lines,
}

/// Where the operator's groups go in a tenant's chain.
#[derive(Clone, Copy)]
pub(crate) enum Position {
    Before,
    After,
}

/// An error that gets different advice from the rest, since building the chain again would not mend
/// it.
#[derive(Debug)]
struct TooLarge(&'static str);

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

impl Bundle {
    /// Opens a bundle to run it. Fails unless it has programs for this machine's processor.
    pub fn open(path: &Path) -> Result<Self> {
        let bundle = Self::open_for_any_arch(path)?;
        let arch = choose_arch(&bundle.manifest);
        ensure!(
            arch == ARCH,
            "{}: this bundle is for {arch}, and this machine is {ARCH}\nMake it again with `edgectl build --arch {ARCH}`.",
            path.display()
        );
        Ok(bundle)
    }

    /// Opens a bundle to inspect it. The programs may be for another processor than this machine's.
    pub fn open_for_any_arch(path: &Path) -> Result<Self> {
        let contents = Contents::open(path)
            .with_context(|| format!("{}: cannot read the bundle", path.display()))?;
        Self::parse(&Arc::new(contents)).map_err(|error| {
            let fix = if error.is::<TooLarge>() {
                "Use fewer groups, or set `isolation`: with `auto`, each group has three images."
            } else {
                "Make it again with `edgectl build`."
            };
            anyhow!("{}: this bundle cannot be used: {error:#}\n{fix}", path.display())
        })
    }

    /// Adds the groups of a middlebox that the operator requires around every chain.
    pub(crate) fn add_required(&mut self, mut required: Self, position: Position) -> Result<()> {
        let name = &required.manifest.name;
        let is_self_contained = required.manifest.backends.is_empty()
            && required.manifest.stages().all(|stage| stage.secrets.is_empty());
        ensure!(
            required.manifest.is_middlebox() && is_self_contained,
            "chain {name} cannot be put around others.\nIt needs `match: all`, and no backends or secrets."
        );
        let index = match position {
            // No packet reaches a chain that only other chains call.
            Position::Before if self.manifest.is_internal() => None,
            Position::Before => Some(0),
            Position::After if self.manifest.is_middlebox() => Some(self.manifest.groups.len()),
            // A service's traffic ends in its last stage, so it would never reach a later group.
            Position::After => None,
        };
        if let Some(index) = index {
            for group in &mut required.manifest.groups {
                group.is_required = true;
            }
            self.manifest.groups.splice(index..index, required.manifest.groups);
            self.programs.splice(index..index, required.programs);
        }
        ensure!(
            self.manifest.groups.len() <= MAX_STAGES,
            "with those of {name}, chain {} has over {MAX_STAGES} groups",
            self.manifest.name
        );
        Ok(())
    }

    fn parse(contents: &Arc<Contents>) -> Result<Self> {
        let damaged = "it is damaged";
        let files = Files::of_tar(contents).context(damaged)?;
        let FoundArtifact { digest, artifact } = find_artifact(&files).context(damaged)?;
        ensure!(artifact.artifact_type == ARTIFACT_TYPE, "it is another kind of OCI artifact");
        ensure!(artifact.layers.len() <= MAX_FILES, "it has more than {MAX_FILES} layers");
        let config = files.blob(&artifact.config).context(damaged)?;
        let mut layers = Layers::verify(&files, &artifact.layers).context(damaged)?;

        check_versions(config)?;
        let manifest: Manifest = parse_json("manifest", config)?;
        manifest.check()?;
        ensure!(
            contents.len() as u64 <= MAX_SIZE
                || manifest.groups.iter().any(|group| group.program.is_some()),
            "it is larger than {} MiB, and has no program",
            MAX_SIZE >> 20
        );
        if manifest.format >= SLICED_FORMAT {
            layers.resolve_slices(&artifact.layers)?;
        }
        check_sizes(&manifest, &layers)?;

        let arch = choose_arch(&manifest);
        let programs =
            manifest.groups.iter().map(|group| Program::read(group, arch, &layers, contents));
        let programs = programs.collect::<Result<_>>()?;
        Ok(Self { digest, programs, manifest, snapshots: Vec::new() })
    }
}

/// Reads only the manifest's two version numbers, so that a bundle from a newer edgectl is refused
/// for its version, and not for some key that this daemon does not know.
fn check_versions(config: &[u8]) -> Result<()> {
    #[derive(Deserialize)]
    struct Versions {
        format: u64,
        abi: u64,
    }
    let Versions { format, abi } = parse_json("manifest", config)?;
    if !(OLDEST_FORMAT..=PROGRAM_FORMAT).contains(&format)
        || !(abi::VERSION..=abi::CALLS_VERSION).contains(&(abi as usize))
    {
        bail!(
            "it has format {format} and interface version {abi}, and this edgectl knows formats up to \
             {PROGRAM_FORMAT} and versions up to {}; one from a newer edgectl needs an upgrade here",
            abi::CALLS_VERSION
        );
    }
    Ok(())
}

/// Limits the memory that the programs will take, counting the images for all processors, although
/// only one processor's are read. That memory can be far more than the bundle's own size, because
/// slices may repeat, and because each group that names a file gets its own copy.
fn check_sizes(manifest: &Manifest, layers: &Layers) -> Result<()> {
    let mut images_size: usize = 0;
    let mut lines_size: usize = 0;
    for blobs in manifest.groups.iter().flat_map(|group| group.images.values()) {
        images_size = images_size.saturating_add(layers.size(&blobs.image));
        lines_size = lines_size.saturating_add(layers.size(&blobs.lines));
    }
    ensure!(
        images_size <= MAX_SIZE as usize,
        TooLarge("its groups' images take over 512 MiB together")
    );
    ensure!(lines_size <= MAX_LINES_SIZE, TooLarge("its source lines take over 32 MiB"));
    let needed = COPIES_WHILE_LOADING * (images_size + lines_size);
    ensure!(
        pool::reserve::check_address_space(needed).is_ok(),
        TooLarge("this host is short of memory for its images")
    );
    Ok(())
}

impl Program {
    fn read(
        group: &Group,
        arch: &'static str,
        layers: &Layers,
        contents: &Arc<Contents>,
    ) -> Result<Self> {
        let read_lines = |digest: &str| -> Result<Lines> {
            serde_json::from_slice(&layers.file(digest)?).context("its source lines are not valid")
        };
        let platform = sandbox_platform(arch);
        let blobs = group
            .images
            .get(&platform)
            .with_context(|| format!("it has no image for {platform}"))?;
        let file = layers.file(&blobs.image)?;
        let layout = if group.program.is_some() { Layout::Linux } else { Layout::Stages };
        let image = Image::parse(&file, arch, layout)
            .with_context(|| format!("the image of group {} is refused", group.name))?;

        let mut micro_vms = Vec::new();
        for isolation in Isolation::micro_vms() {
            if let Some(blobs) = group.images.get(&format!("{arch}-{isolation}")) {
                micro_vms.push(MicroVmProgram {
                    isolation,
                    image: layers.file(&blobs.image)?.into_owned(),
                    footprint: blobs.footprint,
                    lines: read_lines(&blobs.lines)?,
                });
            }
        }
        let files =
            group.program.as_ref().map(|it| find_files(it, layers, contents)).transpose()?;
        let image_size = file.len() + files.as_ref().map_or(0, ProgramFiles::size);
        Ok(Self { image, image_size, lines: read_lines(&blobs.lines)?, files, micro_vms })
    }
}

fn find_files(
    program: &LinuxProgram,
    layers: &Layers,
    contents: &Arc<Contents>,
) -> Result<ProgramFiles> {
    ensure!(
        program.layers.len() <= MAX_PROGRAM_LAYERS,
        "its program has more than {MAX_PROGRAM_LAYERS} layers"
    );
    let digests = [&program.tree].into_iter().chain(&program.layers);
    let parts = digests.map(|digest| layers.unsliced(digest)).collect::<Result<Vec<_>>>()?;
    ProgramFiles::new(contents, &parts)
}

/// The key in `Group::images` of the image for the isolations `process` and `kvm`.
fn sandbox_platform(arch: &str) -> String {
    format!("{arch}-sandbox")
}

/// The processors for which every group has an image.
pub fn arches(manifest: &Manifest) -> Vec<&'static str> {
    let is_complete = |arch: &&str| {
        manifest.groups.iter().all(|group| group.images.contains_key(&sandbox_platform(arch)))
    };
    Image::ARCHES.into_iter().map(|(arch, _)| arch).filter(is_complete).collect()
}

/// Chooses the processor whose images are read. If the bundle is complete for some processor but
/// not for this machine's, it is the first such one, so that the bundle can still be inspected.
/// Otherwise it is this machine's.
fn choose_arch(manifest: &Manifest) -> &'static str {
    let arches = arches(manifest);
    match arches.first() {
        Some(first) if !arches.contains(&ARCH) => first,
        _ => ARCH,
    }
}
