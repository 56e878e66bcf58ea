#!/usr/local/bin/envoy-keeper image-entrypoint
# The image's entry point. The keeper is its interpreter, and does the work in src/commands/image.rs.
# The next line runs only where a job gives this file to a shell.
exec /usr/local/bin/envoy-keeper image-entrypoint "$0" "$@"
