//! Which token is active, as `docs/tokens.md` describes it under "Sources".

use std::time::UNIX_EPOCH;

use super::prelude::*;
use crate::notice::Notice;
use crate::status::Fate;

/// The fate in `/status` of the first token that the source at `rank` gives.
fn fate(world: &World, rank: usize) -> Fate {
    world.status().sources[rank].tokens[0].fate
}

/// How often the agent has been asked to look this token up.
fn lookups(world: &World, secret: &str) -> usize {
    let asks = |action: &Action| match action {
        Action::Consul(_, ConsulRequest::AskAgent { tokens, .. }) => {
            tokens.contains(&token(secret))
        }
        _ => false,
    };
    world.actions.iter().filter(|(_, action)| asks(action)).count()
}

#[test]
fn a_new_token_moves_the_stream_only_once_its_probe_is_answered() {
    let mut world = in_place();
    world.holds = PROBE;
    world.send(write(0, "b"));
    world.run(secs(5));
    assert_eq!(world.stream_tokens(), ["a"]);
    world.holds = NOTHING;
    world.run(secs(5));
    assert_eq!(world.stream_tokens(), ["a", "b"]);
    world.expect_count(PROBE, 1);
    world.expect_logged("token_accepted", "TokenFile", 1);
    world.expect_logged("rotated", &format!("to token {}", token("b")), 1);
    let rotated = world.last(kind!(Action::Report(Notice::Rotated { .. })));
    assert!(matches!(rotated, Action::Report(Notice::Rotated { took, .. }) if *took == secs(5)));
}

#[test]
fn a_refused_token_is_a_warning_and_is_probed_on_the_retry_schedule() {
    let mut world = in_place();
    world.send(write(0, "new"));
    world.run(secs(60));
    world.expect(Warning, Reason::CandidateRejected, "Replace it; the working one stays");
    assert!((9..=13).contains(&world.count(PROBE)));
    world.expect_logged("probe_failed", "refused", 1);
    assert_eq!((world.stream_tokens(), fate(&world, 0)), (vec!["a"], Fate::Refused));
    world.consul.create("new");
    world.run(secs(15));
    world.expect_ok();
    assert_eq!((world.stream_tokens(), fate(&world, 0)), (vec!["a", "new"], Fate::Active));
}

#[test]
fn a_refused_token_that_is_written_again_is_probed_at_once() {
    let mut world = in_place();
    world.send(write(0, "new"));
    world.run(secs(60));
    world.consul.create("new");
    world.send(write(0, "new"));
    world.settle();
    assert_eq!(world.stream_tokens(), ["a", "new"]);
}

#[test]
fn a_token_without_a_verdict_is_a_warning_after_40_seconds() {
    for (fails, holds, words) in [(PROBE, NOTHING, "lost"), (NOTHING, PROBE, "has not answered")] {
        let mut world = in_place();
        (world.fails, world.holds) = (fails, holds);
        world.send(write(0, "b"));
        world.run(secs(39));
        world.expect_ok();
        world.run(secs(1));
        world.expect(Warning, Reason::CandidateUnproven, words);
        assert_eq!(fate(&world, 0) == Fate::Inconclusive, words == "lost");
    }
}

#[test]
fn a_newer_token_ends_the_probe_of_an_older_one_whose_result_then_counts_for_nothing() {
    let mut world = in_place();
    world.holds = PROBE;
    world.send(write(0, "b"));
    let older = world.last(PROBE).run().unwrap();
    world.send(write(0, "c"));
    world.expect_count(CANCEL, 1);
    world.expect_count(PROBE, 2);
    world.send(Event::TokenProbed(older, Ok(())));
    world.run(secs(1));
    assert_eq!(world.stream_tokens(), ["a"]);
}

#[test]
fn a_probe_ends_when_its_source_goes_back_to_the_active_token() {
    let mut world = in_place();
    world.holds = PROBE;
    world.send(write(0, "b"));
    world.send(write(0, "a"));
    world.expect_count(CANCEL, 1);
    world.expect_count(PROBE, 1);
}

#[test]
fn a_better_token_ends_a_probe_only_if_it_is_new() {
    let sources = [SourceKind::TokenFile, SourceKind::AgentTokenFile];
    let mut world = World::new(settings(&sources), 1, &["a", "b", "c"], vec![write(1, "a")]);
    world.run(secs(3));
    world.send(write(0, "refused"));
    world.settle();
    world.holds = PROBE;
    world.send(write(1, "b"));
    world.run(secs(20));
    world.expect_count(CANCEL, 0);
    world.send(write(0, "c"));
    world.expect_count(CANCEL, 1);
    world.holds = NOTHING;
    world.run(secs(1));
    assert_eq!(world.stream_tokens().last(), Some(&"c"));
}

