"""Runs a function in a fresh process with limited memory and CPU time, so that a runaway fails only its own test."""

import multiprocessing
import resource
from concurrent.futures import ProcessPoolExecutor

import psutil

_CPU_SECONDS = 40  # far beyond what any of them needs


def _limited(function, arguments, megabytes):
    memory = psutil.Process().memory_info().data + megabytes * 10**6
    resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    return function(*arguments)


def capped(function, *arguments, megabytes):
    """The process may grow by that much. The function's result is returned, or its error raised."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_limited, function, arguments, megabytes).result()
