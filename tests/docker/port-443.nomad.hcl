# This job runs a gateway on the node's port 443, as it would with Envoy's own image.
job "web" {
  group "gateway" {
    network {
      mode = "host"

      port "https" {
        static = 443
      }
    }

    service {
      name = "gateway"
      port = "https"

      connect {
        gateway {
          mesh {}
        }

        sidecar_task {
          shutdown_delay = "0s"

          env {
            ENVOY_UID = "0"
          }
        }
      }
    }
  }
}
