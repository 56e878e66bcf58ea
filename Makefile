# amd64 or arm64. For the other one than this machine's, install Debian's cross compiler.
NATIVE := $(if $(filter aarch64,$(shell uname -m)),arm64,amd64)
ARCH ?= $(NATIVE)
# `make image` tags $(REPOSITORY):v<version> for each of these, and the first also as $(IMAGE).
ENVOY_VERSIONS ?= 1.36.4
# `make release` builds images for these instead, and `make push` publishes them.
SUPPORTED_ENVOYS = 1.36.4 1.37.0 1.38.3 1.39.3 1.40.2
ENVOY_REPOSITORY ?= envoyproxy/envoy
REPOSITORY ?= envoy-keeper
IMAGE ?= $(REPOSITORY):dev
ROTATIONS ?= 5000
SEEDS ?= 1-30
# Which part of the mutants to try. 0/10 is every tenth.
SHARD ?= 0/1
# The commit of the last release.
RELEASED ?= 1f67fbe

cpu = $(if $(filter arm64,$1),aarch64,x86_64)
target = $(call cpu,$1)-unknown-linux-gnu
binary = target/$(call target,$1)/release/envoy-keeper
TARGET = $(call target,$(ARCH))
STATIC = $(call binary,$(ARCH))
# Tags of the other architecture end in its name, so that both can be kept side by side.
SUFFIX = $(if $(filter $(NATIVE),$(ARCH)),,-$(ARCH))
# The C compiler that links the static binary, and so chooses the glibc in it.
LINKER ?= $(if $(SUFFIX),$(call cpu,$(ARCH))-linux-gnu-gcc,cc)
GLIBC_MINOR = $(shell echo __GLIBC_MINOR__ | $(LINKER) -E -P -include features.h - | tail -n 1)
QEMU = qemu-$(call cpu,$(ARCH))-static
# With a target named, the flag spares the macros, which cannot be linked statically.
STATIC_CARGO = RUSTFLAGS="-C target-feature=+crt-static$(if $(SUFFIX), -C linker=$(LINKER))" cargo
# These save memory. Only for amd64 does Rust bring a linker that knows them, and a static program
# applies packed relocations only with glibc 2.36 or later.
SMALLER_amd64 = -C link-arg=-Wl,--icf=all,-T,$(CURDIR)/packaging/layout.ld \
    $(shell [ $(GLIBC_MINOR) -ge 36 ] && echo -C link-arg=-Wl,-z,pack-relative-relocs)

.PHONY: demo test lint soak mutants bench envoys nodes twins nomads envoy-arm64 upgrade emulated static image dist release
.PHONY: audit fuzz glibcs layout push

demo:
	cargo build --locked --bins --example demo
	target/debug/examples/demo

test:
	tests/run $(TIERS)

