//! What ten times the work costs the keeper itself.

use lab::process::{cpu_time, kib};
use lab::*;

use crate::timing::{rotate_in_place, until};
use crate::{heading, median, millis, row};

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

/// All of them together, through twelve idle seconds and a rotation. Shared memory counts once.
fn keepers(count: usize) -> Cost {
    let labs: Vec<Lab> = (0..count).map(|_| Lab::new()).collect();
    let start = |lab: &Lab| {
        let keeper = lab.keeper().args("--rotation in-place").spawn();
        until(|| keeper.log().contains("is serving"));
        keeper
    };
    let keepers: Vec<Keeper> = labs.iter().map(start).collect();
    let cpu = |keepers: &[Keeper]| keepers.iter().map(|keeper| cost(keeper).0).sum::<f64>();
    let mut spent = -cpu(&keepers);
    std::thread::sleep(secs(12));
    spent += cpu(&keepers);
    // Each is charged for its own rotation, not for the time that the others' take.
    for (lab, keeper) in labs.iter().zip(&keepers) {
        spent -= cost(keeper).0;
        rotate_in_place(lab, "second");
        spent += cost(keeper).0;
    }
    let shared_out = |keeper: &Keeper| {
        let rollup = process::proc_file(keeper.pid(), "smaps_rollup");
        let pss = rollup.lines().find_map(|line| {
            line.strip_prefix("Pss:")?.split_whitespace().next()?.parse::<f64>().ok()
        });
        pss.unwrap() / 1024.0
    };
    (spent, keepers.iter().map(shared_out).sum())
}

pub fn compare() -> Vec<bool> {
    heading("The keeper's own cost", "Ten times", "Once");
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
