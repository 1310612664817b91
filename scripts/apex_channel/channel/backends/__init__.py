"""Where a channel lives: a folder, a bucket or a hosted server."""
