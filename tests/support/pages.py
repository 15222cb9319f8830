"""Parse an HTML report."""

from html.parser import HTMLParser
from pathlib import Path


class Page(HTMLParser):
    """The elements and texts of a page. Each of ``tables`` maps a row's name to the texts of its other cells."""

    def __init__(self, source):
        super().__init__()
        self.elements = []
        self.texts = []
        self.tables = []
        self._cells = None
        self._is_in_cell = False
        self.feed(source)
        self.text = "".join(self.texts)
        self.images = [attributes for tag, attributes in self.elements if tag == "img"]

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        if tag == "table":
            self.tables.append({})
        elif tag == "tr":
            self._cells = []
        elif tag in ("th", "td"):
            self._cells.append("")
            self._is_in_cell = True
        elif tag == "small" and len(self._cells) == 1:  # the description under a row's name
            self._is_in_cell = False

    def handle_endtag(self, tag):
        if tag in ("th", "td"):
            self._is_in_cell = False
        elif tag == "tr":
            self.tables[-1][self._cells[0]] = self._cells[1:]

    def handle_data(self, data):
        self.texts.append(data)
        if self._is_in_cell:
            self._cells[-1] += data


def read_page(path):
    return Page(Path(path).read_text("utf-8"))
