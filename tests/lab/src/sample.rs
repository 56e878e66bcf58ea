//! Keeps the manual's samples of command output true.
//!
//! A sample is a `console` block whose first line is the command, after `$ `. The rest of the block
//! is the output.

use crate::repository;

/// Fails the test unless `output` reads as the sample of `command` on `page`, such as `docs/node.md`.
///
/// `command` is the sample's first line without the `$ `. The two texts are compared line by line,
/// with the width of the columns ignored and everything that varies from run to run masked.
#[track_caller]
pub fn assert_matches(page: &str, command: &str, output: &str) {
    let sample = read(page, command);
    assert!(
        mask(&sample) == mask(output),
        "{page} shows this for `{command}`:\n\n{sample}\nThe command printed this:\n\n{output}"
    );
}

/// Whether [`assert_matches`] would pass, for a test that polls.
#[track_caller]
pub fn matches(page: &str, command: &str, output: &str) -> bool {
    mask(&read(page, command)) == mask(output)
}

#[track_caller]
fn read(page: &str, command: &str) -> String {
    let text = std::fs::read_to_string(repository().join(page)).unwrap();
    let Some((_, rest)) = text.split_once(&format!("```console\n$ {command}\n")) else {
        panic!("{page} has no console block that begins with `$ {command}`");
    };
    rest.split("```").next().unwrap().to_owned()
}

fn mask(text: &str) -> Vec<Vec<String>> {
    text.trim().lines().map(|line| line.split_whitespace().map(mask_word).collect()).collect()
}

/// Masks a path, a token's fingerprint, or a word with a digit, such as an ID, a time, an address or
/// a pid. The punctuation around the word stays.
fn mask_word(word: &str) -> String {
    let core = word.trim_matches(|c| "()[]\"'`,;:.".contains(c));
    let is_fingerprint = core.len() == 8 && core.chars().all(|c| c.is_ascii_hexdigit());
    if core.starts_with('/') {
        word.replacen(core, "<path>", 1)
    } else if is_fingerprint || core.contains(|c: char| c.is_ascii_digit()) {
        word.replacen(core, "<value>", 1)
    } else {
        word.to_owned()
    }
}
