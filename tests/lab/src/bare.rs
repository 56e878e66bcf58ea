//! Runs Envoy without the keeper, for comparison.

use std::process::Command;

use crate::Lab;
use crate::process::Process;

pub struct Bare {
    base_id: u32,
    epoch: u32,
    pub process: Process,
}

impl Bare {
    /// Starts Envoy on the lab's bootstrap, with the command as `prepare` has changed it.
    pub fn spawn(lab: &Lab, prepare: impl FnOnce(Command) -> Command) -> Self {
        let base_id = fastrand::u32(1..100_000_000);
        let mut command = prepare(command(lab, base_id, 0));
        Self { base_id, epoch: 0, process: Process::start(&mut command, &lab.path("envoy-0.log")) }
    }

    /// Starts the next epoch as one would by hand, and returns its parent.
    pub fn hot_restart(&mut self, lab: &Lab) -> Process {
        self.epoch += 1;
        let log = lab.path(&format!("envoy-{}.log", self.epoch));
        let child = Process::start(&mut command(lab, self.base_id, self.epoch), &log);
        std::mem::replace(&mut self.process, child)
    }
}

fn command(lab: &Lab, base_id: u32, epoch: u32) -> Command {
    let flags = format!(
        "--concurrency 1 --base-id {base_id} --restart-epoch {epoch} --parent-shutdown-time-s 0"
    );
    let mut command = Command::new(&lab.envoy);
    command.arg("-c").arg(lab.path("bootstrap.json")).args(flags.split(' '));
    command
}

impl Drop for Bare {
    fn drop(&mut self) {
        let _ = std::fs::remove_file(format!("/dev/shm/envoy_shared_memory_{}0", self.base_id));
    }
}
