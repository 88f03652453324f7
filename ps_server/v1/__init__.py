"""Stubs generated from `proto/ps_server/v1` by `make stubs`."""
