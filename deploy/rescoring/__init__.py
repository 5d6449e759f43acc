"""Running a new reward over recorded rollouts."""
