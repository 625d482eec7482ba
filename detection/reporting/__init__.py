"""Rendering: text for the terminal, tables, charts, HTML reports and trackers."""
