"""The HTML page that `ps-inspect report` writes."""
