//! The kernel's command line, which is the only way to tell a Unikraft guest its address, its
//! random seed, its environment and its arguments.

use super::settings::Settings;
use crate::microvm::bridge::{GATEWAY, GUEST};

/// Firecracker allows 2,048 bytes, and adds parameters of its own.
const MAX_SIZE: usize = 1950;
/// By default Unikraft keeps 60 words and ignores the rest. Firecracker adds some.
const MAX_WORDS: usize = 56;
/// By default Unikraft keeps this many variables and ignores the rest.
const USUAL_VARIABLES: usize = 8;

/// Makes `text` one word for Unikraft, whose quotes are like a shell's.
fn quote(text: &str) -> String {
    // Firecracker takes the first " -- " for the end of the kernel's parameters.
    format!("'{}'", text.replace('\'', r#"'"'"'"#).replace(" --", " -''-"))
}

/// The ELF loader takes its working folder from `PWD`.
fn variables(settings: &Settings) -> Vec<String> {
    let has_folder = !matches!(settings.cwd.as_str(), "" | "/");
    let others = settings.env.iter().filter(|it| !(has_folder && it.starts_with("PWD="))).cloned();
    has_folder.then(|| format!("PWD={}", settings.cwd)).into_iter().chain(others).collect()
}

/// An error completes a sentence whose subject is the program, and quotes no secret.
pub(super) fn make(
    settings: &Settings,
    has_initrd: bool,
    seed: [u32; 8],
) -> Result<String, String> {
    if settings.args.iter().any(String::is_empty) {
        return Err("has an empty argument, which Unikraft cannot be given".into());
    }
    let mut words =
        vec!["kernel".to_owned(), format!("netdev.ip={GUEST}/32:{GATEWAY}:{GATEWAY}::edgectl")];
    // A kernel that does not take a seed uses the processor's generator.
    words.extend(seed.iter().enumerate().map(|(index, word)| match index {
        0 => format!("random.seed=[{word:#x}"),
        7 => format!("{word:#x}]"),
        _ => format!("{word:#x}"),
    }));
    if has_initrd {
        // `ramfs=2` mounts a root only if the kernel has none built in.
        words.push("vfs.fstab=initrd0:/:extract::ramfs=2:".into());
    }
    words
        .extend(variables(settings).iter().map(|variable| format!("env.vars={}", quote(variable))));
    // Firecracker would miss the "--" after an odd number of double quotes. Unikraft skips this word.
    if words.concat().matches('"').count() % 2 == 1 {
        words.push(quote("\""));
    }
    words.push("--".into());
    // Without a word after the "--", Firecracker would put its own parameters there.
    if settings.args.is_empty() {
        words.push(quote(""));
    }
    words.extend(settings.args.iter().map(|argument| quote(argument)));

    let line = words.join(" ");
    let excess = if line.len() > MAX_SIZE {
        format!("{} bytes", line.len() - MAX_SIZE)
    } else if words.len() > MAX_WORDS {
        format!("{} words", words.len() - MAX_WORDS)
    } else {
        return Ok(line);
    };
    Err(format!(
        "has arguments and variables that are {excess} too long for Unikraft's command line\n\
         Put some of them in a file."
    ))
}

/// Names the variables that a kernel of the usual configuration would ignore, if there are any.
pub(super) fn warn_of_lost_variables(settings: &Settings) -> Option<String> {
    let variables = variables(settings);
    let lost = variables.get(USUAL_VARIABLES..).filter(|lost| !lost.is_empty())?;
    let names: Vec<_> = lost.iter().filter_map(|variable| variable.split('=').next()).collect();
    Some(format!(
        "warning: by default Unikraft keeps only {USUAL_VARIABLES} variables, so these may be unset: {}",
        names.join(", ")
    ))
}
