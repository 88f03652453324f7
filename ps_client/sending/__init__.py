"""What is behind a `Writer`. A change waits in a backlog, joins a round, and leaves by a link."""
