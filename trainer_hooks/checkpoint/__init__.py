"""`restore` and `resume`: from a stored version of a model back into a training job."""
