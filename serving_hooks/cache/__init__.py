"""Modules that look rows up by raw id, and hold only those in use."""
