"""Real servers as local processes on loopback, for `make cluster`, the benchmarks and the tests."""
