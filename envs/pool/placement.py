"""Spreads environments over processes, so that none reaches another's PyBullet simulation.

The rules, which concern only environments that are not Gymnasium's or ours:

1. While this process's default client is taken, an environment that imports PyBullet runs in a worker.
2. Copies that connect to PyBullet share a process only if a trial shows that they pass their client's id. Otherwise
   each has a process of its own.
3. An environment that needs a connection that the script has opened runs in this process, one at a time.

An environment may connect as late as its first reset. It is then made again in its new place, and the requests that
it has had so far are repeated.
"""

import itertools
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from curvrl.envs.making.makers import EnvFactory
from curvrl.envs.pool.client_trial import ShardFactory, imports_pybullet, passes_client_ids
from curvrl.envs.pool.shard import Description, Shard
from curvrl.envs.pool.workers import CannotSend, LocalShard, WorkerShard, call_in_worker, close_all, start_workers
from curvrl.envs.worlds.base import Info
from curvrl.envs.worlds.client_guard import ClientGuard, ClientUse
from curvrl.envs.worlds.clients import NotConnected, SharedClient, is_default_taken
from curvrl.errors import UserError, require

_MAX_EARLY_REQUESTS = 1000  # bounds the memory of a pool that is asked for methods, and never reset
#: The open pool, if any, whose environment uses the script's connection.
_borrowers: "weakref.WeakSet[Pool]" = weakref.WeakSet()


