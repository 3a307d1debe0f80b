"""Stacks, which are volumes and clips: reading them, and converting each to the 2-D instances of a backbone's input."""
