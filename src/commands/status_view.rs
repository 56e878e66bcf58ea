//! `status` for a person, on one screen.

use keeper_core::json::label;
use keeper_core::status::{Generation, RegistrationState, SourceStatus, Status, TokenStatus};
use keeper_host::nomad::{NEEDS_TOKEN_FILE, gets_no_token, is_nomads};

const EVENTS: usize = 5;

pub fn render(status: &Status) -> String {
    let mut lines = vec![status.health.to_string()];
    lines.extend(status.conditions.iter().skip(1).map(|condition| format!("also {condition}")));
    lines.push(String::new());
    let mut section = |title: &str, rows: Vec<String>| {
        let titles = std::iter::once(title).chain(std::iter::repeat(""));
        lines.extend(titles.zip(rows).map(|(title, row)| format!("{title:<13}{row}")));
    };

    let proxy = status.proxy_id.as_deref().unwrap_or("not known yet");
    let version = &status.version;
    let up = span(status.uptime_seconds);
    let rotation = label(status.rotation);
    let mut about = vec![format!("{proxy} (keeper {version}, up {up}, {rotation} rotation)")];
    about.extend(status.in_place_because.iter().map(|cause| format!("in place because {cause}")));
    about.extend(
        status
            .workers_unjudged_because
            .iter()
            .map(|cause| format!("its workers cannot be judged, because {cause}")),
    );
    about.extend(status.leaf_expires_in_seconds.map(|left| format!("its leaf {}", expiry(left))));
    section("Proxy", about);

    let mut tokens: Vec<String> = status.sources.iter().flat_map(source).collect();
    let offered = |sha256| {
        status.sources.iter().flat_map(|source| &source.tokens).any(|token| token.sha256 == sha256)
    };
    if let Some(active) =
        status.active_token.as_ref().filter(|active| !offered(active.sha256.clone()))
    {
        tokens
            .insert(0, format!("{} active, though no longer in {}", active.sha256, active.source));
    }
    tokens.extend(gets_no_token(status).then(|| NEEDS_TOKEN_FILE.into()));
    section("Tokens", tokens);

    let mut stream = vec![label(status.stream.state)];
    stream.extend(status.stream.last_ending.iter().map(|ending| {
        let code = ending.code.map(|code| format!(" with code {code}")).unwrap_or_default();
        format!("last ended {} ago{code}: {}", span(ending.seconds_ago), ending.message)
    }));
    section("Stream", stream);

    let registration = match (status.registration.state, status.registration.renewed_seconds_ago) {
        (RegistrationState::NoHttpAddress, _) if is_nomads(proxy) => {
            "left to `envoy-keeper node` on the host".into()
        }
        (RegistrationState::NoHttpAddress, _) => super::NO_HTTP.into(),
        (RegistrationState::Untouched, Some(ago)) => format!("renewed {} ago", span(ago)),
        (state, _) => label(state).replace('_', " "),
    };
    section(
        "Registration",
        [registration].into_iter().chain(status.registration.problem.clone()).collect(),
    );
    let replay = status.replay.iter().map(|replay| match &replay.problem {
        Some(problem) => format!("not usable: {problem}"),
        None => format!("usable, {} KiB", replay.size_bytes.div_ceil(1024)),
    });
    section("Replay", replay.collect());
    section("Envoy", status.generations.iter().map(generation).collect());

    let recent = status.events.iter().rev().take(EVENTS).rev();
    section("Events", recent.map(|event| format!("{} {}", event.time, event.message)).collect());
    lines.join("\n")
}

fn source(source: &SourceStatus) -> Vec<String> {
    let rows =
        source.tokens.iter().map(token).chain(source.problem.iter().map(ToString::to_string));
    rows.map(|row| format!("{}: {row}", source.name)).collect()
}

fn token(token: &TokenStatus) -> String {
    let expiry = token.expires_in_seconds.map_or("no known expiry".into(), expiry);
    let detail = token.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    format!(
        "{}, seen for {}, {expiry}, {}{detail}",
        token.sha256,
        span(token.age_seconds),
        label(token.fate)
    )
}

fn expiry(seconds_left: u64) -> String {
    match seconds_left {
        0 => "expired".into(),
        left => format!("expires in {}", span(left)),
    }
}

fn generation(envoy: &Generation) -> String {
    let known = |value: Option<String>| value.unwrap_or_else(|| "?".into());
    format!(
        "#{} {}, pid {}, up {}, connections: {}",
        envoy.id,
        label(envoy.state),
        known(envoy.pid.map(|pid| pid.to_string())),
        span(envoy.age_seconds),
        known(envoy.connections.map(|count| count.to_string())),
    )
}

fn span(seconds: u64) -> String {
    match seconds {
        0..120 => format!("{seconds}s"),
        120..7200 => format!("{}m", seconds / 60),
        7200..172_800 => format!("{}h", seconds / 3600),
        _ => format!("{}d", seconds / 86_400),
    }
}
