"""What a local folder, S3 and Google Cloud Storage must all do. test_object_storage.py has whole runs."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import pytest

import longrein as api
from commands import FIXTURES, free_port, wait_for
from longrein_base.errors import InputError
from longrein_base.storage import Location, MissingFileError, concurrently
from longrein_cluster.doctor import check_storage
from longrein_experiments.runs import lock
from longrein_experiments.runs.lock import LOCK_FILE, is_locked, locked
from longrein_experiments.runs.sources import load_source

pytestmark = pytest.mark.slow


@contextmanager
def again_and_again(work):
    over = threading.Event()

    def repeat():
        while not over.is_set():
            work()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
        assert thread.is_alive()
    finally:
        over.set()
        thread.join()


@pytest.mark.parametrize("content", [b"", b"123", bytes(range(256)) * 4096, bytes(range(251)) * 50_000], ids=len)
def test_a_file_gives_back_what_was_written(root, content):
    file = root / "a b" / "x+%41.gz"
    file.write_bytes(content[:2])
    file.append_bytes(content[2:])
    assert file.read_bytes() == file.read_bytes(limit=len(content)) == content
    assert (file.read_start(2), file.stat()[0], file.is_file(), file.is_dir()) == (
        content[:2],
        len(content),
        True,
        False,
    )
    assert (file.parent.children(), Location.parse(str(file))) == ([file], file)
    with pytest.raises(InputError, match="larger than the limit"):
        file.read_bytes(limit=len(content) - 1)


def test_folders_need_no_marker_and_go_with_all_that_they_hold(root, tmp_path):
    folder = root / "run"
    assert (folder.exists(), folder.children()) == (False, [])
    for name in ("run/a/b/c", "run/a/d", "run/e", "run.txt", "runs/f"):
        (root / name).write_bytes(name.encode())
    assert folder.children() == [folder / "a", folder / "e"]
    assert [(child.is_dir(), child.is_file()) for child in folder.children()] == [(True, False), (False, True)]
    assert (folder.download(tmp_path / "copy") / "a/b/c").read_text() == "run/a/b/c"
    for _ in range(2):
        folder.remove()
    assert [child.name for child in root.children()] == ["run.txt", "runs"]
    for read in (Location.read_bytes, Location.stat):
        with pytest.raises(MissingFileError):
            read(folder / "e")


def test_a_listing_goes_past_a_thousand_entries(root):
    names = [f"{index:04}" for index in range(1010)]
    concurrently(lambda name: (root / "many" / name / "file").write_bytes(b""), names)
    assert [child.name for child in (root / "many").children()] == names


def test_a_file_that_is_being_replaced_reads_as_the_old_or_the_new(root):
    file, versions = root / "record", [b"a" * 10, b"b" * 3000, b"c" * 1_500_000]
    file.write_bytes(versions[0])
    seen = set()
    with again_and_again(lambda: [file.write_bytes(version) for version in versions]):
        for _ in range(60):
            seen.add(file.read_bytes(limit=2**22))
        wait_for(lambda: seen.add(file.read_bytes()) or len(seen) > 1)
    assert seen <= set(versions)


def test_an_outage_is_waited_out(bucket, server):
    file, other = bucket / "folder/old", bucket / "new"
    file.write_bytes(b"old")
    calls = [file.parent.children, lambda: other.write_bytes(b"new"), *[file.read_bytes] * 32]
    with ThreadPoolExecutor(len(calls)) as pool, server.link.cut():
        results = [pool.submit(call) for call in calls]
        time.sleep(5)
        assert not any(result.done() for result in results)
        server.link.is_up = True
        assert [result.result() for result in results] == [[file], None, *[b"old"] * 32]
    assert other.read_bytes() == b"new"


def test_one_driver_holds_a_run_at_a_time(root, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.05)
    with locked(root / "run") as hold:
        assert all(is_locked(root / "run") for _ in range(20))
        with pytest.raises(InputError, match="Another process"), locked(root / "run"):
            pass
        assert hold.confirm()
    assert not is_locked(root / "run")


def test_a_lease_that_is_not_renewed_lapses(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.5)
    theirs = {"owner": "other", "host": "elsewhere", "pid": 1, "renewed": time.time()}
    (bucket / LOCK_FILE).write_bytes(json.dumps(theirs).encode())
    with locked(bucket):
        assert time.time() > theirs["renewed"] + 1.5


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_lease_of_each_version_holds_the_run_and_a_newer_one_is_never_taken_over(bucket):
    for name in ("released.json", "versioned.json"):
        lease = json.loads((FIXTURES / "lease-v1" / name).read_text()) | {"renewed": time.time()}
        (bucket / LOCK_FILE).write_bytes(json.dumps(lease).encode())
        assert is_locked(bucket)
    (bucket / LOCK_FILE).write_bytes(b'{"format_version": 2}')
    with pytest.raises(InputError, match="newer Longrein"), locked(bucket):
        pass


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_a_policy_in_a_bucket_named_checkpoints_is_read_without_asking_for_any_other(bucket, server, monkeypatch):
    server.request("PUT", "/checkpoints")
    file = Location.parse("s3://checkpoints/walk/policy.safetensors")
    api.export(FIXTURES / "run-v1", file)
    paths = []
    monkeypatch.setattr(server.link, "watch", lambda _, request: paths.append(request.split()[1]))
    assert not load_source(file).from_run
    assert [path for path in paths if not path.startswith("/checkpoints")] == []


def test_a_driver_that_slept_through_a_takeover_learns_of_it_before_it_writes(bucket, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 1000)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 0.1)
    with locked(bucket) as sleeper:
        assert sleeper.confirm()
        with locked(bucket):
            pass
        assert (sleeper.confirm(), sleeper.is_lost) == (False, True)


def test_a_driver_whose_renewal_arrives_after_the_lease_has_lapsed_gives_up(bucket, server, monkeypatch):
    monkeypatch.setattr(lock, "_RENEWAL_SECONDS", 0.05)
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1)
    with locked(bucket) as hold:
        monkeypatch.setattr(server.link, "watch", lambda _, request: request.startswith("P") and time.sleep(1.2))
        wait_for(lambda: hold.is_lost, 20)


def test_a_missing_bucket_is_named_before_any_work_and_by_doctor(bucket):
    missing = replace(bucket, path=f"{bucket.path}-typo")
    with pytest.raises(InputError, match="no such bucket"):
        api.train({"env": "Pendulum-v1"}, missing / "run")
    with ExitStack() as stack:
        good, bad = (check_storage(location, stack)[0] for location in (bucket, missing))
    assert (good.state, bad.state, bucket.children()) == ("ok", "failed", [])
    assert "no such bucket" in bad.detail


@pytest.mark.parametrize("server", ["s3"], indirect=True)
def test_wrong_credentials_are_named_before_any_work(bucket, server):
    server.request("POST", "/moto-api/reset-auth", "0")  # The number of requests before it checks the keys.
    try:
        with pytest.raises(InputError, match=r"access was denied\. Check AWS_ACCESS_KEY_ID"):
            api.train({"env": "Pendulum-v1"}, bucket / "run")
    finally:
        server.request("POST", "/moto-api/reset-auth", "inf")


def test_a_bucket_is_read_as_it_is_written_whatever_proxy_the_environment_names(bucket, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    (bucket / "file").write_bytes(b"content")
    assert (bucket / "file").read_bytes() == b"content"
