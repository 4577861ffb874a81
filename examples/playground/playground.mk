.PHONY: playground

playground: ## Keep the sample pipeline running with its dashboard; SERVICES=200 adds 200 services
	cargo build --locked --bin towpath --example playground
	cargo run --locked --quiet --example playground -- "$${CARGO_TARGET_DIR:-target}/debug/towpath" $(SERVICES)
