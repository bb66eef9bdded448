"""An expiring lock on a directory of an object store.

Each job writes its lease and then lists the others, so if two jobs start together at least one sees the other.
Ages come from the store's clock, never from the local one.

A lease is two objects: a heartbeat, which is rewritten, and a token, which is written once. A job that finds the lease
expired deletes both, so a late heartbeat cannot restore it.
"""

import threading
import time
import uuid
from contextlib import suppress

from netjoin.common import files
from netjoin.common.uris import join_path
from netjoin.errors import OutputError

LEASE_PREFIX = "lease-"
RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0  # several renewals may fail before a lease expires
_POLLS_PER_RENEWAL = 5
_TIMESTAMP_RESOLUTION_SECONDS = 1  # of object stores
_TOKEN_SUFFIX = "_token"


class Lease:
    """One job's lease on `directory`, which a background thread renews."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._name = LEASE_PREFIX + uuid.uuid4().hex
        self._heartbeat_path = join_path(directory, self._name)
        self._token_path = join_path(directory, self._name + _TOKEN_SUFFIX)
        self._released = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_periodically, daemon=True)

    def acquire(self) -> bool:
        """Return True once all other leases have expired, or False as soon as one is renewed."""
        files.write_bytes(self._token_path, b"")
        initial_leases = other_leases = self._poll_other_leases()
        deadline = time.monotonic() + EXPIRY_SECONDS + RENEW_SECONDS + _TIMESTAMP_RESOLUTION_SECONDS
        while other_leases:
            if not other_leases.items() <= initial_leases.items() or time.monotonic() > deadline:
                return False
            time.sleep(RENEW_SECONDS / _POLLS_PER_RENEWAL)
            other_leases = self._poll_other_leases()
        self._renewal_thread.start()
        return self.is_held()

    def is_held(self) -> bool:
        """Return False once another job has found this lease expired, and deleted it."""
        return files.exists(self._token_path)

    def release(self) -> None:
        self._released.set()
        if self._renewal_thread.is_alive():
            self._renewal_thread.join()
        with suppress(OutputError):  # the lease then expires
            self._delete_lease(self._name)

    def _delete_lease(self, name: str) -> None:
        files.delete_file(join_path(self._directory, name + _TOKEN_SUFFIX))
        files.delete_file(join_path(self._directory, name))

    def _poll_other_leases(self) -> dict[str, int]:
        """Write a heartbeat, delete expired leases, and return the renewal time of each other one in nanoseconds."""
        files.write_bytes(self._heartbeat_path, b"")
        renewal_times: dict[str, int] = {}
        for name, entry in files.list_directory(self._directory).items():
            if name.startswith(LEASE_PREFIX):
                lease_name = name.removesuffix(_TOKEN_SUFFIX)
                renewal_times[lease_name] = max(renewal_times.get(lease_name, 0), entry.mtime_ns or 0)
        now = renewal_times.pop(self._name, 0)
        for name, renewal_time in list(renewal_times.items()):
            if now - renewal_time > EXPIRY_SECONDS * 1e9:
                self._delete_lease(name)
                del renewal_times[name]
        return renewal_times

    def _renew_periodically(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with suppress(OutputError):  # it is retried several times before the lease expires
                if self.is_held():
                    files.write_bytes(self._heartbeat_path, b"")
