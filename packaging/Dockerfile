# Build it with `make image`, which supplies the static binary.
ARG ENVOY_IMAGE=envoyproxy/envoy:v1.36.4
FROM ${ENVOY_IMAGE}

COPY envoy-keeper /usr/local/bin/envoy-keeper

# Envoy's own user, whose traffic a transparent proxy leaves alone.
USER 101
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["envoy-keeper", "health"]
ENTRYPOINT ["envoy-keeper", "run", "--"]
CMD []
