# Prometheus can find the keepers in two ways. Keep one of them, or each keeper counts twice.
rule_files:
  - alerts.yml

scrape_configs:
  # This job finds each keeper through the service that the shipped jobs give it.
  - job_name: envoy-keeper
    consul_sd_configs:
      - server: 127.0.0.1:8500
        tags: [envoy-keeper]
        # The token must be allowed to read services and nodes.
        authorization:
          credentials_file: /etc/prometheus/consul.token
    relabel_configs:
      - source_labels: [__meta_consul_service]
        target_label: service

  # This job finds each node through the service in envoy-keeper-node.hcl. A node reports its own
  # health and all its keepers, including those of unchanged jobs. To be reached from another
  # machine, it needs ENVOY_KEEPER_LISTEN=:19401 in /etc/envoy-keeper-node.env.
  - job_name: envoy-keeper-node
    consul_sd_configs:
      - server: 127.0.0.1:8500
        services: [envoy-keeper-node]
        authorization:
          credentials_file: /etc/prometheus/consul.token
    relabel_configs:
      - source_labels: [__meta_consul_node]
        target_label: node
