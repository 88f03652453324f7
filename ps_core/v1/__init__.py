"""Stubs generated from `proto/ps_core/v1` by `make stubs`."""
