//! Real Vault, whose Consul secrets engine issues short leases, and its agent.

use std::path::Path;
use std::process::Command;

use crate::consul::Api;
use crate::process::{Process, outcome};
use crate::{repository, secs, within};

/// The blocks of HCL in a page of the manual that are templates for Vault's agent.
pub fn templates_in(page: &str) -> Vec<String> {
    let manual = std::fs::read_to_string(repository().join(page)).unwrap();
    let blocks = manual.split("```hcl\n").filter(|block| block.starts_with("template {"));
    blocks.map(|block| block.split("```").next().unwrap().into()).collect()
}

/// Starts a server that has `role`, and an agent with `templates`. `program` runs Vault. The agent
/// finds its commands in `folder` first.
pub fn start(
    program: impl Fn() -> Command,
    folder: &Path,
    consul: &Api,
    role: &str,
    templates: &str,
) -> [Process; 2] {
    let command = |line: &str| {
        let mut command = program();
        command
            .env("VAULT_ADDR", "http://127.0.0.1:8200")
            .env("HOME", folder)
            .args(line.split(' '));
        command
    };
    let mut server = command("server -dev -dev-no-store-token -dev-root-token-id=root");
    let server = Process::start(&mut server, &folder.join("vault.log"));
    let run = |line: &str| outcome(command(line).env("VAULT_TOKEN", "root")).0 == 0;
    within(secs(60), "Vault is up", || run("secrets enable consul"));
    let (address, token) = (consul.address, consul.token());
    assert!(run(&format!("write consul/config/access address={address} token={token}")));
    assert!(run(&format!("write consul/roles/{role} consul_policies=mesh ttl=45s max_ttl=45s")));

    let (login, settings) = (folder.join("vault.token"), folder.join("agent.hcl"));
    let auth = format!(
        "auto_auth {{\n method \"token_file\" {{\n config = {{ token_file_path = {login:?} }}\n }}\n }}"
    );
    std::fs::write(login, "root").unwrap();
    std::fs::write(&settings, format!("{auth}\n{templates}")).unwrap();
    let mut agent = command(&format!("agent -config {}", settings.display()));
    agent.env("PATH", format!("{}:/usr/bin:/bin", folder.display()));
    [server, Process::start(&mut agent, &folder.join("agent.log"))]
}
