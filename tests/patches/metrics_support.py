"""A real HTTP server on loopback for an engine's own /metrics route."""

import contextlib
import socket
import threading
import urllib.request

import uvicorn
from prometheus_client.parser import text_string_to_metric_families


@contextlib.contextmanager
def scraping(app):
    """Yields a function that gets each sample's value, by its name and its labels' sorted values."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/metrics"

        def scrape():
            with direct.open(url, timeout=60) as reply:
                families = text_string_to_metric_families(reply.read().decode())
            return {
                (each.name, *(f"{key}={value}" for key, value in sorted(each.labels.items()))): each.value
                for family in families
                for each in family.samples
            }

        try:
            yield scrape
        finally:
            server.should_exit = True
            thread.join()
