"""`python -m clearcbm`, which is also how torchrun starts it."""

from clearcbm.cli.main import run_console_script

run_console_script()
