//! A target for each kind of parser that this project wrote. Each must not panic, hang or take much
//! memory on any input, and checks what else must always hold.

use std::ffi::OsString;
use std::fs;

use bytes::Bytes;
use keeper_core::address::Address;
use keeper_core::bootstrap::format::Format;
use keeper_core::bootstrap::overlay::Overlay;
use keeper_core::bootstrap::render::Rendering;
use keeper_core::bootstrap::{Bootstrap, LoadedBootstrap};
use keeper_core::text;
use keeper_core::token::Token;
use keeper_host::config::address::{MetricsUrl, SchemeAddress};
use keeper_host::config::envoy_args::EnvoyArgs;
use keeper_host::hcl::Block;
use keeper_host::http::client::token_header;
use keeper_host::http::exposition::{page, relabel};
use keeper_host::procfs::Stat;
use keeper_host::sockets::{self, TcpRow, UnixRow};
use keeper_node::data_dir::{self, Registrations};

use crate::xds::codec::{self, FrameDecoder, Piece};
use crate::xds::proto::{DeltaRequest, DeltaResponse};

/// These are part of the program, which is no library.
#[allow(dead_code)]
#[path = "../../src/xds"]
mod xds {
    pub mod chain;
    pub mod chains;
    pub mod codec;
    pub mod outline;
    pub mod proto;
}

pub type Target = fn(&[u8]);

/// The target whose inputs are in the folder `inputs/NAME`.
pub fn target(name: &str) -> Target {
    match name {
        "token_file" => token_file,
        "bootstrap" => bootstrap,
        "frames" => frames,
        "outline" => outline,
        "data_folder" => data_folder,
        "lines" => lines,
        _ => panic!("there is no target {name}"),
    }
}

/// A token file, and the readers of HCL and of environment files.
fn token_file(input: &[u8]) {
    if let Ok(tokens) = keeper_host::token_file::parse(input) {
        assert!(!tokens.is_empty());
        tokens.iter().for_each(|token| drop(token_header(token)));
    }
    let text = text::decode(input);
    if let Ok(settings) = Block::parse(&text) {
        settings.words();
    }
    keeper_host::env::assignments(&text);
}

/// A bootstrap as JSON and as YAML. What follows a NUL is Envoy's `--config-yaml`.
fn bootstrap(input: &[u8]) {
    let mut parts = input.splitn(2, |byte| *byte == 0);
    let file = parts.next().unwrap_or_default();
    let overlay = parts.next().and_then(|yaml| Overlay::split(&text::decode(yaml)).ok());
    let (overlay, _) = overlay.unwrap_or_default();
    for format in [Format::Json, Format::Yaml] {
        if let Ok(LoadedBootstrap { bootstrap, .. }) =
            format.to_json(file).and_then(|json| overlay.apply(&json))
        {
            // After a crash, the keeper has only the document.
            let again =
                Bootstrap::parse(bootstrap.document().as_bytes()).expect("its own document");
            assert!(again.bootstrap == bootstrap && again.token.is_none());
            check_rendering(&bootstrap);
        }
    }
}

fn check_rendering(bootstrap: &Bootstrap) {
    for admin in [Address::Unix("/admin".into()), Address::Tcp { host: "::1".into(), port: 1 }] {
        let text = bootstrap.render(&Rendering {
            relay_socket: "@relay".into(),
            token: Token::new("a\"secret\\"),
            chosen_admin: Some(admin),
            is_child: true,
        });
        serde_json::from_str::<serde_json::Value>(&text).expect("JSON for Envoy");
        assert!(text.contains("@relay"));
    }
}

/// A gRPC stream. The first two bytes give the limit of a frame, and the size of a chunk.
fn frames(input: &[u8]) {
    let [limit, size, stream @ ..] = input else { return };
    let cut = |size: usize| {
        let mut decoder = FrameDecoder::new(usize::from(*limit) * 4);
        Vec::from_iter(
            stream.chunks(size).flat_map(|chunk| decoder.feed(Bytes::copy_from_slice(chunk))),
        )
    };
    let read = |pieces: Vec<Piece>| {
        let mut frames = Vec::new();
        let mut passed = Vec::new();
        for piece in pieces {
            if let Piece::Frame(frame) = &piece {
                frames.push((
                    codec::decode::<DeltaRequest>(frame),
                    codec::decode::<DeltaResponse>(frame),
                ));
            }
            passed.extend(piece.into_bytes());
        }
        assert!(stream.starts_with(&passed));
        (frames, passed)
    };
    assert!(read(cut(usize::from(*size) + 1)) == read(cut(usize::MAX)));
}

/// A resource that Envoy has accepted: what it depends on, and its certificates.
fn outline(input: &[u8]) {
    xds::outline::dependencies(input);
    let mut chains = xds::chains::Chains::default();
    chains.add("name", input);
    chains.in_use().for_each(|chain| _ = chain.judge());
}

/// Each kind of file in Consul's data folder.
fn data_folder(input: &[u8]) {
    thread_local! {
        static FOLDER: tempfile::TempDir = tempfile::tempdir_in("/dev/shm").unwrap();
    }
    FOLDER.with(|folder| {
        for name in ["services/a", "checks/a", data_dir::OWN_TOKENS_FILE] {
            let path = folder.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, input).unwrap();
        }
        let found = Registrations::read(folder.path()).unwrap();
        // No file may be passed over in silence, unless a power cut has left it blank.
        let seen = found.services.len() + found.checks().count() + found.unreadable.len();
        assert_eq!(seen, if input.iter().all(|byte| *byte == 0) { 0 } else { 2 });
        let _ = data_dir::read_own_tokens(folder.path());
    });
}

/// The small parsers: addresses, Envoy's arguments and words, a keeper's metrics, and `/proc`.
fn lines(input: &[u8]) {
    let text = String::from_utf8_lossy(input);
    let _ = text.parse::<SchemeAddress>();
    MetricsUrl::parse(&text);
    EnvoyArgs::parse(text.lines().map(OsString::from).collect(), &mut Vec::new());
    assert!(!text::one_line(&text::without_secrets(&text::without_dump(&text))).contains('\n'));
    Stat::parse(&text);
    sockets::rows(input, TcpRow::parse).for_each(drop);
    sockets::rows(input, UnixRow::parse).for_each(drop);
    // No keeper may write a line of the node's page that lacks its own labels.
    let families = relabel(&text, &[("task", "web")], &[]).unwrap_or_default();
    for line in page(families).lines().filter(|line| !line.starts_with("# TYPE envoy_keeper_")) {
        assert!(line.starts_with("envoy_keeper_") && line.contains("{task=\"web\""), "{line}");
    }
}

#[test]
fn each_seed_and_each_input_that_once_failed_passes() {
    let folders = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/inputs")).unwrap();
    let mut count = 0;
    for folder in folders.map(Result::unwrap) {
        for file in fs::read_dir(folder.path()).unwrap().map(Result::unwrap) {
            println!("{}", file.path().display());
            target(folder.file_name().to_str().unwrap())(&fs::read(file.path()).unwrap());
            count += 1;
        }
    }
    assert!(count > 0);
}
