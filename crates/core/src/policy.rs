//! The times that a user can see, and why each is what it is. The options have the others.

use std::time::Duration;

// Tokens and bootstraps

/// Files are polled even with inotify, which misses network file systems and writers that keep the
/// file open.
pub const FILE_POLL: Duration = Duration::from_secs(5);
/// A faulty file is reported only after this time, since Nomad leaves a file empty for a third of a
/// second as it rewrites it (Nomad 2.0.5, `client/allocrunner/taskrunner/envoy_bootstrap_hook.go`).
pub const FILE_SETTLES: Duration = Duration::from_millis(600);
/// How long a source that has lost its token keeps offering the last one. Its writer may only be
/// restarting.
pub const FORGET_TOKEN_AFTER: Duration = Duration::from_secs(120);
/// How long Consul's followers may go on refusing a token that was just made.
pub const TOKEN_REPLICATION: Duration = Duration::from_secs(30);
/// How long a new token may go without a verdict before health warns. It is longer than
/// [`LONGEST_HOLD`].
pub const SLOW_PROOF: Duration = Duration::from_secs(40);
/// `consul connect envoy` makes a few requests, and one that hangs must not stop all later
/// bootstraps.
pub const BOOTSTRAP_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);

// Consul

/// It covers a lookup or a handshake with two lost packets, and then the next address gets its
/// turn.
pub const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// An agent holds a request for 7 s while the servers elect a leader (Consul 1.8.7,
/// `rpc_hold_timeout` in `agent/config/default.go`).
pub const CONSUL_TIMEOUT: Duration = Duration::from_secs(10);
/// Consul hangs up on pings that come less than 15 s apart (Consul at 1242cbd,
/// `agent/grpc-external/server.go`).
pub const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(30);
/// A ping can wait behind a large update, and a false alarm costs a stream.
pub const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(15);
/// Consul holds an API gateway's fresh stream for up to 30 s, while a backend has no endpoints
/// (Consul at 03658a0, `agent/xds/bootstrap_gate.go`).
pub const LONGEST_HOLD: Duration = Duration::from_secs(35);
/// How long one of several addresses may at first leave a stream unanswered. A large mesh takes
/// seconds.
pub const FIRST_ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// How long a stream may go unanswered before health says so. A usual answer takes milliseconds.
pub const STREAM_SILENCE: Duration = Duration::from_secs(3);
/// How long servers may turn streams away before that counts as an outage. A retry soon finds
/// another server.
pub const STREAM_SHEDDING: Duration = Duration::from_secs(10);
/// How long Consul has to answer a new Envoy before the replay does. No traffic flows meanwhile.
pub const REPLAY_AFTER: Duration = Duration::from_millis(250);
/// The longest pause between two questions to the agent, so that a long `--recheck-interval` hides
/// no dead registration.
pub const LONGEST_AGENT_POLL: Duration = Duration::from_secs(10);
/// How long the catalog may differ from the agent before that counts as evidence. An agent tries a
/// failed full sync again within 30 s (Consul 1.8.7, `agent/ae/ae.go`).
pub const CATALOG_LAG: Duration = Duration::from_secs(30);
/// How long Nomad may take to register a marked service again. Nomad syncs every 30 s (Nomad 2.0.5,
/// `command/agent/consul/service_client.go`), and may miss one.
pub const NOMAD_SILENT_AFTER: Duration = Duration::from_secs(75);
/// The time for logouts at the exit. Nomad kills a task one second after the default
/// `--shutdown-timeout` (Nomad 2.0.5, `DefaultKillTimeout` in `nomad/structs/structs.go`).
pub const CLEANUP_TIMEOUT: Duration = Duration::from_millis(800);

// Envoy

/// How often Envoy is pinged and looked at while there is a doubt. Seven looks must fit into the
/// 30 s in which a stuck Envoy is replaced.
pub const PING_INTERVAL: Duration = Duration::from_secs(3);
/// How often that is done otherwise. These rounds are half of what an idle keeper costs.
pub const CALM_PING_INTERVAL: Duration = Duration::from_secs(4);
/// How long a new listener may wait for its routes before health calls it missing.
pub const LISTENER_WARMING: Duration = Duration::from_secs(3);
/// How long a limit counts as reached when no client has come, and none has left. An unready proxy
/// may get no client that would show otherwise.
pub const LIMIT_REMEMBERED: Duration = Duration::from_secs(60);
/// How long `--rotation auto` waits for clients to leave. A connection that outlasts it is not a
/// short request's.
pub const AUTO_PATIENCE: Duration = Duration::from_secs(5);
/// How long a restart may take before health warns of it. A usual one takes a tenth of a second.
pub const SLOW_RESTART: Duration = Duration::from_secs(3);
/// The longest pause between failed hot restarts, each of which starts an Envoy. Jitter can halve
/// it.
pub const LONGEST_RESTART_PAUSE: Duration = Duration::from_secs(600);
/// Five crashes in this time are a loop that another start will not end, so the keeper exits.
pub const CRASH_WINDOW: Duration = Duration::from_secs(60);

// The keeper itself

/// For each time that a keeper has run this long, one crash is forgotten, so that rare crashes cost
/// no pause.
pub const FORGET_CRASH_AFTER: Duration = Duration::from_secs(10);
/// The longest pause of a keeper that keeps crashing. Envoy gets no update meanwhile.
pub const LONGEST_CRASH_PAUSE: Duration = Duration::from_secs(10);
/// How long a client has to send its request, so that idle ones cannot use up the connections.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a client then has to get the answer. It is longer than [`SCRAPE_TIMEOUT`].
pub const RESPONSE_TIMEOUT: Duration = Duration::from_secs(25);
/// How long a merged scrape may take. Prometheus waits 10 s by default.
pub const SCRAPE_TIMEOUT: Duration = Duration::from_secs(15);

// The node

/// How long a rotation may take before it counts as stuck: a restart of Nomad, and its next sync.
pub const NODE_ROTATION: Duration = Duration::from_secs(60);
/// How long a task may take until its keeper answers and serves. Until then, silence is no fault.
pub const TASK_START: Duration = Duration::from_secs(60);
/// How long a keeper has to answer a `node` command. One that hangs must not hold up the others.
pub const KEEPER_TIMEOUT: Duration = Duration::from_millis(1500);
/// How often `node watch` asks Consul about the tokens. A check of its health comes about as often.
pub const TOKEN_INTERVAL: Duration = Duration::from_secs(10);
/// The longest pause between two looks at a calm node, each of which asks every keeper.
pub const LONGEST_WATCH_PAUSE: Duration = Duration::from_secs(60);
/// After three of those pauses without a look, the node's health is no longer known.
pub const LOOK_OUT_OF_DATE: Duration = Duration::from_secs(180);
/// How long `node release` waits for a Nomad that is down, which may only be restarting.
pub const NOMADS_RESTART: Duration = Duration::from_secs(15);
