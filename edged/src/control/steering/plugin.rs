//! The control threads' copy of the lookup plugin: loading it, editing its maps, and listing them.
//!
//! The maps are copy-on-write, so an edit never changes a map that a worker is reading.

use super::verifier::verify_in_child;
use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize, Serializer};
use serde_json::{Value, json};
use std::sync::Arc;
use switch::plugin::{Map, Plugin};

/// Bytes, which JSON has as a string of hexadecimal digits.
#[derive(Deserialize, Serialize)]
pub struct Hex(#[serde(with = "hex")] pub Vec<u8>);

/// An entry of one of the plugin's maps. JSON has it as `[key, value]`, because agents have stored
/// it so, and because a map may have a million entries.
#[derive(Deserialize)]
#[serde(from = "(Hex, Hex)")]
pub(crate) struct MapEntry {
    key: Hex,
    value: Hex,
}

impl From<(Hex, Hex)> for MapEntry {
    fn from((key, value): (Hex, Hex)) -> Self {
        Self { key, value }
    }
}

impl Serialize for MapEntry {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        (&self.key, &self.value).serialize(serializer)
    }
}

/// An edit of one of the plugin's maps. Its steps are taken in the order of the fields.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct MapEdit {
    name: String,
    /// Start from an empty map.
    replace: bool,
    /// The keys of the entries to remove.
    remove: Vec<Hex>,
    set: Vec<MapEntry>,
}

impl MapEdit {
    fn remove_and_set(&self, map: &mut Map) -> Result<()> {
        for Hex(key) in &self.remove {
            map.remove(key)?;
        }
        for MapEntry { key: Hex(key), value: Hex(value) } in &self.set {
            map.set(key, value)?;
        }
        Ok(())
    }
}

/// Whether the plugin declared this map. The others hold its data sections, and are hidden from the
/// operator.
fn is_declared(map: &Map) -> bool {
    !map.shape.is_section()
}

#[derive(Clone, Default)]
pub(crate) struct PluginEditor {
    pub plugin: Option<Plugin>,
    /// The name that the operator gave the plugin.
    pub name: String,
}

impl PluginEditor {
    /// Verifies a compiled plugin, and puts it in the place of any other.
    pub(crate) fn load(&mut self, name: String, object: &[u8]) -> Result<()> {
        let program = verify_in_child(&name, object)?;
        self.plugin = Some(Plugin::new(program, self.plugin.as_ref()));
        self.name = name;
        Ok(())
    }

    pub(crate) fn edit_map(&mut self, edit: &MapEdit) -> Result<()> {
        let name = &edit.name;
        let maps = &mut self.plugin.as_mut().context("no plugin is loaded")?.maps;
        let Some(map) = maps.iter_mut().find(|map| map.shape.name == *name && is_declared(map))
        else {
            bail!("the plugin has no map {name:?}");
        };
        let mut replaced = None;
        if edit.replace {
            let empty = Arc::new(Map::new(map.shape.clone()));
            replaced = Some(std::mem::replace(map, empty));
        }
        let map = Arc::make_mut(map);
        edit.remove_and_set(map).with_context(|| format!("map {name}"))?;
        if let Some(replaced) = replaced {
            map.inherit(&replaced);
        }
        Ok(())
    }

    /// The plugin and the shapes of its maps, for the status. Null if there is no plugin.
    pub(crate) fn describe(&self) -> Value {
        let Some(plugin) = &self.plugin else { return Value::Null };
        let mut maps = Vec::new();
        for (number, map) in plugin.maps.iter().enumerate().filter(|(_, map)| is_declared(map)) {
            let mut row = json!(map.shape);
            row["number"] = number.into();
            row["entries"] = map.len().into();
            if let Some(fields) = row.as_object_mut() {
                fields.remove("initial");
            }
            maps.push(row);
        }
        json!({"name": self.name, "instructions": plugin.program.code.len(), "maps": maps})
    }

    /// The entries of a map. `number` is its index in the plugin, as `describe` reports it.
    pub(crate) fn list_map(&self, number: usize) -> Result<Vec<MapEntry>> {
        let map = self.plugin.as_ref().and_then(|plugin| plugin.maps.get(number));
        let entries = map.context("no such map")?.entries();
        Ok(entries
            .map(|(key, value)| MapEntry { key: Hex(key.to_vec()), value: Hex(value) })
            .collect())
    }
}
