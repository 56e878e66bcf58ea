//! How systemd starts Nomad. That shows where Nomad's next token comes from, and where a Nomad that
//! is down has its settings.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use keeper_core::file::FileError;
use keeper_core::source::TokenFileError;
use keeper_core::text;
use keeper_host::config::error::ConfigError;
use keeper_host::env::{Env, assignments};
use keeper_host::file::{self, read_tokens};
use keeper_host::token_file::MAX_FILE;

/// A file in one of these folders hides those of the same name in the later ones.
const FOLDERS: [&str; 4] = [
    "/etc/systemd/system",
    "/run/systemd/system",
    "/usr/lib/systemd/system",
    "/lib/systemd/system",
];
/// What HashiCorp's package runs.
const USUAL_COMMAND: &str = "nomad agent -config /etc/nomad.d";
/// The file of HashiCorp's package, and the one that the manual has for a template.
const USUAL_FILES: [&str; 2] = ["/etc/nomad.d/nomad.env", "/etc/nomad.d/consul.env"];

/// The settings of a unit and its drop-ins, in the order in which systemd reads them.
#[derive(Clone, Default)]
pub struct NomadUnit(Vec<(String, String)>);

impl NomadUnit {
    /// The unit that runs `pid`, or else `nomad.service`. It is empty if there is none.
    pub fn find(pid: Option<u32>) -> Self {
        let groups = pid.and_then(|pid| fs::read_to_string(format!("/proc/{pid}/cgroup")).ok());
        let groups = groups.unwrap_or_default();
        let names = groups.split(['/', '\n']).filter(|name| name.ends_with(".service"));
        let runs_nomad =
            |unit: &Self| unit.values("ExecStart").iter().any(|command| command.contains("nomad"));
        names.chain(["nomad.service"]).map(Self::read).find(runs_nomad).unwrap_or_default()
    }

    fn read(name: &str) -> Self {
        let mut drop_ins = BTreeMap::new();
        for folder in FOLDERS.iter().rev() {
            let entries =
                fs::read_dir(format!("{folder}/{name}.d")).into_iter().flatten().flatten();
            drop_ins.extend(entries.map(|entry| (entry.file_name(), entry.path())));
        }
        drop_ins.retain(|_, path| path.extension().is_some_and(|ending| ending == "conf"));
        let unit =
            FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.exists());
        let settings = unit.iter().chain(drop_ins.values()).flat_map(|path| read_assignments(path));
        Self(settings.map(|(key, value)| (key, with_specifiers(&value, name))).collect())
    }

    /// An empty value takes back those before it.
    fn values(&self, key: &str) -> Vec<&str> {
        let all = self.0.iter().filter(|(name, _)| name == key).map(|(_, value)| value.as_str());
        let all: Vec<&str> = all.collect();
        all.rsplit(|value| value.is_empty()).next().unwrap_or_default().to_vec()
    }

    pub fn arguments(&self) -> Vec<String> {
        let command = self.values("ExecStart").pop().unwrap_or(USUAL_COMMAND);
        command.split_whitespace().map(|word| word.trim_matches(['"', '\'']).to_owned()).collect()
    }

    /// Each variable, as `NAME=value`.
    pub fn variables(&self) -> Vec<String> {
        let given = self.values("Environment").into_iter().flat_map(str::split_whitespace);
        let given = given.map(|pair| pair.replace(['"', '\''], ""));
        let of_files = self.files().into_iter().flat_map(|path| read_assignments(&path));
        given.chain(of_files.map(|(name, value)| format!("{name}={value}"))).collect()
    }

    /// The environment file that gives Nomad its token.
    pub fn token_file(&self) -> Option<PathBuf> {
        let files = USUAL_FILES.map(PathBuf::from).into_iter().chain(self.files());
        // A file that is past a limit may have the token, and must not pass for one without.
        files.rev().find(|path| {
            matches!(
                read_tokens(path),
                Ok(_)
                    | Err(TokenFileError::PastLimit
                        | TokenFileError::Unreadable(FileError::TooLarge(_)))
            )
        })
    }

    /// Whether a restart also ends the processes through which Nomad runs its tasks.
    pub fn kills_tasks(&self) -> bool {
        !self.0.is_empty() && !matches!(self.values("KillMode").pop(), Some("process" | "none"))
    }

    fn files(&self) -> Vec<PathBuf> {
        let names =
            if self.0.is_empty() { USUAL_FILES.into() } else { self.values("EnvironmentFile") };
        let matches = names.into_iter().flat_map(|name| glob::glob(name.trim_start_matches('-')));
        matches.flatten().flatten().collect()
    }
}

/// Fills in those of systemd's specifiers that name the unit or a folder of the system.
fn with_specifiers(value: &str, unit: &str) -> String {
    let name = unit.trim_end_matches(".service");
    let (prefix, instance) = name.split_once('@').unwrap_or((name, ""));
    let folders = [("%E", "/etc"), ("%S", "/var/lib"), ("%t", "/run")];
    let specifiers =
        [("%n", unit), ("%N", name), ("%p", prefix), ("%i", instance)].into_iter().chain(folders);
    specifiers.fold(value.into(), |value, (specifier, text)| value.replace(specifier, text))
}

/// The variables of an environment file. A file that is missing, or is only root's, has none.
pub fn read_env(path: &'static str) -> Result<Env, ConfigError> {
    match file::read(Path::new(path), MAX_FILE) {
        Err(FileError::TooLarge(_)) => Err(ConfigError::BadValue(
            path,
            "is larger than 1 MiB; check that it is the right file",
        )),
        bytes => Ok(Env::new(assignments(&text::decode(&bytes.unwrap_or_default())))),
    }
}

fn read_assignments(path: &Path) -> Vec<(String, String)> {
    assignments(&text::decode(&file::read(path, MAX_FILE).unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_token_file_is_found_behind_a_specifier_and_a_wildcard() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("nomad-token.env");
        fs::write(&file, "CONSUL_HTTP_TOKEN=secret").unwrap();
        let setting = format!("-{}/%N-*.env", folder.path().display());
        let unit =
            NomadUnit(vec![("EnvironmentFile".into(), with_specifiers(&setting, "nomad.service"))]);
        assert_eq!(unit.token_file(), Some(file));
    }
}
