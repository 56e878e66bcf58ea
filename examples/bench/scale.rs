//! What ten times the work costs the keeper itself.

use lab::process::{cpu_time, kib};
use lab::*;

use crate::timing::{rotate_in_place, until};
use crate::{median, millis, row};

/// CPU time in ms, and peak memory in MiB.
type Cost = (f64, f64);

fn cost(keeper: &Keeper) -> Cost {
    (millis(cpu_time(keeper.pid())), kib(keeper.pid(), "VmHWM") as f64 / 1024.0)
}

/// A start and one hot restart.
fn bootstrap(clusters: usize) -> Cost {
    let lab = Lab::new();
    lab.write_bootstrap(FIRST, |bootstrap| {
        let all = bootstrap["static_resources"]["clusters"].as_array_mut().unwrap();
        let like = all[0].to_string();
        let copy = |number| {
            serde_json::from_str(&like.replace("local_agent", &format!("extra-{number}"))).unwrap()
        };
        all.extend((0..clusters).map::<Value, _>(copy));
    });
    let keeper = lab.keeper().spawn();
    until(|| keeper.log().contains("is serving"));
    lab.supply("second");
    until(|| keeper.log().contains("has ended"));
    cost(&keeper)
}

/// A start and one update.
fn volume(mib: usize) -> Cost {
    let lab = Lab::new();
    let keeper = lab.keeper().start();
    lab.xds.edit(|mesh| (mesh.ballast, mesh.edition) = (mib << 20, 1));
    until(|| traffic::edition(lab.layout.inbound) == Some(1));
    cost(&keeper)
}

/// All of them together, through ten idle seconds and a rotation. Shared memory counts once.
fn keepers(count: usize) -> Cost {
    let labs: Vec<Lab> = (0..count).map(|_| Lab::new()).collect();
    let start = |lab: &Lab| {
        let keeper = lab.keeper().args("--rotation in-place").spawn();
        until(|| keeper.log().contains("is serving"));
        keeper
    };
    let keepers: Vec<Keeper> = labs.iter().map(start).collect();
    // Each is charged for the same idle time, however long the others took to start.
    let before: f64 = keepers.iter().map(|keeper| cost(keeper).0).sum();
    std::thread::sleep(secs(10));
    for lab in &labs {
        rotate_in_place(lab, "second");
    }
    let shared_out = |keeper: &Keeper| {
        let rollup = process::proc_file(keeper.pid(), "smaps_rollup");
        let pss = rollup.lines().find_map(|line| {
            line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok()
        });
        pss.unwrap() / 1024.0
    };
    (
        keepers.iter().map(|keeper| cost(keeper).0).sum::<f64>() - before,
        keepers.iter().map(shared_out).sum(),
    )
}

pub fn compare() -> Vec<bool> {
    let medians = |measure: fn(usize) -> Cost, size| {
        let (cpu, memory) = (0..3).map(|_| measure(size)).unzip();
        (median(cpu), median(memory))
    };
    let cases = [
        ("Bootstrap of 200 or 2,000 clusters", bootstrap as fn(usize) -> Cost, 200),
        ("xDS update of 5 or 50 MiB", volume, 5),
        ("5 or 50 keepers together", keepers, 5),
    ];
    let rows = cases.into_iter().flat_map(|(what, measure, size)| {
        let (once, tenfold) = (medians(measure, size), medians(measure, size * 10));
        [
            row(&format!("{what}: CPU, ms"), tenfold.0, once.0, 10.0),
            row(&format!("{what}: memory, MiB"), tenfold.1, once.1, 10.0),
        ]
    });
    rows.collect()
}
