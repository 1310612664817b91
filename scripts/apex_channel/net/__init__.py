"""Mirrors, credentials, and the programs that fetch from them."""
