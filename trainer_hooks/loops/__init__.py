"""What training loops need in order to resume: a place in the data, and steps for a framework."""
