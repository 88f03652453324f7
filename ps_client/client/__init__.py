"""`Client`. `reads` has the methods that read tables and rows, and `client` has the rest."""

from ps_client.client.client import Client

__all__ = ["Client"]
