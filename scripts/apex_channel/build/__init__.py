"""Makes, audits and stores the artifacts: conda packages and wheels."""
