# This job runs a mesh gateway. The gateway survives a rotation of its token, and fails its check
# when it has no valid token. For an ingress or a terminating gateway, change the `gateway` block.

variable "keeper_image" {
  description = "The image that `make image` builds, where your nodes can pull it"
  default     = "envoy-keeper:dev"
}

job "gateway" {
  group "gateway" {
    network {
      mode = "bridge"

      # Other datacenters connect here.
      port "wan" {
        static = 8443
      }

      # The keeper finds this port by its label, and serves its health there.
      port "keeper" {}
    }

    # A restart would keep a dead workload token, so Nomad replaces the whole allocation, and soon.
    restart {
      attempts = 0
      mode     = "fail"
    }

    reschedule {
      delay          = "5s"
      delay_function = "exponential"
      max_delay      = "30s"
      unlimited      = true
    }

    # The check has a service of its own, so that a dead token takes no gateway out of the mesh.
    service {
      name = "mesh-gateway-keeper"
      port = "keeper"
      tags = ["envoy-keeper"]

      check {
        name     = "keeper"
        type     = "http"
        path     = "/health"
        interval = "5s"
        timeout  = "2s"

        # Nomad acts on this even when a dead token keeps the check's result from the catalog.
        check_restart {
          limit = 3
          grace = "60s"
        }
      }
    }

    # A gateway is the group's main task, so a prestart task that waits for it would wait for ever.
    service {
      name = "mesh-gateway"
      port = "wan"

      connect {
        gateway {
          mesh {}
        }

        sidecar_task {
          config {
            image = var.keeper_image
          }
        }
      }
    }
  }
}
