"""Reading a process's Prometheus metrics."""

from urllib.error import URLError
from urllib.request import ProxyHandler, build_opener


def scrape(port):
    """The page at a loopback port, or an empty text if nothing serves it yet."""
    try:
        with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
            return answer.read().decode()
    except URLError:
        return ""
