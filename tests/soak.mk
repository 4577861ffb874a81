# Every crash case, then SOAK_SEEDS simulations, on all cores. See docs/internals/reliability.md.
SOAK_SEEDS ?= 10000
SOAK_FIRST_SEED ?= 0
SOAK_CRASHES ?= all
SOAK_THREADS ?= $(shell getconf _NPROCESSORS_ONLN)

.PHONY: soak soak-crashes soak-seeds
soak: soak-crashes soak-seeds

soak-crashes:
	TOWPATH_THREADS=$(SOAK_THREADS) TOWPATH_CRASHES=$(SOAK_CRASHES) \
		cargo test --locked --test integration crash:: -- --nocapture

soak-seeds:
	TOWPATH_THREADS=$(SOAK_THREADS) TOWPATH_SEEDS=$(SOAK_SEEDS) TOWPATH_FIRST_SEED=$(SOAK_FIRST_SEED) \
		cargo test --locked --test integration simulation::invariants_hold -- --nocapture
