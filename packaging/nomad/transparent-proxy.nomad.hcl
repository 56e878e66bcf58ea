# This job runs a service behind a transparent proxy. The service is never reported healthy on a
# node that cannot provide such a proxy.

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
    # An older client would silently ignore the transparent_proxy block.
    constraint {
      attribute = "${attr.nomad.version}"
      operator  = "semver"
      value     = ">= 1.8.0"
    }

    constraint {
      attribute = "${attr.plugins.cni.version.consul-cni}"
      operator  = "semver"
      value     = ">= 1.4.2"
    }

    network {
      mode = "bridge"

      # The keeper finds this port by its label, and serves its health there.
      port "keeper" {
        to = 20400
      }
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
        sidecar_service {
          proxy {
            transparent_proxy {
              # Consul's check of the keeper must not be redirected to Envoy.
              # Nomad takes a label here only for a static port.
              exclude_inbound_ports = ["20400"]
            }
          }
        }

        # The image runs as uid 101, which the redirect rules exempt. Set no other `user` here.
        sidecar_task {
          config {
            image = var.keeper_image
          }

          env {
            ENVOY_KEEPER_REQUIRE_LISTENER = "outbound_listener"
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

    # The application must not run as uid 101, or its traffic would bypass the mesh.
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
