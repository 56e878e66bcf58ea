# This job has the usual shape of an API gateway. Only its image is the keeper's.
job "web" {
  group "gateway" {
    network {
      mode = "bridge"

      port "http" {
        static = 8089
      }
    }

    task "setup" {
      driver = "docker"

      lifecycle {
        hook = "prestart"
      }

      env {
        CONSUL_GRPC_ADDR  = "${attr.unique.network.ip-address}:8502"
        CONSUL_HTTP_TOKEN = "@TOKEN@"
      }

      config {
        image   = "hashicorp/consul:1.20"
        command = "/bin/sh"
        args    = ["-c", "consul connect envoy -gateway api -register -service edge -admin-bind 0.0.0.0:19000 -bootstrap >${NOMAD_ALLOC_DIR}/edge.json"]
      }
    }

    task "api" {
      driver = "docker"

      config {
        image = "envoy-keeper:dev"
        args  = ["--config-path", "${NOMAD_ALLOC_DIR}/edge.json", "--log-level", "${meta.connect.log_level}", "--concurrency", "${meta.connect.proxy_concurrency}", "--disable-hot-restart"]
      }
    }
  }
}
