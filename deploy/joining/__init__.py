"""Engines that join a live run, and leave it."""
