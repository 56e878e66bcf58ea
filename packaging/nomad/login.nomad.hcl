# This job's sidecar logs in with an identity of its own, and renews its token. The job needs
# Nomad 1.11.1 or later, and the auth method that docs/nomad.md sets up.

variable "keeper_image" {
  description = "The image that `make image` builds, where your nodes can pull it"
  default     = "envoy-keeper:dev"
}

variable "app_image" {
  description = "An image with BusyBox, whose web server stands in for your application"
  default     = "busybox:1.36"
}

job "web" {
  group "web" {
    network {
      mode = "bridge"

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

    # The check has a service of its own, so that a dead token takes no instance out of the mesh.
    service {
      name = "web-keeper"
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

    service {
      name = "web"
      port = "8080"

      connect {
        sidecar_service {}

        sidecar_task {
          config {
            image = var.keeper_image
          }

          env {
            # A login needs Consul's HTTP API. docs/nomad.md has the other ways to reach it.
            CONSUL_HTTP_ADDR = "http://${attr.unique.network.ip-address}:8500"

            ENVOY_KEEPER_JWT_FILE    = "${NOMAD_SECRETS_DIR}/nomad_keeper.jwt"
            ENVOY_KEEPER_AUTH_METHOD = "envoy-keeper"
          }

          identity {
            name = "keeper"
            aud  = ["envoy-keeper"]
            file = true
            ttl  = "1h"
          }
        }
      }
    }

    # Nomad starts the application when the sidecar runs. This task holds the application
    # back until the mesh is up.
    task "wait-for-mesh" {
      driver = "docker"

      lifecycle {
        hook = "prestart"
      }

      config {
        image      = var.keeper_image
        entrypoint = ["envoy-keeper", "wait", "--timeout", "5m"]

        healthchecks {
          disable = true
        }
      }

      resources {
        cpu    = 20
        memory = 32
      }
    }

    task "app" {
      driver = "docker"

      config {
        image   = var.app_image
        command = "httpd"
        args    = ["-f", "-p", "127.0.0.1:8080", "-h", "/local"]
        init    = true
      }

      template {
        destination = "local/index.html"
        data        = "hello\n"
      }

      resources {
        cpu    = 50
        memory = 32
      }
    }
  }
}
