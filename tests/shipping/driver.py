"""Uses a running application's engines from a job's driver, and prints how some requests end."""

import asyncio
import sys

from ray import serve

from sameseed.core.checkpoint import open_checkpoint
from sameseed.core.errors import RequestError
from sameseed.core.messages import Request
from sameseed.core.settings.configuration import make_settings
from sameseed.deployments.client.cluster_backend import ClusterBackend
from sameseed.deployments.cluster import connected


async def outcome(application, model, salt=None, copies=1, **settings):
    handles = [serve.get_deployment_handle(name, application) for name in ("EngineReplica", "BiasCache")]
    settings = {"model": model, "revision": open_checkpoint(model).revision} | settings
    backend = ClusterBackend(make_settings(**settings), *handles)

    async def tokens(count):
        request = Request(id="same", prompt=(5,), seed=1, max_tokens=count, ignore_eos=True, cache_salt=salt)
        try:
            generation = await backend.generate([request], request_id="same", stream=False, interval=None)
        except RequestError as error:
            return error.code
        try:
            return sum([len(output.tokens) async for batch in generation for output in batch])
        except RequestError as error:
            return error.code
        finally:
            await generation.aclose()

    return await asyncio.gather(*(tokens(20 + index) for index in range(copies)))


async def main(application, model, slow, held):
    print(*await outcome(application, model, slow, copies=2))
    print(*await outcome(application, model, held, request_timeout=1))
    print(*await outcome(application, model, revision="older"))
    # Wait until the engines have scaled to zero.
    while serve.status().applications[application].deployments["EngineReplica"].replica_states:  # noqa: ASYNC110
        await asyncio.sleep(0.2)
    print(*await outcome(application, model, copies=3, replica_timeout=0.2, max_slots=1, max_queue=1))


if __name__ == "__main__":
    address, *arguments = sys.argv[1:]
    with connected(make_settings(ray_address=address)):
        asyncio.run(main(*arguments))
