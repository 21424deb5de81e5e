"""Reading a report back."""

from html.parser import HTMLParser
from xml.etree.ElementTree import TreeBuilder

VOID = {"meta", "img", "wbr"}


class _Parser(HTMLParser):
    def __init__(self):
        super().__init__()
        self.tree = TreeBuilder()

    def handle_starttag(self, tag, attrs):
        self.tree.start(tag, dict(attrs))
        if tag in VOID:
            self.tree.end(tag)

    def handle_endtag(self, tag):
        self.tree.end(tag)

    def handle_data(self, data):
        self.tree.data(data)


def parse(html):
    parser = _Parser()
    parser.feed(html)
    return parser.tree.close()


def read(path):
    return parse(path.read_text(encoding="utf-8"))


def text(element):
    return " ".join("".join(element.itertext()).split())


def texts(element, tag):
    return [text(found) for found in element.iter(tag)]


def sections(page):
    return {section.get("id"): section for section in page.iter("section")}


def tables(element):
    return [[[text(cell) for cell in row] for row in t.iter("tr")] for t in element.iter("table")]
