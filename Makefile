ENVOY_IMAGE ?= envoyproxy/envoy:v1.36.4
IMAGE ?= envoy-keeper:dev
ROTATIONS ?= 1000

HOST = $(shell rustc --print host-tuple)
STATIC = target/$(HOST)/release/envoy-keeper

.PHONY: demo test lint soak bench static image dist

demo:
	cargo build --locked --bins --example demo
	target/debug/examples/demo

test:
	tests/run $(TIERS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	shellcheck .ci/run packaging/dist tests/run tests/lab/fetch tests/lab/images tests/lab/bin/consul
	"$$(tests/lab/fetch cargo-deny)" --locked check licenses sources

soak: static
	LAB_KEEPER=$(CURDIR)/$(STATIC) SOAK_ROTATIONS=$(ROTATIONS) cargo test --locked --test soak -- --nocapture

bench: static
	LAB_KEEPER=$(CURDIR)/$(STATIC) cargo run --locked --example bench -- $(PARTS)

# With a target named, the flag spares the macros, which cannot be linked statically.
static:
	RUSTFLAGS="-C target-feature=+crt-static" cargo build --locked --release --target $(HOST)

image: static
	install -D $(STATIC) target/image/envoy-keeper
	docker build --file packaging/Dockerfile --build-arg ENVOY_IMAGE=$(ENVOY_IMAGE) --tag $(IMAGE) target/image

dist: static
	packaging/dist $(STATIC)
