# Build this image with `make image`, which supplies the static binary and the two scripts.
# No step runs a program, so the base image may be distroless or for another architecture.
ARG ENVOY_IMAGE=envoyproxy/envoy:v1.36.4
FROM ${ENVOY_IMAGE} AS base
FROM base

# Envoy moves aside, so that a job which names its usual path gets it under the keeper.
COPY --from=base /usr/local/bin/envoy /usr/local/libexec/envoy
COPY envoy-keeper envoy /usr/local/bin/
COPY docker-entrypoint.sh /
ENV ENVOY_KEEPER_ENVOY=/usr/local/libexec/envoy

# Uid 101 is Envoy's own user, whose traffic a transparent proxy leaves alone. A container that
# starts as root would need capabilities to become that user, and hardened containers have none.
USER 101
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s CMD ["envoy-keeper", "health"]
ENTRYPOINT ["/docker-entrypoint.sh"]
CMD []
