"""What is behind a `Writer`. A change waits in an outbox, joins a round, and leaves by a link."""
