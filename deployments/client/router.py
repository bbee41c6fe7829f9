"""A Serve router that lets each call choose its own replica."""

from typing import Any

from ray.serve.request_router import RequestRouter


class CallerChoosesRouter(RequestRouter):
    """The first argument of every call is an `Attempt`.

    Only the caller knows which replicas have gone silent or have refused it. Serve's own router would send a
    resumed reply straight back to a frozen replica.

    Serve sends this class's code to running callers, which in a rolling update may be of an older release.
    So it imports nothing of ours, and `choose` and `on_accepted` must keep their names.
    """

    async def choose_replicas(
        self, candidate_replicas: list[Any], pending_request: Any = None
    ) -> list[list[Any]]:
        replicas = {replica.replica_id.unique_id: replica for replica in candidate_replicas}
        pending_request.routing_context.should_backoff = True  # else Serve asks again without a pause
        return [[replicas[pending_request.args[0].choose(list(replicas))]]]

    def on_request_routed(self, pending_request: Any, replica_id: Any, result: Any) -> None:
        pending_request.args[0].on_accepted(result)