class Pool:
    """The shards of one vector environment. Workers start at once; call `wait_until_made` before anything else.

    Args:
        must_leave: use a worker even for one shard.

    Attributes:
        description: that of the first shard.
        slices: the environments of each shard.
    """

    description: Description
    slices: list[slice]

    def __init__(
        self,
        factory: EnvFactory,
        seeds: list[int],
        workers: int,
        info_keywords: Sequence[str] = (),
        info_keys: Sequence[str] = (),
        must_leave: bool = False,
    ) -> None:
        self._factory = factory
        self._seeds = seeds
        self._workers = workers
        self._make_shard: ShardFactory = partial(
            make_shard, factory, info_keywords=tuple(info_keywords), info_keys=tuple(info_keys)
        )
        self._use: ClientUse = "unchecked" if factory.is_ready_made else "unknown"
        self._shards: list[LocalShard | WorkerShard] = []
        self._is_open = False
        self._is_local = False
        self._default_was_free = False  # whether the default client was free when local environments were made
        self._places: list[tuple[int, int]] = []  # for each environment: its shard, and its index there
        self._early_requests: list[Callable[[], Any]] | None = []  # None after the first reset
        self._start(must_leave or self._must_leave())

    def wait_until_made(self) -> None:
        self._moving_if_needed(lambda: None)

    def send(self, method: str, arguments_for: Callable[[slice], Sequence[Any]]) -> None:
        """Call a `Shard` method in every shard, with the arguments for its slice of the environments."""
        for shard, envs in zip(self._shards, self.slices, strict=True):
            shard.send(method, *arguments_for(envs))

    def receive(self) -> list[Any]:
        return [shard.receive() for shard in self._shards]

    def ask_shards(self, method: str, *arguments: Any) -> list[Any]:
        """Call a `Shard` method in every shard, and return their answers."""
        return self._request(partial(self._ask_shards, method, lambda _: arguments))

    def ask_envs(self, envs: Sequence[int], method: str, *arguments: Any) -> list[Any]:
        """Call a `Shard` method for the given environments, and return their answers in that order."""
        is_reset = method == "call" and arguments[0] == "reset"
        return self._request(partial(self._ask_envs, list(envs), method, *arguments), is_reset)

    def reset(self, seeds: Sequence[int | None], options: Sequence[Info]) -> list[Any]:
        """Reset all environments, and return each shard's observations and infos."""
        return self._request(partial(self._ask_shards, "reset", lambda envs: (seeds[envs], options[envs])), True)

    def close(self) -> None:
        _borrowers.discard(self)
        if self._is_open:
            self._is_open = False
            close_all(self._shards)

    def _ask_shards(self, method: str, arguments_for: Callable[[slice], Sequence[Any]]) -> list[Any]:
        self.send(method, arguments_for)
        return self.receive()

    def _ask_envs(self, envs: Sequence[int], method: str, *arguments: Any) -> list[Any]:
        places = [self._places[env] for env in envs]
        indices_by_shard = {shard: [index for owner, index in places if owner == shard] for shard in dict(places)}
        for shard, indices in indices_by_shard.items():
            self._shards[shard].send(method, indices, *arguments)
        answers = {shard: iter(self._shards[shard].receive()) for shard in indices_by_shard}
        return [next(answers[shard]) for shard, _ in places]

    def _request(self, request: Callable[[], Any], is_reset: bool = False) -> Any:
        """Run a request. Up to the first reset, it may move the environments, and it is kept for a later move."""
        if self._early_requests is None:
            return request()
        if self._default_was_free and is_default_taken():  # since the environments were made in this process
            self._default_was_free = False
            if self._must_leave():
                self._start(must_leave=True)
        answer = self._moving_if_needed(request)
        self._early_requests.append(request)
        if is_reset or len(self._early_requests) > _MAX_EARLY_REQUESTS:
            self._early_requests = None
        return answer

    def _moving_if_needed(self, request: Callable[[], Any]) -> Any:
        while True:
            try:
                if not self._places:
                    self._finish_start()
                answer = request()
            except SharedClient:
                if self._workers == len(self._seeds):
                    raise
                move = self._separate
            except NotConnected:
                if not self._may_borrow():
                    raise
                move = self._borrow
            else:
                self._default_was_free &= not is_default_taken()  # if so, they have taken it themselves
                return answer
            move()  # outside the handlers, whose traceback would keep the old environments alive

    def _start(self, must_leave: bool) -> None:
        """Close the shards, if any, and start new ones."""
        self.close()
        self._places = []
        seeds = iter(self._seeds)
        sizes = [len(self._seeds[worker :: self._workers]) for worker in range(self._workers)]
        shard_factories = [partial(self._make_shard, list(itertools.islice(seeds, size)), self._use) for size in sizes]
        self._is_local = self._workers == 1 and not must_leave
        self._default_was_free = self._is_local and not is_default_taken()
        self._shards = [LocalShard(shard_factories[0])] if self._is_local else list(start_workers(shard_factories))
        self._is_open = True

    def _finish_start(self) -> None:
        """Wait for the new shards, and repeat the requests that the old ones had."""
        descriptions = self.receive()
        self.description = descriptions[0]
        if self.description.is_whole:
            close_all(self._shards[1:])
            del self._shards[1:], descriptions[1:]
        counts = [description.count for description in descriptions]
        self.slices = [slice(end - count, end) for end, count in zip(itertools.accumulate(counts), counts, strict=True)]
        self._places = [(shard, index) for shard, count in enumerate(counts) for index in range(count)]
        for request in self._early_requests or ():
            request()

    def _must_leave(self) -> bool:
        """Rule 1."""
        if self._workers > 1:
            return False
        return must_leave_process(self._factory, may_stay=len(self._seeds) == 1 or self._use == "passes_ids")

    def _separate(self) -> None:
        """Rule 2."""
        self.close()
        trial = partial(passes_client_ids, self._make_shard)
        is_trial_local = self._is_local and not is_default_taken()
        try:
            if self._use == "unknown" and (trial() if is_trial_local else call_in_worker(trial)):
                self._use = "passes_ids"
            else:
                self._use = "unknown"
                self._workers = len(self._seeds)
            self._start(self._must_leave())
        except CannotSend as error:
            raise UserError(
                "The environment uses PyBullet's default client, so each copy needs a process of its own, but it "
                f"cannot be sent to one ({error.__cause__}). Make it from an id or from a factory that can be pickled, "
                "or pass physicsClientId in every call."
            ) from error

    def _may_borrow(self) -> bool:
        is_one_env = len(self._seeds) == 1 and self._factory.kind == "other"
        return is_one_env and not self._is_local and is_default_taken()

    def _borrow(self) -> None:
        """Rule 3."""
        require(
            not _borrowers,
            "Several environments would share one PyBullet simulation, because they use a connection that they did not "
            "open. Call pybullet.connect in the environment's __init__ or reset.",
        )
        self._use = "unchecked"
        self._start(must_leave=False)
        _borrowers.add(self)


def must_leave_process(factory: EnvFactory, may_stay: bool = True) -> bool:
    """Whether the environment imports PyBullet, and this process's default client is taken.

    One that cannot be made in a worker, to find out, is refused unless it `may_stay`.
    """
    if factory.is_ready_made or not factory.runs_user_code or not is_default_taken():
        return False
    try:
        return call_in_worker(partial(imports_pybullet, partial(make_shard, factory)))
    except Exception as error:
        if may_stay:  # a fault of the environment's own will show again in this process
            return False
        if isinstance(error, UserError) and not isinstance(error, CannotSend):
            raise
        raise UserError(
            "PyBullet's default client is connected in this process, and copies of the environment might all use it. "
            f"They cannot be made in a worker ({error.__cause__ or error!r}). Disconnect it first, or make them from "
            "an id or from a factory that can be pickled."
        ) from error


def make_shard(
    factory: EnvFactory,
    seeds: Sequence[int],
    use: ClientUse = "unknown",
    info_keywords: Sequence[str] = (),
    info_keys: Sequence[str] = (),
) -> Shard:
    """Make a shard in this process, with an environment for each seed."""
    guard = ClientGuard(use)
    make_worlds = partial(factory, seeds, guard)
    return Shard(make_worlds, guard, seeds[0], factory.limit, info_keywords, info_keys, factory.action_repeat)
