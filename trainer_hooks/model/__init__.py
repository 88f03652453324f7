"""Finds the tables of a whole model, and gives the model its stream: `attach` and `install`."""
