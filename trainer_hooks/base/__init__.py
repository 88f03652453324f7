"""What every other folder stands on: parts, the step clock, options, ranks and devices."""
