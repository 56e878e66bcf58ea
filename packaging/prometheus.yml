# Two ways for Prometheus to find the keepers. Keep one of them, or each keeper counts twice.
rule_files:
  - alerts.yml

scrape_configs:
  # Each keeper, through the service that the shipped jobs give it.
  - job_name: envoy-keeper
    consul_sd_configs:
      - server: 127.0.0.1:8500
        tags: [envoy-keeper]
        # A token that may read services and nodes.
        authorization:
          credentials_file: /etc/prometheus/consul.token
    relabel_configs:
      - source_labels: [__meta_consul_service]
        target_label: service

  # A node's registrations, and all its keepers, also of unchanged jobs: envoy-keeper-node.service.
  - job_name: envoy-keeper-node
    static_configs:
      - targets: ["127.0.0.1:20401"]
