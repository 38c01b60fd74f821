PREFIX ?= $(if $(filter 0,$(shell id -u)),/usr/local,$(HOME)/.local)
TARGET := $(or $(CARGO_TARGET_DIR),target)
RUNTIME := $(TARGET)/release
TOOLS := $(or $(CLOCHE_CACHE),$(or $(XDG_CACHE_HOME),$(HOME)/.cache)/cloche)/tools
SCRIPTS := .ci/run scripts/setup core/guest/kernel/build tests/run tests/isolated tests/nested/run tests/nested/init benches/run benches/interleave benches/beside-microsandbox benches/beside-srt benches/transfer benches/convert benches/storage
SCRIPTS += $(wildcard bindings/*/check bindings/*/package) bindings/typescript/tools benches/sdk/run
GENERATE := $(TOOLS)/bin/python -B -m bindings.generate

.PHONY: build generate demo test lint bench install uninstall clean
.NOTPARALLEL:

# Leaves the executable, the agent and the kernel side by side in target/release.
build: setup-build
	kernel=$$(core/guest/kernel/build) && install -D -C -m 644 "$$kernel" $(RUNTIME)/cloche-kernel
	cargo rustc --locked --package cloche-guest --bin cloche-guest --profile guest -- -C target-feature=+crt-static -C relocation-model=static
	install -C -m 755 $(TARGET)/guest/cloche-guest $(RUNTIME)/cloche-agent
	cargo build --locked --release

demo: setup-demo build
	$(RUNTIME)/cloche-demo

test: setup-test build lint
	tests/run $(RUNTIME)

# Writes each SDK's types and methods from the operations in bindings/ffi.
generate: setup-test build
	$(RUNTIME)/cloche-schema | $(GENERATE)

lint: setup-test build
	cargo fmt --all --check
	cargo clippy --locked --all-targets -- --deny warnings
	$(RUNTIME)/cloche-schema | $(GENERATE) --check
	for language in python typescript go ruby; do bindings/$$language/check lint || exit; done
	test -z "$$(gofmt -l tests)" && go vet tests/gateway/programs/fetch.go
	shellcheck $(SCRIPTS)

bench: setup-bench build
	benches/run $(RUNTIME)

install: build
	install -D -m 755 -t $(DESTDIR)$(PREFIX)/lib/cloche $(RUNTIME)/cloche $(RUNTIME)/cloche-agent
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/lib/cloche $(RUNTIME)/cloche-kernel
	install -D -m 644 -t $(DESTDIR)$(PREFIX)/share/doc/cloche LICENSE core/guest/kernel/README.md
	install -d $(DESTDIR)$(PREFIX)/bin
	ln -sf ../lib/cloche/cloche $(DESTDIR)$(PREFIX)/bin/cloche

uninstall:
	rm -rf $(DESTDIR)$(PREFIX)/bin/cloche $(DESTDIR)$(PREFIX)/lib/cloche $(DESTDIR)$(PREFIX)/share/doc/cloche

clean:
	cargo clean

setup-%:
	@scripts/setup $*
