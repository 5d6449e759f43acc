"""Making a fork of a run, and training it up to the step where it begins."""
