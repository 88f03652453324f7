"""Learns which rows a step changed, with one file for each kind of table."""
