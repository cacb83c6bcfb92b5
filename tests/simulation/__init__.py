"""A deterministic simulator over the production core and runtime. See docs/simulator.md."""
