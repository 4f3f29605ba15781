"""Plumbing: everything that is neither a paper, a reader nor a score."""
