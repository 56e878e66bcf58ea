//! Gets the bootstrap from `--bootstrap-command`.

use std::process::Command;
use std::time::Duration;

use super::{Adopted, Bootstrap, MAX_SIZE};
use crate::model::token::{Token, quote};
use crate::supervisor::protocol::BootstrapError;
use crate::sys::process::{Exit, Reaper};
use crate::xds::StreamError;

const DEADLINE: Duration = Duration::from_secs(30);

pub async fn run(
    reaper: &Reaper,
    script: &str,
    token: Option<&Token>,
) -> Result<Adopted, BootstrapError> {
    let invalid = |words| BootstrapError::Invalid(format!("--bootstrap-command {words}"));
    let mut command = Command::new("/bin/sh");
    command.args(["-c", script]).env_remove("NOTIFY_SOCKET");
    if let Some(token) = token {
        // Consul's tools would prefer the file to the variable.
        command.env("CONSUL_HTTP_TOKEN", token.expose()).env_remove("CONSUL_HTTP_TOKEN_FILE");
    }
    let output = reaper.output(command, None, MAX_SIZE, DEADLINE).await;
    let output = output.map_err(|error| invalid(format!("did not finish: {error}")))?;
    if output.exit != Exit::Code(0) {
        let words = format!("{}: {}", output.exit, quote(&output.stderr, token));
        let ending = StreamError::from_words(format!("--bootstrap-command {words}"));
        // The shell's own "Permission denied" comes with status 126.
        let refused = ending.is_auth_failure() && output.exit != Exit::Code(126);
        return Err(if refused { BootstrapError::Refused(ending) } else { invalid(words) });
    }
    if output.stdout.len() as u64 > MAX_SIZE {
        return Err(invalid("printed more than 16 MiB; it should print only the bootstrap".into()));
    }
    let (bootstrap, printed) = Bootstrap::parse(&output.stdout)
        .map_err(|fault| invalid(format!("printed a bootstrap that {fault}")))?;
    Ok((bootstrap, printed.filter(|printed| Some(printed) != token)))
}
