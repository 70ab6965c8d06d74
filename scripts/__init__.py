"""Benchmarks and checks that are run by hand, and the parts of them that tests share."""
