# Tests and demos talk to loopback only, and must never find real credentials.
LOOPBACK := AWS_ACCESS_KEY_ID=test AWS_SECRET_ACCESS_KEY=test AWS_SESSION_TOKEN= \
	AWS_EC2_METADATA_DISABLED=true SAM_CLI_TELEMETRY=0

export TOWPATH_PEERS ?= $(CURDIR)/.peers
PEERS_PATH := $(TOWPATH_PEERS)/bin:$(PATH)

.PHONY: run test e2e peers lint

run: ## Play a release through test, stage and prod
	cargo build --locked --bin towpath --example demo
	cargo run --locked --quiet --example demo -- "$${CARGO_TARGET_DIR:-target}/debug/towpath"

test: ## Needs Rust and Git
	$(LOOPBACK) cargo test --locked

e2e: peers ## Run the built programs against real ones
	$(LOOPBACK) PATH="$(PEERS_PATH)" cargo test --locked --test e2e

peers:
	tests/e2e/install-peers.sh

lint: peers
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test e2e -- -D warnings
	cargo clippy --locked --all-targets --no-default-features -- -D warnings
	PATH="$(PEERS_PATH)" shellcheck --external-sources .ci/run $$(git ls-files '*.sh')
	PATH="$(PEERS_PATH)" eslint --config src/dashboard/eslint.config.mjs src/dashboard
	PATH="$(PEERS_PATH)" tsc --allowJs --checkJs --noEmit --strict --skipLibCheck --target es2024 src/dashboard/assets/live.js

include benches/bench.mk infra/aws.mk tests/soak.mk examples/playground/playground.mk
