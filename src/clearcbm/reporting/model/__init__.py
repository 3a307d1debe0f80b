"""A fitted model as text: its overview, and its rules, checklist or grade scale."""
