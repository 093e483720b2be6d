//! The plugin, its maps and its answers, and the chains' subscribers.
//!
//! All of it is copied while the old daemon serves. From then on only traffic changes it, by new
//! answers and by the plugin's writes to its maps. Only those changes are copied while clients wait.

use super::bulk::Bulk;
use crate::control::registry::ChainRegistry;
use crate::control::state::Control;
use crate::control::steering::{PluginEditor, SavedSubscriptions};
use crate::datapath::worker::{AnswerPage, AnswerRange, Worker};
use anyhow::{Context, Result, ensure};
use mma::Descriptors;
use serde::{Deserialize, Serialize};
use std::iter::repeat;
use std::sync::Arc;
use switch::lookup::SavedAnswer;
use switch::plugin::{Map, MapError, Plugin, Program};

/// How many answers a worker copies in one command, during which its clients wait.
const ANSWERS_PER_COMMAND: usize = 2048;

#[derive(Serialize, Deserialize)]
pub(super) struct Steering {
    plugin: Option<CarriedPlugin>,
    /// With their chains' numbers.
    subscriptions: Vec<(u32, SavedSubscriptions)>,
}

#[derive(Serialize, Deserialize)]
struct CarriedPlugin {
    name: String,
    /// The old daemon has verified it.
    program: Program,
    contents: Contents,
}

/// Some or all of a plugin's map entries and answers.
#[derive(Serialize, Deserialize)]
pub(super) struct Contents {
    /// For each map, its entries: a key, and then its value.
    maps: Vec<Bulk>,
    /// For each worker.
    answers: Vec<Bulk>,
}

impl Steering {
    pub(super) fn collect(
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<Self> {
        let subscriptions = registry.subscriptions().map(|(number, all)| (number, all.save()));
        let subscriptions = subscriptions.collect();
        let PluginEditor { plugin: Some(plugin), name } = registry.plugin_editor.clone() else {
            return Ok(Self { plugin: None, subscriptions });
        };
        plugin.maps.iter().for_each(|map| map.forget_writes());
        // This command also waits for the plugin's runs that are under way, so each write is either
        // in the copy below or counts as new.
        registry.command(repeat(()), Worker::mark_answers_unsaved);
        let maps = plugin.maps.iter().map(|map| write_entries(map.entries(), files));
        let maps = maps.collect::<Result<_>>()?;
        let contents = Contents { maps, answers: save_answers(control, registry, files)? };
        let plugin = CarriedPlugin { name, program: Program::clone(&plugin.program), contents };
        Ok(Self { plugin: Some(plugin), subscriptions })
    }

    pub(super) fn restore(
        self,
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<()> {
        let subscriptions = self.subscriptions.into_iter();
        let subscriptions = subscriptions.map(|(number, saved)| (number, saved.into())).collect();
        let Some(CarriedPlugin { name, program, contents }) = self.plugin else {
            registry.inherit_steering(PluginEditor::default(), subscriptions);
            return Ok(());
        };
        let mut plugin = Plugin::new(program, None);
        for (map, entries) in plugin.maps.iter_mut().zip(contents.maps) {
            let map = Arc::make_mut(map);
            let sizes = EntrySizes::of(map);
            sizes.read(entries, files, |key, value| map.set(key, value))?;
        }
        registry.inherit_steering(PluginEditor { plugin: Some(plugin), name }, subscriptions);
        restore_answers(contents.answers, control, registry, files)
    }
}

impl Contents {
    /// What has changed since `Steering::collect`, if there is a plugin.
    pub(super) fn collect_changes(
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<Option<Self>> {
        let Some(plugin) = &registry.plugin_editor.plugin else { return Ok(None) };
        let maps = plugin.maps.iter().map(|map| write_entries(map.written_entries(), files));
        let maps = maps.collect::<Result<_>>()?;
        Ok(Some(Self { maps, answers: save_answers(control, registry, files)? }))
    }

    pub(super) fn restore_changes(
        self,
        control: &Control,
        registry: &mut ChainRegistry,
        files: &mut Descriptors,
    ) -> Result<()> {
        let plugin = registry.plugin_editor.plugin.as_ref().context("no plugin is loaded")?;
        for (map, entries) in plugin.maps.iter().zip(self.maps) {
            EntrySizes::of(map).read(entries, files, |key, value| map.overwrite(key, value))?;
        }
        restore_answers(self.answers, control, registry, files)
    }
}

fn write_entries<'a>(
    entries: impl Iterator<Item = (&'a [u8], Vec<u8>)>,
    files: &mut Descriptors,
) -> Result<Bulk> {
    let mut bytes = Vec::new();
    for (key, value) in entries {
        bytes.extend_from_slice(key);
        bytes.extend_from_slice(&value);
    }
    Bulk::write(&bytes, files)
}

struct EntrySizes {
    key: usize,
    whole: usize,
}

impl EntrySizes {
    fn of(map: &Map) -> Self {
        Self { key: map.shape.key_size, whole: map.shape.key_size + map.shape.value_size }
    }

    /// Passes each key and value that `write_entries` wrote to `store`.
    fn read(
        self,
        entries: Bulk,
        files: &mut Descriptors,
        mut store: impl FnMut(&[u8], &[u8]) -> Result<(), MapError>,
    ) -> Result<()> {
        let bytes: Vec<u8> = entries.read(files)?;
        ensure!(bytes.len().is_multiple_of(self.whole), "a map of the plugin is cut short");
        for entry in bytes.chunks(self.whole.max(1)) {
            let (key, value) = entry.split_at(self.key);
            store(key, value).context("cannot take over a map of the plugin")?;
        }
        Ok(())
    }
}

/// Returns each worker's answers that it has not saved before.
fn save_answers(
    control: &Control,
    registry: &mut ChainRegistry,
    files: &mut Descriptors,
) -> Result<Vec<Bulk>> {
    let new_page =
        |_| AnswerPage { from: Some(0), answers: Vec::with_capacity(ANSWERS_PER_COMMAND) };
    let mut pages: Vec<_> = control.workers.iter().map(new_page).collect();
    let mut by_worker = vec![Vec::new(); pages.len()];
    while pages.iter().any(|page| page.from.is_some()) {
        pages = registry.command(pages, Worker::save_answers);
        for (answers, page) in by_worker.iter_mut().zip(&mut pages) {
            answers.append(&mut page.answers);
        }
    }
    by_worker.iter().map(|answers| Bulk::write(answers, files)).collect()
}

/// Gives each worker the answers of its predecessor, whose sockets it has. If the number of workers
/// has changed, any worker may get any flow, so each gets all the answers.
fn restore_answers(
    saved: Vec<Bulk>,
    control: &Control,
    registry: &mut ChainRegistry,
    files: &mut Descriptors,
) -> Result<()> {
    let saved: Vec<Vec<SavedAnswer>> =
        saved.into_iter().map(|answers| answers.read(files)).collect::<Result<_>>()?;
    let by_worker: Vec<_> = if saved.len() == control.workers.len() {
        saved.into_iter().map(Arc::new).collect()
    } else {
        std::iter::repeat_n(Arc::new(saved.concat()), control.workers.len()).collect()
    };
    let longest = by_worker.iter().map(|answers| answers.len()).max().unwrap_or(0);
    for start in (0..longest).step_by(ANSWERS_PER_COMMAND) {
        let ranges = by_worker.iter().map(|answers| AnswerRange {
            range: start.min(answers.len())..(start + ANSWERS_PER_COMMAND).min(answers.len()),
            answers: answers.clone(),
        });
        registry.command(ranges, Worker::restore_answers);
    }
    Ok(())
}
