//! Encodes stages' settings in the form in which a guest reads them.

use super::manifest::Group;
use mma::abi::MAX_LEN;
use std::collections::BTreeMap;

/// The values of one chain's secrets, by name.
pub(crate) type Secrets = BTreeMap<String, String>;

/// Encodes one setting: a byte for the stage's index in its group, then the name and the value,
/// each with a zero byte after it.
pub(crate) fn encode_setting(stage: u8, name: &str, value: &str) -> Vec<u8> {
    [&[stage], name.as_bytes(), b"\0", value.as_bytes(), b"\0"].concat()
}

impl Group {
    /// Encodes the settings of all the group's stages, for the message that starts the group's
    /// `on_init` hooks. A secret that `secrets` lacks is given as empty. To bound the memory taken,
    /// encoding stops once the result is longer than any message, so the shortened result is still
    /// refused as too long.
    pub(crate) fn encode_settings(&self, secrets: &Secrets) -> Vec<u8> {
        let mut bytes = Vec::new();
        for (index, stage) in (0..).zip(self.guest_stages()) {
            let plain = stage.settings.iter().map(|(name, value)| (name, value.as_str()));
            let secret = stage
                .secrets
                .iter()
                .map(|(name, secret)| (name, secrets.get(secret).map_or("", String::as_str)));
            for (name, value) in plain.chain(secret) {
                if bytes.len() > MAX_LEN {
                    return bytes;
                }
                bytes.extend(encode_setting(index, name, value));
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use serde_json::json;

    #[test]
    fn settings_that_fit_in_a_message_are_never_cut_short() {
        let stage = json!({
            "name": "own", "built_in": false, "takes": "datagram", "gives": "datagram",
            "settings": {}, "secrets": {"a": "large", "b": "small"},
        });
        let group = json!({"name": "own", "memory": 0, "stages": [stage], "images": {}});
        let group: Group = serde_json::from_value(group).unwrap();
        for len in mma::abi::MAX_SETTINGS - 100..MAX_LEN + 100 {
            let secrets = [("large".into(), "x".repeat(len)), ("small".into(), "last".into())];
            let bytes = group.encode_settings(&Secrets::from(secrets));
            assert!(bytes.ends_with(b"last\0") || bytes.len() > MAX_LEN, "{len}");
        }
    }
}
