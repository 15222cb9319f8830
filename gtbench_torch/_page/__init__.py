"""The HTML page of reports, and the tables and notes that it shares with the command line."""

from .page import write_html

__all__ = ["write_html"]
