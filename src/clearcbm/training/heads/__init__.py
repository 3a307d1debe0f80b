"""Head trainers."""
