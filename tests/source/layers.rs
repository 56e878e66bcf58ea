//! Imports go one way only, and the core does no I/O.

use std::collections::{BTreeMap, BTreeSet};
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

/// The text of each file in `folder`, by the path of its module.
fn modules(folder: &Path, module: &str) -> BTreeMap<String, String> {
    let mut found = BTreeMap::new();
    for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
        let own = match path.file_stem().unwrap().to_str().unwrap() {
            "mod" | "main" => module.to_owned(),
            name => format!("{module}::{name}"),
        };
        if path.is_dir() {
            found.extend(modules(&path, &own));
        } else {
            found.insert(own, fs::read_to_string(path).unwrap());
        }
    }
    found
}

/// The modules that the code of `module` names, by paths that begin with `crate`, `super` or `self`.
fn imports<'a>(module: &str, all: &'a BTreeMap<String, String>) -> BTreeSet<&'a str> {
    let code = all[module].split("#[cfg(test)]\nmod tests {").next().unwrap();
    let lines = code.lines().filter(|line| !line.trim_start().starts_with("//"));
    let code = lines.collect::<Vec<_>>().join(" ");
    // `use a::{b, c};` stands for two paths.
    let listed = code.split("use ").filter_map(|rest| rest.split(';').next()?.split_once("::{"));
    let listed = listed.flat_map(|(start, names)| {
        names.split(',').map(move |name| format!("{start}::{} ", name.trim()))
    });
    let code: String = listed.chain([code.clone()]).collect();
    let paths = code.split(|c: char| !c.is_alphanumeric() && c != '_' && c != ':');
    let resolve = |path: &str| {
        let (mut full, steps) = match path.split_once("::")? {
            ("crate", rest) => ("crate".to_owned(), rest),
            ("self" | "super", _) => (module.to_owned(), path),
            _ => return None,
        };
        for step in steps.split("::").filter(|step| *step != "self") {
            match step {
                "" => return None,
                "super" => full.truncate(full.rfind("::")?),
                _ if all.contains_key(&format!("{full}::{step}")) => full += &format!("::{step}"),
                _ => break,
            }
        }
        all.get_key_value(&full).map(|(name, _)| name.as_str()).filter(|name| *name != module)
    };
    paths.filter_map(resolve).collect()
}

#[test]
fn imports_go_downwards_and_the_core_has_no_io() {
    let all = modules(&repository().join("src"), "crate");
    let folder = |module: &str| module.split("::").nth(1).map(str::to_owned);
    let depth = |name: &str| LAYERS.iter().position(|layer| layer.contains(&name));
    for (module, text) in &all {
        let Some(name) = folder(module) else { continue };
        let own = depth(&name).expect("a layer for each folder");
        for used in imports(module, &all).into_iter().map(|used| folder(used).unwrap()) {
            assert!(used == name || depth(&used) > Some(own), "{module} imports crate::{used}");
        }
        if name == "supervisor" || name == "model" {
            for io in IO_CRATES {
                assert!(!text.contains(&format!("{io}::")), "{module} imports {io}");
            }
        }
    }
}

#[test]
fn no_two_files_import_each_other() {
    let all = modules(&repository().join("src"), "crate");
    let mut pairs = Vec::new();
    for module in all.keys().map(String::as_str) {
        let later = imports(module, &all).into_iter().filter(|used| *used > module);
        let mutual = later.filter(|used| imports(used, &all).contains(module));
        pairs.extend(mutual.map(|used| format!("{module} and {used}")));
    }
    assert_eq!(pairs, [""; 0]);
}
