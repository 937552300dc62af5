"""Reads the tables, captions and embedded files of a page."""

import base64
import html
import re
from html.parser import HTMLParser
from pathlib import Path


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.rows, self.sources, self.in_cell = set(), [], [], False
        self.text = Path(str(file)).read_text()
        self.feed(self.text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]
        if tag == "tr":
            self.rows.append([])
        if tag == "td":
            self.in_cell = True
            self.rows[-1].append("")

    def handle_endtag(self, tag):
        self.in_cell &= tag != "td"

    def handle_data(self, data):
        if self.in_cell:
            self.rows[-1][-1] += data.strip()

    def embedded(self, media_type):
        return [base64.b64decode(url.partition(",")[2]) for url in self.sources if url.startswith(f"data:{media_type}")]

    def words(self, start="", end="<h2>"):
        """The text from the first `start` to the next `end`, without tags or line breaks."""
        part = self.text.partition("<body>")[2]
        part = start + part.partition(start)[2].partition(end)[0] if start else part
        return " ".join(html.unescape(re.sub("<style>.*?</style>|<[^>]*>", " ", part, flags=re.DOTALL)).split())

    def captions(self, heading):
        section = self.text.partition(f"<h2>{heading}</h2>")[2].partition("<h2>")[0]
        return [html.unescape(text) for text in re.findall("<figcaption>(.*?)</", section)]
