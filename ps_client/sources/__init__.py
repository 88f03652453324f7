"""One way to read any copy of a model, and one way to load that into a fleet."""