#[test]
fn a_lesser_source_does_not_displace_a_token_that_works() {
    let mut world = in_place();
    world.send(write(1, "b"));
    world.send(Event::SourceRead(Rank(0), Err(TokenFileError::Empty)));
    world.run(secs(600));
    world.expect_count(PROBE, 0);
    assert_eq!(world.stream_tokens(), ["a"]);
    world.expect_ok();
}

#[test]
fn a_token_counts_for_the_best_source_that_gives_it() {
    let sources = [SourceKind::TokenFile, SourceKind::Environment];
    let mut world = World::new(settings(&sources), 1, &["a"], vec![write(1, "a")]);
    world.run(secs(3));
    world.send(write(0, "other"));
    assert_eq!(world.status().active_token.unwrap().source, "Environment");
    world.send(write(0, "a"));
    assert_eq!(world.status().active_token.unwrap().source, "TokenFile");
}

#[test]
fn a_lesser_source_stands_in_at_once_until_the_better_one_works_again() {
    let mut world = in_place();
    world.consul.delete("a");
    world.settle();
    assert_eq!(world.stream_tokens(), ["a", "env"]);
    world.run(secs(30));
    world.expect(Warning, Reason::TokenFallback, "Environment stands in");
    world.send(write(0, "new"));
    world.settle();
    world.expect(Warning, Reason::CandidateRejected, "the working one stays");
    world.consul.create("new");
    world.run(secs(1));
    world.expect_ok();
    assert_eq!(world.stream_tokens(), ["a", "env", "new"]);
}

#[test]
fn a_dead_token_is_no_fallback_if_its_own_source_has_a_second_one() {
    let both = Event::SourceRead(Rank(0), Ok(vec![token("a"), token("b")]));
    let mut world = World::new(settings(&[SourceKind::TokenFile]), 1, &["a", "b"], vec![both]);
    world.run(secs(3));
    world.consul.delete("a");
    world.run(secs(3));
    world.expect(Warning, Reason::CandidateRejected, "the working one stays");
}

#[test]
fn refused_tokens_take_turns_on_the_retry_schedule() {
    for revived in ["a", "env"] {
        let mut world = in_place();
        world.consul.valid.clear();
        world.run(secs(60));
        world.expect(Critical, Reason::AclNotFound, "until a valid token is supplied.");
        assert_eq!(world.reasons(), [Reason::AclNotFound]);
        assert!(world.count(CONNECT) < 16 && world.is_ready());
        world.consul.create(revived);
        world.run(secs(31));
        assert_eq!(world.status().active_token.unwrap().sha256, token(revived).to_string());
        assert_ne!(world.verdict().0, Critical);
    }
}

#[test]
fn a_valid_token_ends_acl_not_found_at_once() {
    let mut world = in_place();
    world.consul.valid = vec![token("b")];
    world.run(secs(60));
    world.send(write(0, "b"));
    world.settle();
    world.expect_ok();
}

#[test]
fn the_last_accepted_token_is_still_tried_once_its_source_has_lost_it() {
    let mut world = running_on(bootstrap(0));
    world.consul.delete("a");
    world.send(write(0, "wrong"));
    world.run(secs(30));
    world.consul.create("a");
    world.run(secs(31));
    world.expect(Warning, Reason::CandidateRejected, "the working one stays");
    world.expect_logged("rotated", "", 0);
}

#[test]
fn during_an_outage_a_new_token_waits_for_its_probe() {
    let mut world = in_place();
    world.consul.xds = OUTAGE;
    world.run(secs(1));
    world.send(write(0, "b"));
    world.run(secs(30));
    world.expect_count(PROBE, 0);
    assert!(!world.stream_tokens().contains(&"b"));
}

#[test]
fn before_any_token_has_worked_a_new_one_is_tried_at_once() {
    let mut world = World::starting(|_| {});
    world.consul.xds = OUTAGE;
    world.run(secs(30));
    world.send(write(0, "b"));
    world.settle();
    assert_eq!(world.stream_tokens().last(), Some(&"b"));
    assert!(!world.stream_tokens().contains(&"env"));
}

#[test]
fn with_acls_off_no_token_is_needed() {
    let mut world = World::new(settings(&[SourceKind::Bootstrap]), 1, &[], Vec::new());
    world.consul.acls_are_off = true;
    world.run(secs(3));
    world.expect_ok();
    assert_eq!(world.stream_tokens(), [""]);
    assert_eq!(world.status().sources[0].problem.as_ref().unwrap().to_string(), "has no token");
}

#[test]
fn a_spoiled_source_is_a_candidate_for_two_more_minutes() {
    for (waited, verdict) in [(119, Reason::TokenFallback), (121, Reason::AclNotFound)] {
        let mut world = World::healthy();
        world.send(Event::SourceRead(Rank(1), Err(TokenFileError::Empty)));
        world.run(secs(waited));
        world.consul.delete("a");
        world.settle();
        assert_eq!(world.verdict().1, verdict);
    }
}

