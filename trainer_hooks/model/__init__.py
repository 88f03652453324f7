"""What users do to a whole model: attach, install, restore and resume."""
