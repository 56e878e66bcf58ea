# These are alert rules for Prometheus. docs/runbook.md has an entry for each reason.
groups:
  - name: envoy-keeper
    rules:
      - alert: EnvoyKeeperTokenDead
        expr: envoy_keeper_health{reason="acl_not_found"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Consul no longer knows the token of {{ $labels.instance }}, so its proxy gets no updates."

      - alert: EnvoyKeeperCritical
        expr: envoy_keeper_health{reason!~"acl_not_found|envoy_busy|envoy_unsupported|leaf_expired|stopping"} == 2
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The proxy of {{ $labels.instance }} is critical: {{ $labels.reason }}."

      # The wait is longer than the default --drain-timeout, because a restart may have to wait that long.
      - alert: EnvoyKeeperWarning
        expr: envoy_keeper_health{reason!~"ok|candidate_unproven|envoy_busy|envoy_unsupported|overloaded|worker_stuck"} == 1
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "The proxy of {{ $labels.instance }} has a lasting warning: {{ $labels.reason }}."

      # A login's tokens are meant to be short-lived, so EnvoyKeeperLoginFailing covers them instead.
      - alert: EnvoyKeeperTokenExpiring
        expr: envoy_keeper_token_expiry_seconds{fate="active", source!="login"} < 600
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The token of {{ $labels.instance }} expires within ten minutes, and has no successor."

      - alert: EnvoyKeeperTokenUnproven
        expr: envoy_keeper_health{reason="candidate_unproven"} > 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "The new token of {{ $labels.instance }} is not in use yet, so keep the old one."

      # Consul renews a leaf by 90% of its life, which is an hour at the least.
      - alert: EnvoyKeeperLeafExpiring
        expr: >-
          envoy_keeper_leaf_expiry_seconds < 300
          or envoy_keeper_leaf_expiry_seconds < 0.08 * max_over_time(envoy_keeper_leaf_expiry_seconds[4d])
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: "Consul is late in renewing the leaf certificate of {{ $labels.instance }}."

      - alert: EnvoyKeeperLeafExpired
        expr: envoy_keeper_health{reason="leaf_expired"} == 2
        labels: { severity: critical }
        annotations:
          summary: "The leaf certificate of {{ $labels.instance }}, or its CA, has expired."

      - alert: EnvoyKeeperLoginFailing
        expr: increase(envoy_keeper_logins_total{outcome="failed"}[2m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} cannot log in; `envoy-keeper status` shows why."

      - alert: EnvoyKeeperEnvoyCrashing
        expr: increase(envoy_keeper_crashes_total[15m]) > 1
        labels: { severity: warning }
        annotations:
          summary: "The Envoy of {{ $labels.instance }} keeps crashing or freezing."

      # The wait is half of the default --hang-timeout, after which health turns critical.
      - alert: EnvoyKeeperEnvoyBusy
        expr: envoy_keeper_health{reason="envoy_busy"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The Envoy of {{ $labels.instance }} serves, but its main thread applies no update."

      - alert: EnvoyKeeperOverloaded
        expr: envoy_keeper_health{reason="overloaded"} > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "The Envoy of {{ $labels.instance }} sheds load; `envoy-keeper status` names the limit."

      - alert: EnvoyKeeperWorkerStuck
        expr: envoy_keeper_health{reason="worker_stuck"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "A worker in the Envoy of {{ $labels.instance }} is stuck, and no hot restart has mended that."

      - alert: EnvoyKeeperEnvoyUnsupported
        expr: envoy_keeper_health{reason="envoy_unsupported"} > 0
        labels: { severity: critical }
        annotations:
          summary: "Consul does not support the Envoy of {{ $labels.instance }}; use the image for its version."

      - alert: EnvoyKeeperCrashing
        expr: increase(envoy_keeper_own_crashes_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "The keeper of {{ $labels.instance }} has crashed. Envoy serves on; please report its log."

      - alert: EnvoyKeeperRegistrationDead
        expr: envoy_keeper_node_health{reason="acl_not_found"} > 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Nomad, a stream or a service on {{ $labels.instance }} is on a dead token, so checks or updates no longer arrive. Run `envoy-keeper node status` there."

      # The node itself gives a rotation a minute, so the next three alerts do not wait.
      - alert: EnvoyKeeperTokenNotLoaded
        expr: envoy_keeper_node_health{reason="token_not_loaded"} > 0
        labels: { severity: warning }
        annotations:
          summary: "Nomad on {{ $labels.instance }} is down, or does not run on the token in its file, so keep the old one. Run `envoy-keeper node status` there."

      - alert: EnvoyKeeperTokenExpiring
        expr: envoy_keeper_node_health{reason="token_expiring"} > 0
        labels: { severity: warning, source: nomad }
        annotations:
          summary: "Nomad's token on {{ $labels.instance }} is in the last fifth of its life, and has no successor. Run `envoy-keeper node status` there."

      - alert: EnvoyKeeperRegistrationSuperseded
        expr: envoy_keeper_node_health{reason="token_superseded"} > 0
        labels: { severity: warning }
        annotations:
          summary: "A stream or a service on {{ $labels.instance }} is still on an earlier token of Nomad's. Run `envoy-keeper node status` there."

      - alert: EnvoyKeeperNoKeeper
        expr: envoy_keeper_node_health{reason="no_keeper"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "A proxy on {{ $labels.instance }} has no keeper, and will not follow a rotation. Run `envoy-keeper node doctor` there."

      - alert: EnvoyKeeperRegistrationsUnknown
        expr: envoy_keeper_node_health{reason="unknown"} > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Some of the tokens on {{ $labels.instance }} cannot be seen. Run `envoy-keeper node doctor` there."

      # The job names are those of prometheus.yml.
      - alert: EnvoyKeeperGone
        expr: up{job=~"envoy-keeper(-node)?"} == 0 or envoy_keeper_scrape_up{source="keeper"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "A keeper at {{ $labels.instance }} does not answer, so its other alerts cannot fire."
