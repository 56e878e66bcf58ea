//! Imports go one way only, and the core does no I/O.

use std::fs;
use std::path::Path;

use lab::repository;

/// A folder may import only from the layers below its own.
const LAYERS: [&[&str]; 8] = [
    &["commands"],
    &["runtime", "node"],
    &["config"],
    &["cli"],
    &["supervisor", "consul", "envoy", "http", "xds"],
    &["net"],
    &["sys"],
    &["model"],
];
const IO_CRATES: [&str; 5] = ["tokio", "nix", "hyper", "reqwest", "clap"];

fn source(folder: &Path) -> String {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths
        .map(|it| if it.is_dir() { source(&it) } else { fs::read_to_string(it).unwrap() })
        .collect()
}

#[test]
fn imports_go_downwards_and_the_core_has_no_io() {
    let depth = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    for entry in fs::read_dir(repository().join("src")).unwrap().flatten() {
        let name = entry.file_name().into_string().unwrap();
        if name == "main.rs" {
            continue;
        }
        let (own, text) = (depth(&name).expect("a layer for each folder"), source(&entry.path()));
        for rest in text.split("crate::").skip(1) {
            let used = rest.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap();
            assert!(used == name || depth(used) > Some(own), "{name} imports crate::{used}");
        }
        if name == "supervisor" || name == "model" {
            for io in IO_CRATES {
                assert!(!text.contains(&format!("{io}::")), "{name} imports {io}");
            }
        }
    }
}
