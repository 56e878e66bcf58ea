group "@NAME@" {
  network {
    mode = "@MODE@"
    port "gateway" {}
  }

  service {
    name = "@NAME@"
    port = "gateway"

    connect {
      gateway {
        @KIND@
      }

      sidecar_task {
        driver = "raw_exec"

        config {
          command = "@KEEPER@"
          args    = ["run", "--envoy", "@ENVOY@", "--rotation", "@ROTATION@", "--", "-c", "${NOMAD_SECRETS_DIR}/envoy_bootstrap.json", "--concurrency", "1", "--disable-hot-restart"]
        }
      }
    }
  }
}
