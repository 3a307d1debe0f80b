"""Backbone fine-tuning."""
