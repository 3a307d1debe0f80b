"""The papers' experiments. Each study's module defines a `STUDY`, which `runner` executes."""
