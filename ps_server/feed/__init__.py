"""Subscriptions: one tailer of the log, and for each subscriber the copies woven into it."""
