# This job runs an API gateway. Nomad has no block for that kind, so a prestart task registers the
# gateway and writes its bootstrap. The keeper then logs in with an identity of its own, and renews
# its token. The job needs the two binding rules that docs/gateways.md sets up.

variable "keeper_image" {
  description = "The image that `make image` builds, where your nodes can pull it"
  default     = "envoy-keeper:dev"
}

variable "consul_image" {
  description = "An image with the `consul` command, in the version that your agents run"
  default     = "hashicorp/consul:1.20"
}

# The job's ID is also the gateway's name in Consul.
job "api-gateway" {
  group "api-gateway" {
    network {
      mode = "bridge"

      # This port must match a listener in the gateway's `api-gateway` configuration entry.
      port "http" {
        static = 8088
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

    # The check has a service of its own, so that a dead token takes no gateway out of the catalog.
    service {
      name = "api-gateway-keeper"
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

    task "register" {
      driver = "docker"

      lifecycle {
        hook = "prestart"
      }

      # With these two blocks, Nomad gives the task a token in CONSUL_HTTP_TOKEN.
      consul {}

      identity {
        name = "consul_default"
        aud  = ["consul.io"]
        ttl  = "1h"
      }

      env {
        CONSUL_HTTP_ADDR = "http://${attr.unique.network.ip-address}:8500"
        CONSUL_GRPC_ADDR = "${attr.unique.network.ip-address}:8502"
      }

      config {
        image      = var.consul_image
        entrypoint = ["/bin/sh", "-c"]

        # Whoever may read the allocation's files can read alloc/, so the token is taken out.
        args = [<<-SCRIPT
          set -o pipefail
          consul connect envoy -gateway api -register -service ${NOMAD_JOB_ID} -bootstrap |
            awk '{ gsub(ENVIRON["CONSUL_HTTP_TOKEN"], ""); print }' >${NOMAD_ALLOC_DIR}/envoy_bootstrap.json
        SCRIPT
        ]
      }

      resources {
        cpu    = 50
        memory = 128
      }
    }

    task "gateway" {
      driver = "docker"

      config {
        image = var.keeper_image
        args  = ["-c", "${NOMAD_ALLOC_DIR}/envoy_bootstrap.json", "--concurrency", "1"]
      }

      env {
        # Nomad did not make this task, so its name does not tell the keeper what kind of proxy it is.
        ENVOY_KEEPER_GATEWAY = "api"

        # The keeper logs in through Consul's HTTP API.
        CONSUL_HTTP_ADDR         = "http://${attr.unique.network.ip-address}:8500"
        ENVOY_KEEPER_JWT_FILE    = "${NOMAD_SECRETS_DIR}/nomad_keeper.jwt"
        ENVOY_KEEPER_AUTH_METHOD = "envoy-keeper"
      }

      identity {
        name = "keeper"
        aud  = ["envoy-keeper"]
        file = true
        ttl  = "1h"
      }

      # A hot restart needs memory for two Envoys.
      resources {
        cpu    = 250
        memory = 256
      }
    }
  }
}
