//! `make layout`: prints a linker script that sets apart the large functions which a serving keeper
//! does not run. The argument is the linker's map of `LAB_KEEPER`, whose calls Valgrind records.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use lab::*;

/// Each further entry would set apart only a KiB or two.
const ENTRIES: usize = 400;

const HEAD: &str = "\
/* Written by `make layout`. The kernel maps 64 KiB of code at a time, so code that a serving keeper
   does not run is resident too, unless it lies apart. An entry that is out of date does no harm. */
SECTIONS { .text.cold : {";

/// The symbols that run in a start, a rotation, each route and the questions to the agent.
fn called() -> BTreeSet<String> {
    let lab = Lab::new();
    lab.xds.grow(1);
    let consul = lab.consul();
    lab.register(&consul, &consul.token(), json!({}));
    lab.write_bootstrap(&consul.token(), |_| {});
    let output = format!("--callgrind-out-file={}.%p", lab.arg("calls"));
    let valgrind = ["valgrind", "--tool=callgrind", "--demangle=no", "--separate-recs=1", &output];
    let flags = format!("--http-addr {} --recheck-interval 1s", consul.address);
    let mut keeper = lab.keeper().through(&valgrind).args(flags).start();
    let first = keeper.envoy();
    lab.write("token", consul.token());
    keeper.await_successor(first);
    keeper.await_one_generation();
    throughout(secs(10), "every route answers", || {
        ["/health", "/ready", "/status", "/metrics"].iter().all(|route| keeper.get(route).0 == 200)
    });
    keeper.signal(Signal::SIGTERM);
    assert_eq!(keeper.process.exit_code(SOON), Some(0));
    let calls = fs::read_to_string(lab.path(&format!("calls.{}", keeper.pid()))).unwrap();
    let names = calls.lines().filter(|line| line.starts_with("fn=") || line.starts_with("cfn="));
    names.filter_map(|line| Some(line.split_once(' ')?.1.to_owned())).collect()
}

/// The script's entry for `FILE:(SECTION)`, without the hashes that change from build to build.
fn entry(input: &str) -> Option<String> {
    let (file, section) = input.strip_suffix(')')?.rsplit_once(":(")?;
    if section == ".text" {
        let member = file.strip_suffix(')')?.rsplit_once('(')?.1;
        let hashed = member.split_once('-').filter(|(hash, _)| hash.len() == 16);
        return Some(match hashed {
            Some((_, name)) => format!("*-{name}(.text)"),
            None => format!("*:{member}(.text)"),
        });
    }
    let hashes = regex_lite::Regex::new(r"17h[0-9a-f]{16}E.*|Cs\w{10,11}?_").unwrap();
    section.starts_with(".text.").then(|| format!("*({})", hashes.replace_all(section, "*")))
}

fn main() {
    let map = fs::read_to_string(std::env::args().nth(1).unwrap()).unwrap();
    let called = called();
    let mut sizes: BTreeMap<String, usize> = BTreeMap::new();
    let mut hot = BTreeSet::new();
    let mut last = None;
    // After its two addresses, a row has a size, an alignment, and a section or a symbol in it.
    for row in map.lines() {
        let [_, _, size, _, name] = row.split_whitespace().collect::<Vec<_>>()[..] else {
            continue;
        };
        if name.contains(":(") {
            last = entry(name);
            let size = usize::from_str_radix(size, 16).unwrap();
            last.iter().for_each(|entry| *sizes.entry(entry.clone()).or_default() += size);
        } else if called.contains(name) {
            hot.extend(last.clone());
        }
    }
    assert!(!hot.is_empty(), "the map has none of the symbols that were called");
    let mut cold = Vec::from_iter(sizes.keys().filter(|entry| !hot.contains(*entry)));
    cold.sort_by_key(|entry| std::cmp::Reverse(sizes[*entry]));
    cold.truncate(ENTRIES);
    // In the order of their names, the functions of one crate stay together.
    cold.sort();
    println!("{HEAD}");
    cold.iter().for_each(|entry| println!("{entry}"));
    println!("}} }} INSERT AFTER .text;");
}
