//! Text that comes from outside: files as editors save them, and other programs' messages.

use std::borrow::Cow;
use std::error::Error;

const MAX_QUOTE: usize = 600;

/// Decodes UTF-8, or UTF-16 with a byte order mark.
///
/// Stray bytes become U+FFFD, so that a Latin-1 comment does not spoil the lines around it.
pub fn decode(bytes: &[u8]) -> Cow<'_, str> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    // Ctrl-Z and NUL are what DOS tools and C programs leave at the end.
    let trimmed = text.trim_end_matches(['\0', '\x1a']);
    if trimmed.len() == text.len() { text } else { trimmed.to_owned().into() }
}

/// Makes another program's message fit for one line of a log or a terminal.
pub fn one_line(text: &str) -> String {
    let words = text.split(|next: char| next.is_whitespace() || next.is_control());
    let mut line = words.filter(|word| !word.is_empty()).collect::<Vec<_>>().join(" ");
    if let Some((cut, _)) = line.char_indices().nth(MAX_QUOTE) {
        line.truncate(cut);
        line.push_str("...");
    }
    line
}

/// Hides a word that has the form of Consul's secrets, as when one is typed in place of a path.
pub fn without_secrets(text: &str) -> String {
    let is_part = |next: char| next.is_alphanumeric() || "-/._".contains(next);
    let is_secret = |word: &&str| word.split('-').map(str::len).eq([8, 4, 4, 4, 12]);
    let secrets = text.split(|next| !is_part(next)).filter(is_secret);
    secrets.fold(text.to_owned(), |text, secret| text.replace(secret, "<what may be a token>"))
}

/// Takes Envoy's reason out of its refusal of a configuration. A dump of that configuration can come
/// first, which would crowd the reason out and can hold a private key.
pub fn without_dump(complaint: &str) -> String {
    let Some(at) = complaint.rfind("Proto constraint validation failed") else {
        return complaint.to_owned();
    };
    match complaint[..at].split_once(": ") {
        Some((subject, _)) if subject.starts_with("Error") => {
            format!("{subject}: {}", &complaint[at..])
        }
        _ => complaint[at..].to_owned(),
    }
}

/// The innermost cause, which is where libraries keep the message that an operator can act on.
pub fn root_cause(mut error: &dyn Error) -> String {
    while let Some(source) = error.source() {
        error = source;
    }
    one_line(&error.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn foreign_words_cannot_forge_a_log_line_or_steer_a_terminal() {
        assert_eq!(one_line("a\r\nINFO \x1b[2Jb\n"), "a INFO [2Jb");
        assert_eq!(one_line(&"é".repeat(9000)), "é".repeat(MAX_QUOTE) + "...");
    }
}
