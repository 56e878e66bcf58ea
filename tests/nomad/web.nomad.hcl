job "web" {
  group "web" {
    network {
      mode = "bridge"
      port "keeper" {}
      port "app" {
        to = 8080
      }
    }

    service {
      name = "web"
      port = "8080"
      @IDENTITY@

      check {
        name     = "app"
        type     = "http"
        port     = "app"
        path     = "/healthy"
        interval = "1s"
        timeout  = "5s"
      }

      connect {
        sidecar_service {}

        sidecar_task {
          driver = "raw_exec"

          # Nomad's stock arguments, behind the keeper's own if it is the command.
          config {
            command = "@COMMAND@"
            args    = [@OPTIONS@ "-c", "${NOMAD_SECRETS_DIR}/envoy_bootstrap.json", "-l", "info", "--concurrency", "1", "--disable-hot-restart"]
          }
        }
      }
    }

    task "app" {
      driver = "raw_exec"

      config {
        command = "@BUSYBOX@"
        args    = ["httpd", "-f", "-p", "8080", "-h", "@SITE@"]
      }
    }
  }
}
