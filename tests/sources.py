"""Functions made from text, with or without source that `inspect` can find."""

import itertools
import linecache

_numbers = itertools.count()


def run_source(text, namespace, findable=True):
    """Runs the text in the namespace, as a notebook does, or as the plain interpreter does."""
    filename = f"<generated {next(_numbers)}>"
    if findable:
        linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec"), namespace)
    return namespace
