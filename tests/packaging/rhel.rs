//! Scripts that take from a unit the system calls that RHEL 8 does not give it.

/// The calls that came after Linux 4.18 and that a newer systemd may allow in `@system-service`.
/// The last two came with 4.18, but RHEL 8's systemd 239 does not allow them.
const CALLS: &str = "cachestat clone3 close_range epoll_pwait2 faccessat2 fchmodat2 futex_requeue \
    futex_wait futex_waitv futex_wake io_uring_enter io_uring_register io_uring_setup openat2 \
    pidfd_getfd pidfd_open pidfd_send_signal process_madvise set_mempolicy_home_node \
    io_pgetevents rseq";

/// Fails if one of the calls that came after Linux 4.18, whose numbers begin at 424, gets through.
const PROBE: &str = r#"for (424..511) {
    syscall($_, (-1) x 6) < 0 && ($!{ENOSYS} || $!{EPERM}) or die "call $_ is not filtered: $!\n";
}"#;

/// Narrows the filter of `unit`. The unit's own file still decides what a refused call answers.
pub fn filter(unit: &str) -> String {
    format!(
        "mkdir -p /etc/systemd/system/{unit}.service.d; echo '{PROBE}' >/etc/probe.pl
         printf '%s\\n' [Service] 'SystemCallFilter=~{CALLS}' 'ExecStartPre=/usr/bin/perl /etc/probe.pl' \
             >/etc/systemd/system/{unit}.service.d/rhel.conf
         systemctl daemon-reload"
    )
}

/// Runs `command` as on a kernel without those calls, prints its output, and exits with its status.
pub fn run(command: &str) -> String {
    format!(
        "printf '%s\\n' [Service] Type=oneshot \
             'ExecStart=/bin/sh -c \"{command} >/run/said 2>&1; echo $? >/run/status\"' \
             SystemCallFilter=@system-service SystemCallErrorNumber=ENOSYS \
             [Unit] StartLimitIntervalSec=0 >/etc/systemd/system/command.service
         rm -f /run/status /run/said; {}
         systemctl start command || true; cat /run/said; exit $(cat /run/status || echo 99)",
        filter("command")
    )
}
