"""Files, processes, errors and the other plumbing."""
