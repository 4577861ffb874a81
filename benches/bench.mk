.PHONY: bench

bench: peers ## Print the performance table; ROWS="commit bill" runs only those
	$(LOOPBACK) PATH="$(TOWPATH_PEERS)/venv/bin:$(PEERS_PATH)" cargo bench --locked --bench paths -- $(ROWS)
