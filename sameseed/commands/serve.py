"""`sameseed serve`."""

import json
import shlex
import time
from contextlib import suppress

from sameseed.commands.flags import with_settings
from sameseed.commands.terminal import interrupt_on_signals, log_in_json, say, say_in_json
from sameseed.core.settings import Settings
from sameseed.core.settings.catalog import CATALOG
from sameseed.core.settings.configuration import refuse_given

APPLICATION = "sameseed"


@with_settings(CATALOG, model_argument=True)
def serve(settings: Settings) -> None:
    """Serve a model over HTTP until interrupted."""
    interrupt_on_signals()
    with suppress(KeyboardInterrupt):
        _serve(settings)


def _serve(settings: Settings) -> None:
    from sameseed.core.served_adapters import with_adapters
    from sameseed.deployments.cluster import connected
    from sameseed.deployments.preflight import check_admin, check_model, check_ports

    started = time.monotonic()
    if settings.ray_address is None:
        refuse_given(settings, ["max_surge_percent"], "without ray_address: a private cluster has no updates")
    report = say
    if settings.log_format == "json":
        report = say_in_json
        log_in_json()
    settings = check_admin(settings)
    check_ports(settings)
    report(f"Fetching {settings.model}")
    checkpoint = check_model(settings, weights=settings.ray_address is None)
    resolved, adapters = with_adapters(settings, checkpoint)
    report("Joining the Ray cluster" if settings.ray_address else "Starting Ray")
    with connected(settings):
        # Imported late: Ray reads its environment variables on import, and `connected` sets them.
        from sameseed.deployments.app import http_application
        from sameseed.deployments.cluster.launch import report_health, running, serving_http
        from sameseed.deployments.launches import begin

        application = http_application(resolved, checkpoint, begin(adapters))
        del adapters  # the cluster has them now
        with serving_http(settings), running(application, APPLICATION, resolved, report=report):
            report(f"Ready in {time.monotonic() - started:.0f} s")
            if report is say:
                print(_greeting(settings), flush=True)
            else:
                report(_greeting(settings))
            report_health(APPLICATION, report)


def _greeting(settings: Settings) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{settings.port}" if ":" in host else f"http://{host}:{settings.port}"
    key = ' -H "Authorization: Bearer $API_KEY"' if settings.api_key else ""
    body = json.dumps({"prompt": "Once upon a time", "max_tokens": 32, "seed": 7})
    curl = f"curl {shlex.quote(url + '/v1/completions')}{key} -d {shlex.quote(body)}"
    return f"\nServing {settings.model} at {url}\nOpen it in a browser to chat, or try:\n\n  {curl}\n"
