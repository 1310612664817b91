"""Installs artifacts somewhere clean, tests them, and records what has passed."""
