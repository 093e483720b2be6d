//! Rewrites a .proto's text token by token. Comments and line numbers stay as they are.

use regex::{Match, Regex};
use std::sync::LazyLock;

/// A comment, a string, a word or number, or any other character that is not white space.
static TOKEN: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r#"//.*|/\*(?s:.*?)\*/|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|\w+|\S"#)
        .expect("the pattern is valid")
});

/// The text's tokens, without its comments.
pub fn of(text: &str) -> impl Iterator<Item = Match<'_>> {
    let is_comment = |token: &str| token.starts_with("//") || token.starts_with("/*");
    TOKEN.find_iter(text).filter(move |token| !is_comment(token.as_str()))
}

/// Replaces each token for which `replace` returns a text. `replace` gets the tokens before that
/// token, and then the tokens from it on.
pub fn rewrite(text: &str, mut replace: impl FnMut(&[&str], &[&str]) -> Option<String>) -> String {
    let tokens: Vec<Match> = of(text).collect();
    let words: Vec<&str> = tokens.iter().map(Match::as_str).collect();
    let mut rewritten = String::new();
    let mut copied_to = 0;
    for (index, token) in tokens.iter().enumerate() {
        if let Some(replacement) = replace(&words[..index], &words[index..]) {
            rewritten += &text[copied_to..token.start()];
            rewritten += &replacement;
            copied_to = token.end();
        }
    }
    rewritten + &text[copied_to..]
}
