"""Replacing a remote SavedModel, interrupted at each request in turn."""

import contextlib
import itertools

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from tests.storage.test_files import read_folder, write_folder
from tfasr import storage
from tfasr.errors import StorageError

OLD = dict.fromkeys(["saved_model.pb", "variables/data", "stale"], "old")
NEW = dict.fromkeys(["saved_model.pb", "variables/data", "added"], "new")
NEWER = dict.fromkeys(["saved_model.pb", "variables/data"], "newer")


class Store:
    """Files in memory, behind requests that fail on cue. It stands in for any fsspec file system."""

    def __init__(self, url):
        self.url, self.requests = url, 0
        self.failing, self.error, self.arrives = range(0), None, False
        self.memory = MemoryFileSystem(skip_instance_cache=True)
        self.reset({})

    def reset(self, files):
        self.memory.store, self.memory.pseudo_dirs = {}, [""]
        for name, text in files.items():
            self.memory.pipe_file(f"/bucket/model/{name}", text.encode())

    def files(self):
        return {
            name.removeprefix("/bucket/model/"): file.getvalue().decode() for name, file in self.memory.store.items()
        }

    def visible(self):
        """What a loader that knows nothing of tfasr finds."""
        return {name: text for name, text in self.files().items() if ".partial-" not in name}

    def __getattr__(self, name):
        def request(*args, **kwargs):
            self.requests += 1
            if self.requests not in self.failing:
                return getattr(self.memory, name)(*args, **kwargs)
            if self.arrives and self.requests == self.failing[0]:
                with contextlib.suppress(FileNotFoundError):
                    getattr(self.memory, name)(*args, **kwargs)
            raise self.error

        return request

    def interruptions(self, before, files, *, count=10**6, error=PermissionError, arrives=False):
        """Writes `files` over `before`, with `count` requests failing from each in turn. Yields whether it returned.

        With `arrives`, the first of them takes effect, and only its answer is lost.
        """
        for first in itertools.count(1):
            self.reset(before)
            self.requests, self.failing, self.error, self.arrives = 0, range(first, first + count), error, arrives
            returned = False
            with contextlib.suppress(StorageError, KeyboardInterrupt):
                write_folder(self.url, files)
                returned = True
            self.failing = range(0)
            if self.requests < first:
                assert returned and first > 20
                return
            yield returned


@pytest.fixture(params=["s3", "memory"])  # an object store, and one with folders and renames
def store(request, monkeypatch):
    store = Store(f"{request.param}://bucket/model")
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **_: (store, "/" + url.partition("://")[2]))
    return store


@pytest.mark.parametrize("arrives", [False, True])
@pytest.mark.parametrize("before", [OLD, {}])
def test_a_write_that_fails_is_undone(store, before, arrives):
    for returned in store.interruptions(before, NEW, count=1, arrives=arrives):
        assert store.visible() == (NEW if returned else before)


def test_ctrl_c_leaves_a_whole_model_in_place(store):
    for _ in store.interruptions(OLD, NEW, count=1, error=KeyboardInterrupt):
        assert store.visible() in (OLD, NEW)


@pytest.mark.parametrize("arrives", [False, True])
def test_a_kill_leaves_a_whole_model_and_the_next_write_tidies_up(store, arrives):
    for returned in store.interruptions(OLD, NEW, arrives=arrives):
        in_place = "saved_model.pb" in store.visible()
        assert store.visible() in (OLD, NEW) or not in_place
        assert store.visible() == NEW or not returned
        assert read_folder(store.url) == (store.visible() if in_place else OLD)
        assert storage.exists(storage.join(storage.intact(store.url), "saved_model.pb"))
        write_folder(store.url, NEWER)
        assert store.visible() == NEWER
        assert not any(name.startswith((".partial-old", ".partial-new")) for name in store.files())


def test_a_kill_in_the_first_write_leaves_all_or_nothing(store):
    for _ in store.interruptions({}, NEW):
        assert store.visible() == NEW or "saved_model.pb" not in store.visible()
        assert not store.visible() or read_folder(store.url) == NEW


def test_a_second_kill_does_not_lose_the_only_whole_copy(store):
    mixed = {"added": "new", "variables/data": "old"}
    killed = next(store.files() for _ in store.interruptions(OLD, NEW) if store.visible() == mixed)
    for _ in store.interruptions(killed, NEWER):
        assert read_folder(store.url) in (OLD, NEWER)


def test_a_store_that_cannot_copy(store):
    def refuse(*_):
        raise NotImplementedError

    store.cp_file = refuse
    store.reset(OLD)
    write_folder(store.url, NEW)
    assert store.files() == NEW
