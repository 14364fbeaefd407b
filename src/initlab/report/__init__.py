"""Render an analysis as text, tables, figures and files."""
