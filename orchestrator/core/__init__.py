"""The pure core: commands go in and events come out, with no I/O, clock or randomness."""
