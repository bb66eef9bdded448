"""File access, URIs and Arrow helpers that every layer uses."""
