"""How the application's functions are called, so that they can use the ORM and leave no connection behind."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import cache
from typing import Any

from asgiref.sync import SyncToAsync, ThreadSensitiveContext, sync_to_async
from django.db import close_old_connections, connections

from perdure.django import conf


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(conf.get("THREADS"), "perdure-call")  # each thread may hold a connection


def _as_a_request(call: Callable[[], Any]) -> Any:
    close_old_connections()
    try:
        return call()
    finally:
        close_old_connections()


async def in_a_worker(call: Callable[[], Any], is_async: bool) -> Any:
    if not is_async:
        return await asyncio.get_running_loop().run_in_executor(
            _pool(os.getpid()), copy_context().run, _as_a_request, call
        )
    async with ThreadSensitiveContext():
        try:
            return await call()
        finally:
            # The async ORM has a thread for this call alone, if it was used at all.
            if SyncToAsync.thread_sensitive_context.get() in SyncToAsync.context_to_thread_executor:
                await sync_to_async(connections.close_all)()


async def in_a_test(call: Callable[[], Any], is_async: bool) -> Any:
    """On the test's own thread, and so in its transaction."""
    result = await (call() if is_async else sync_to_async(lambda: [call()])())
    return result if is_async else result[0]
