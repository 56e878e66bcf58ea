# This service shows the node's health in Consul's catalog. Put it in the Consul agent's
# configuration folder.
service {
  name = "envoy-keeper-node"
  port = 19401

  # Never Nomad's token, whose death this check has to report. Make one with
  # `consul acl token create -service-identity envoy-keeper-node`. Without it, Consul uses its
  # config_file_service_registration token, or else its default one.
  # token = "TOKEN"

  # As a check of the node, this would take all the node's services out of the mesh when it fails.
  check {
    name     = "Nomad's Consul token"
    http     = "http://127.0.0.1:19401/health"
    interval = "10s"
    timeout  = "5s"
  }
}