lint:
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- --deny warnings
	RUSTDOCFLAGS="--deny warnings" cargo doc --locked --workspace --no-deps --document-private-items
	"$$(tests/lab/fetch actionlint)" .github/workflows/*.yml
	shellcheck .ci/run fuzz/run packaging/dist packaging/image packaging/scripts/* tests/mutants tests/run tests/docker/base-entrypoint tests/docker/consul tests/lab/boot tests/lab/fetch tests/lab/images tests/lab/bin/consul
	"$$(tests/lab/fetch cargo-deny)" --locked check licenses sources

# This is not in `lint`, since it downloads the advisories, and can fail with no change to the code.
audit:
	"$$(tests/lab/fetch cargo-deny)" --locked check advisories

soak: static
	LAB_KEEPER=$(CURDIR)/$(STATIC) SOAK_ROTATIONS=$(ROTATIONS) cargo test --locked --test soak -- --nocapture

# Changes the supervisor and the node's pure functions in one place at a time, and lists what their
# unit tests do not notice. PARTS=supervisor or PARTS=node tries only that one.
mutants:
	status=0; for part in $(or $(PARTS),supervisor node); do \
	    tests/mutants $$part --sharding round-robin --shard $(SHARD) || status=1; \
	done; exit $$status

fuzz:
	fuzz/run $(TARGETS)

bench: static
	LAB_KEEPER=$(CURDIR)/$(STATIC) cargo run --locked --profile lab --example bench -- $(PARTS)

# The hot-restart tests, on the Envoys between the two that every test run uses.
envoys:
	set -e; for version in 1.37.0 1.38.3 1.39.3; do \
	    envoy=$$(tests/lab/fetch envoy-$$version); $$envoy --version; \
	    LAB_ENVOY_1_36_4=$$envoy LAB_ENVOY_1_40_2=$$envoy cargo test --locked --test envoy -- --test-threads 3 crashes:: handover:: restarts:: rotation::; \
	done

# The test of `node release` on random nodes, with more seeds than every test run has.
nodes:
	NODE_SEEDS=$(SEEDS) cargo test --locked --test nomad -- --nocapture seeds::

# The test of the keeper's writes against a twin service, with more seeds than every test run has.
twins:
	TWIN_SEEDS=$(SEEDS) cargo test --locked --test consul -- --nocapture twin::

# A rotation under `node watch`, on an old Nomad and on those on both sides of its change to bootstraps.
nomads:
	set -e; for name in nomad-1.9.7 nomad nomad-1.11.3; do \
	    nomad=$$(tests/lab/fetch $$name); $$nomad version; \
	    LAB_NOMAD=$$nomad cargo test --locked --test nomad -- watch::a_rotation; \
	done

# The static binary, built against the glibc of RHEL 8 and of RHEL 9.
glibcs:
	set -e; for version in 2.28 2.34; do \
	    cc=$$(tests/lab/fetch glibc-cc-$$version); \
	    $(MAKE) --no-print-directory static CC=$$cc LINKER=$$cc; \
	    LAB_KEEPER=$(CURDIR)/$(STATIC) cargo test --locked --test envoy --test host -- a_rewritten_bootstrap_rotates names::; \
	done

# Hot restarts of Envoy for arm64, under QEMU.
envoy-arm64:
	cargo test --locked --test arm64

# Builds the last release's packages from the history, and upgrades its binary and its .deb under traffic.
# The old build shares the folder target, so that it reuses the dependencies and the lab's tools.
upgrade:
	rm -rf target/released && mkdir -p target/released/source
	git archive $(RELEASED) | tar -xmC target/released/source
	ln -s ../.. target/released/source/target
	$(MAKE) -C target/released/source dist
	cp target/stage/envoy-keeper target/released/envoy-keeper
	mv target/dist/*_$(NATIVE).deb target/released/envoy-keeper.deb
	RELEASED_KEEPER=$(CURDIR)/target/released/envoy-keeper cargo test --locked --test released
	RELEASED_PACKAGE=$(CURDIR)/target/released/envoy-keeper.deb cargo test --locked --test packaging -- --ignored upgrade::

# The unit tests and `doctor` of the other architecture, under QEMU.
emulated: static
	$(STATIC_CARGO) test --locked --workspace --exclude lab --lib --bins --target $(TARGET) --config 'target.$(TARGET).runner="$(QEMU)"'
	LAB_EMULATOR=$(QEMU) LAB_KEEPER=$(CURDIR)/$(STATIC) cargo test --locked --test envoy -- doctor_gives

static:
	$(STATIC_CARGO) rustc --locked --release --bin envoy-keeper --target $(TARGET) -- -C linker=$(LINKER) $(SMALLER_$(ARCH))
ifeq ($(ARCH),$(NATIVE))
	$(STATIC) --version
else
	if command -v $(QEMU); then $(QEMU) $(STATIC) --version; else echo "$(STATIC) was NOT RUN, as that needs $(QEMU)"; fi
endif

# Writes packaging/layout.ld anew. It needs Valgrind, on amd64.
layout:
	$(MAKE) --no-print-directory static SMALLER_amd64="-C strip=none -C link-arg=-Wl,--no-demangle,-Map=$(CURDIR)/target/layout.map"
	LAB_KEEPER=$(CURDIR)/$(STATIC) cargo run --locked --example layout target/layout.map >target/layout.ld
	mv target/layout.ld packaging/layout.ld

# ENVOY_IMAGE names one base image instead of the versions.
image: static
	install -D $(STATIC) target/image/envoy-keeper
ifndef ENVOY_IMAGE
	for version in $(ENVOY_VERSIONS); do \
	    packaging/image $(ARCH) $(ENVOY_REPOSITORY):v$$version $(REPOSITORY):v$$version$(SUFFIX) || exit; \
	done
endif
	packaging/image $(ARCH) $(or $(ENVOY_IMAGE),$(ENVOY_REPOSITORY):v$(firstword $(ENVOY_VERSIONS))) $(IMAGE)$(SUFFIX)

dist: static
	$(MAKE) --no-print-directory static ARCH=$(NATIVE)
	packaging/dist $(TARGET) $(STATIC) $(call binary,$(NATIVE))

release push: ENVOY_VERSIONS = $(SUPPORTED_ENVOYS)
release:
	rm -rf target/dist
	$(MAKE) dist image ARCH=amd64 ENVOY_VERSIONS="$(ENVOY_VERSIONS)"
	$(MAKE) dist image ARCH=arm64 ENVOY_VERSIONS="$(ENVOY_VERSIONS)"

# Pushes the images of `make release`, and joins the two architectures under each $(REPOSITORY):v<version>.
push:
	set -e; for version in $(ENVOY_VERSIONS); do \
	    image=$(REPOSITORY):v$$version; \
	    docker tag $$image $$image-$(NATIVE); \
	    docker push $$image-amd64; \
	    docker push $$image-arm64; \
	    docker manifest create --amend $$image $$image-amd64 $$image-arm64; \
	    docker manifest push --purge $$image; \
	done
