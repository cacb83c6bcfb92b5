"""The shell around the core: it commits decisions, then acts on them."""