#[test]
fn each_fault_of_a_file_is_logged_once_and_shown_until_it_is_mended() {
    let mut world = World::healthy();
    for error in [TokenFileError::Empty, TokenFileError::Empty, TokenFileError::CutOff] {
        world.send(Event::SourceRead(Rank(0), Err(error)));
    }
    world.expect_logged("source_failed", "is empty", 1);
    world.expect_logged("source_failed", "is cut off", 1);
    assert!(world.status().sources[0].problem.as_ref().unwrap().to_string().contains("is cut off"));
    world.send(write(0, "a"));
    assert_eq!(world.status().sources[0].problem, None);
}

#[test]
fn only_a_file_of_nomads_may_be_absent_without_a_word() {
    let sources = [SourceKind::TokenFile, SourceKind::NomadFile];
    let absent = |rank| Event::SourceRead(Rank(rank), Err(TokenFileError::Empty));
    let mut world = World::new(settings(&sources), 1, &["a"], vec![absent(0), absent(1)]);
    world.expect_logged("source_failed", "TokenFile", 1);
    world.expect_logged("source_failed", "NomadFile", 0);
    world.send(write(1, "a"));
    world.send(absent(1));
    world.expect_logged("source_failed", "NomadFile", 1);
}

#[test]
fn a_workload_token_that_never_had_the_rights_is_no_warning() {
    let sources = [SourceKind::TokenFile, SourceKind::NomadFile, SourceKind::Environment];
    let first = vec![write(1, "weak"), write(2, "env")];
    let mut world = World::new(settings(&sources), 1, &["weak", "env"], first);
    world.consul.denied = vec![token("weak")];
    world.run(secs(3));
    world.expect_ok();

    world.consul.denied.clear();
    world.run(secs(15));
    world.consul.denied = vec![token("weak")];
    world.run(secs(3));
    world.expect(Warning, Reason::TokenFallback, "Replace it: reschedule the allocation");

    world.send(write(1, "deleted"));
    world.run(secs(3));
    world.expect(Warning, Reason::CandidateRejected, "NomadFile");

    world.send(write(1, "env"));
    world.consul.create("weaker");
    world.consul.denied = vec![token("weaker")];
    world.send(write(0, "weaker"));
    world.run(secs(3));
    world.expect(Warning, Reason::CandidateRejected, "TokenFile");
}

#[test]
fn the_remedy_for_a_dead_token_names_nomad_only_under_nomad() {
    for (bootstrap, words) in
        [(bootstrap(0), "supplied: restart the Nomad"), (other_bootstrap(), "supplied.")]
    {
        let read =
            Event::BootstrapRead(Ok(LoadedBootstrap { token: Some(token("a")), ..bootstrap }));
        let mut world = World::new(settings(&[SourceKind::Bootstrap]), 1, &["a"], vec![read]);
        world.run(secs(3));
        world.consul.delete("a");
        world.run(secs(1));
        world.expect(Critical, Reason::AclNotFound, words);
    }
}

#[test]
fn a_token_that_had_not_replicated_yet_is_looked_up_again() {
    let mut world = World::healthy();
    world.send(write(1, "new"));
    world.run(secs(11));
    assert_eq!(fate(&world, 1), Fate::Refused);
    world.expect_ok();
    world.consul.create("new");
    world.run(secs(11));
    assert_eq!(fate(&world, 1), Fate::Spare);
}

#[test]
fn consuls_answer_on_a_stream_outweighs_an_earlier_lookup() {
    let mut world = in_place();
    world.send(write(1, "new"));
    world.run(secs(90));
    world.consul.valid = vec![token("new"), token("b")];
    world.holds = ASK_AGENT;
    world.run(secs(1));
    world.send(write(0, "b"));
    world.run(secs(1));
    assert_eq!(fate(&world, 1), Fate::Spare);
}

#[test]
fn each_token_is_looked_up_once_a_minute_until_no_source_has_it() {
    let mut world = in_place();
    world.send(write(1, "dead"));
    world.run(secs(100));
    world.actions.clear();
    world.run(secs(120));
    assert_eq!([lookups(&world, "a"), lookups(&world, "dead"), lookups(&world, "env")], [2, 2, 0]);
    world.expect_count(ASK_AGENT, 12);
}

#[test]
fn a_rotation_shows_the_expiry_of_the_new_token_at_once() {
    let mut world = in_place();
    world.consul.tokens_expire = Some(UNIX_EPOCH + secs(500));
    world.send(write(0, "b"));
    world.run(secs(1));
    assert_eq!(world.status().active_token.unwrap().expires_in_seconds, Some(500));
}
