"""Sends a rank's changed rows to the server, and says how far it has come."""
