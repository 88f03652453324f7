"""The process: its command line, its settings, and its life from binding to draining."""
