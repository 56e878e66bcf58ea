//! `status` for a person, on one screen.

use crate::model::status::{Generation, Report, Source, Token};

const EVENTS: usize = 5;

pub fn render(report: &Report) -> String {
    let mut lines = vec![report.health.to_string()];
    lines.extend(report.conditions.iter().skip(1).map(|condition| format!("also {condition}")));
    lines.push(String::new());
    let mut section = |title: &str, rows: Vec<String>| {
        let titles = std::iter::once(title).chain(std::iter::repeat(""));
        lines.extend(titles.zip(rows).map(|(title, row)| format!("{title:<13}{row}")));
    };

    let proxy = report.proxy_id.as_deref().unwrap_or("not known yet");
    let (version, up) = (&report.version, span(report.uptime_seconds));
    section(
        "Proxy",
        vec![format!("{proxy} (keeper {version}, up {up}, {} rotation)", report.rotation)],
    );

    let mut tokens: Vec<String> = report.sources.iter().flat_map(source).collect();
    let offered =
        |sha256| report.sources.iter().flat_map(|it| &it.tokens).any(|it| it.sha256 == sha256);
    if let Some(active) =
        report.active_token.as_ref().filter(|active| !offered(active.sha256.clone()))
    {
        tokens
            .insert(0, format!("{} active, though no longer in {}", active.sha256, active.source));
    }
    section("Tokens", tokens);

    let mut stream = vec![report.stream.state.clone()];
    stream.extend(report.stream.last_ending.iter().map(|ending| {
        let code = ending.code.map(|code| format!(" with code {code}")).unwrap_or_default();
        format!("last ended {} ago{code}: {}", span(ending.seconds_ago), ending.message)
    }));
    section("Stream", stream);

    let registration = match report.registration.state.as_str() {
        "no_http_address" => super::NO_HTTP.into(),
        state => state.replace('_', " "),
    };
    section(
        "Registration",
        [registration].into_iter().chain(report.registration.problem.clone()).collect(),
    );
    section("Envoy", report.generations.iter().map(generation).collect());

    let recent = report.events.iter().rev().take(EVENTS).rev();
    section("Events", recent.map(|event| format!("{} {}", event.time, event.message)).collect());
    lines.join("\n")
}

fn source(source: &Source) -> Vec<String> {
    let rows = source.tokens.iter().map(token).chain(source.problem.clone());
    rows.map(|row| format!("{}: {row}", source.name)).collect()
}

fn token(token: &Token) -> String {
    let expiry = match token.expires_in_seconds {
        Some(0) => "expired".into(),
        Some(left) => format!("expires in {}", span(left)),
        None => "no known expiry".into(),
    };
    let detail = token.detail.as_ref().map(|detail| format!(": {detail}")).unwrap_or_default();
    format!(
        "{}, seen for {}, {expiry}, {}{detail}",
        token.sha256,
        span(token.age_seconds),
        token.fate
    )
}

fn generation(envoy: &Generation) -> String {
    let known = |value: Option<String>| value.unwrap_or_else(|| "?".into());
    format!(
        "#{} {}, pid {}, up {}, connections: {}",
        envoy.id,
        envoy.state,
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
