//! A failure of the socket or a scrape affects nothing else.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;

use lab::process::descriptors;
use lab::*;

#[test]
fn a_socket_that_is_deleted_is_bound_again() {
    let lab = Lab::new();
    let _keeper = lab.keeper().option("SOCKET", lab.arg("keeper.sock")).start();
    std::fs::remove_file(lab.path("keeper.sock")).unwrap();
    soon("the socket is back", || UnixStream::connect(lab.path("keeper.sock")).is_ok());
}

/// Starts a keeper that merges the metrics of an application, which sends `start` and then stalls.
fn with_stalling_app(lab: &Lab, start: &'static str) -> Keeper {
    let app = TcpListener::bind(lab.at(9102)).unwrap();
    std::thread::spawn(move || {
        let answer = |mut stream: TcpStream| {
            let _ = stream.read(&mut [0; 1024]).and_then(|_| stream.write(start.as_bytes()));
            stream
        };
        app.incoming().flatten().map(answer).collect::<Vec<_>>()
    });
    let flags = format!("--merge-metrics --app-metrics-url http://{}/metrics", lab.at(9102));
    lab.keeper().args(flags).start()
}

fn begin_scrape(keeper: &Keeper) -> TcpStream {
    let mut scraper = TcpStream::connect(keeper.0).unwrap();
    let request = b"GET /stats/prometheus HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n";
    scraper.write_all(request).unwrap();
    scraper
}

#[test]
fn a_scrape_ends_when_its_scraper_leaves() {
    let lab = Lab::new();
    let keeper = with_stalling_app(&lab, "");
    let before = descriptors(keeper.pid());
    for _ in 0..200 {
        let _ = begin_scrape(&keeper).read(&mut [0]);
        assert!(descriptors(keeper.pid()) < before + 100);
    }
    assert!(keeper.has_health(200, "ok"));
}

#[test]
fn a_source_that_stalls_and_a_scraper_that_does_not_read_spoil_no_other() {
    let lab = Lab::new();
    lab.xds.grow(300);
    let start = "HTTP/1.1 200 OK\r\ncontent-length: 99\r\n\r\nwhole 1\ncut";
    let keeper = with_stalling_app(&lab, start);
    let (_idle, mut page) = (begin_scrape(&keeper), String::new());
    begin_scrape(&keeper).read_to_string(&mut page).unwrap();
    for part in ["envoy_server_live", "whole 1", "{source=\"envoy\"} 1", "{source=\"app\"} 0"] {
        assert!(page.contains(part), "the page lacks {part}");
    }
    assert!(!page.contains("\ncut"));
}

#[test]
fn a_page_that_is_cut_short_is_an_error() {
    let lab = Lab::new();
    let keeper = with_stalling_app(&lab, "");
    let (mut first, mut page) = (begin_scrape(&keeper), Vec::new());
    first.read_exact(&mut [0]).unwrap();
    let _later: Vec<_> = (0..8).map(|_| begin_scrape(&keeper)).collect();
    let _ = first.read_to_end(&mut page);
    assert!(!page.ends_with(b"\r\n0\r\n\r\n"), "the page ends as if it were whole");
}
