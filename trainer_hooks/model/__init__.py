"""What users do to a whole model: attach, install and restore."""
