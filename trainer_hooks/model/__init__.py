"""Finds a model's tables and the job's state around them, and gives the model its stream."""
