"""Clusters of several nodes on one machine, for the tests and the fault runs."""
