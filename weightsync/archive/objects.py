"""An archive's objects, in S3, Google Cloud Storage, Azure or a folder. The only module that calls obstore."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import unquote

from weightsync.archive.settings import check_slashes
from weightsync.errors import ArchiveError

T = TypeVar("T")
Buffer = bytes | bytearray | memoryview

PART_BYTES = 8 << 20
"""Of a multipart upload. S3 takes 10,000 parts, so `put` needs a size for an object of more than 78 GiB."""
_PARTS_IN_FLIGHT = 4

_CREDENTIALS = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION, and AWS_ENDPOINT_URL outside AWS",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME, and AZURE_STORAGE_ACCOUNT_KEY or AZURE_STORAGE_SAS_KEY",
}
_ENDPOINTS = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL",),
    "az": ("AZURE_STORAGE_ENDPOINT", "AZURE_ENDPOINT"),
}
_ACCOUNTS = {"az": ("AZURE_STORAGE_ACCOUNT_NAME",)}
_HEADERS = {"s3": ("AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN", "AWS_REGION", "AWS_DEFAULT_REGION")}
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE|SERVICE_ACCOUNT).*(KEY|SECRET|TOKEN|SAS|PASSWORD)(?!.*(FILE|PATH))")


class Missing(ArchiveError):
    """The store answered that it has no such object."""


class Exists(ArchiveError):
    """An object that was to be created is there already."""


class _BadVariable(Exception):
    pass


@dataclass(frozen=True, slots=True)
class Listed:
    key: str
    nbytes: int
    modified_s: float
    """Since the epoch, by the store's clock."""


def locate(where: str | os.PathLike[str]) -> str:
    """The one spelling of an archive's address: a URL without a final slash, or an absolute path."""
    text = os.fspath(where)
    scheme, is_url, rest = text.partition("://")
    if not is_url:
        if not text:
            raise ArchiveError("an archive's address is empty; give s3://…, gs://…, az://…, file://… or a folder")
        check_slashes(text, ArchiveError)
        return str(Path(text).expanduser().resolve())
    # These messages do not repeat the address, which may hold a secret.
    scheme = scheme.lower()
    if scheme == "file":
        if not rest.startswith(("/", "localhost/")):
            raise ArchiveError("a file:// address needs an absolute path, so three slashes: file:///data/archive")
        return str(Path(unquote(rest.removeprefix("localhost"))).resolve())
    if scheme not in _CREDENTIALS:
        raise ArchiveError("an archive's address starts with s3://, gs://, az:// or file://, or is a folder's path")
    if re.search(r"[@?#]", rest):
        raise ArchiveError(f"an archive's address takes no password, signature or query; set {_CREDENTIALS[scheme]}")
    if not re.fullmatch(r"[\w.-]+(/[^/]+)*/*", rest) or {".", ".."} & set(rest.split("/")):
        raise ArchiveError(f"an archive's address has the form {scheme}://bucket/folder")
    return f"{scheme}://{rest.rstrip('/')}"


class Objects:
    """The objects under one address. Keys are relative, with slashes. Any thread may call. The first call opens it.

    A call is tried again for up to `patience_s`, and a connection may be silent for as long. A transfer that makes
    progress may take ten minutes.
    """

    def __init__(self, where: str | os.PathLike[str], *, patience_s: float = 30.0) -> None:
        self.url = locate(where)
        """Safe to print."""
        self.is_local = self.url.startswith("/")
        self._scheme = "file" if self.is_local else self.url.partition(":")[0]
        places = (*_ENDPOINTS.get(self._scheme, ()), *_ACCOUNTS.get(self._scheme, ()))
        self.identity = (self.url, *filter(None, map(os.environ.get, places)))
        """Tells it from an archive of that name on another server. Not safe to print."""
        self._patience_s = patience_s
        self._remote: Any = None

    def get(self, key: str) -> bytes:
        return self._call("read", key, lambda store: bytes(store.get(key).bytes()))

    def get_range(self, key: str, start: int, stop: int) -> memoryview:
        """Exactly those bytes. An object that ends sooner is an error."""
        if start == stop:
            return memoryview(b"")
        data = self._call("read", key, lambda store: memoryview(store.get_range(key, start=start, end=stop)))
        if len(data) != stop - start:
            raise ArchiveError(
                f"{self.url}/{key} is truncated: it ends at byte {start + len(data)}, before byte {stop}; "
                "use another version, or write this one again"
            )
        return data

    def list(self, folder: str = "") -> Sequence[Listed]:
        """Every object under a folder, at any depth, by key. A folder that does not exist is empty."""
        try:
            found = self._call("list", folder, lambda store: store.list(folder.strip("/") or None).collect())
        except Missing:
            return []
        entries = (Listed(each["path"], each["size"], each["last_modified"].timestamp()) for each in found)
        return sorted(entries, key=lambda entry: entry.key)

    def put(self, key: str, data: Buffer | Iterable[Buffer], *, nbytes: int = 0) -> None:
        """Writes an object, whole or not at all.

        An iterable is uploaded in parts, in bounded memory, and `nbytes` is then about its size. Its buffers must not
        change once yielded. What it raises is raised here.
        """
        raised: list[BaseException] = []

        def watched(buffers: Iterable[Buffer]) -> Iterable[Buffer]:
            try:
                yield from buffers
            except GeneratorExit:
                raise
            except BaseException as error:
                raised.append(error)
                raise

        body = data if isinstance(data, Buffer) else watched(data)
        options = {"chunk_size": max(PART_BYTES, nbytes // 9000), "max_concurrency": _PARTS_IN_FLIGHT}
        try:
            self._call("write", key, lambda store: store.put(key, body, **options))
        except ArchiveError:
            if not raised:
                raise
        if raised:
            raise raised[0]

    def create(self, key: str, data: Buffer) -> None:
        """Writes a small object, or raises `Exists`. So does a retry whose first attempt arrived."""
        self._call("write", key, lambda store: store.put(key, data, mode="create"))

    def delete(self, keys: Iterable[str]) -> None:
        """Objects that are gone already are no error."""
        for key in keys:
            try:
                self._call("delete", key, lambda store, key=key: store.delete(key))  # type: ignore[misc]
            except Missing:
                continue

    def _call(self, verb: str, key: str, action: Callable[[Any], T]) -> T:
        try:
            return action(self._open(make=verb == "write"))
        except BaseException as error:
            if not isinstance(error, Exception) and type(error).__name__ != "PanicException":  # It cannot be imported.
                raise
            failure = self._explain(verb, key, error)
        raise failure  # Outside the handler, so that the original, with its secrets, is not even its context.

    def _open(self, *, make: bool) -> Any:
        from obstore.store import LocalStore, from_url

        if self.is_local:  # Opened anew each time, since the folder may come and go.
            if make:
                Path(self.url).mkdir(parents=True, exist_ok=True)
            Path(self.url).stat()
            return LocalStore(self.url, automatic_cleanup=True)
        if self._remote is None:
            _check_variables(self._scheme)
            patience = timedelta(seconds=self._patience_s)
            client: Any = {
                "connect_timeout": min(patience, timedelta(seconds=5)),
                "read_timeout": patience,
                "timeout": timedelta(minutes=10),
            }
            if any(os.environ.get(name, "").startswith("http://") for name in _ENDPOINTS[self._scheme]):
                client["allow_http"] = True
            backoff = {"init_backoff": timedelta(milliseconds=50), "max_backoff": patience / 6, "base": 2}
            retries: Any = {"backoff": backoff, "max_retries": 20, "retry_timeout": patience}
            self._remote = from_url(self.url, client_options=client, retry_config=retries)
        return self._remote

    def _explain(self, verb: str, key: str, error: BaseException) -> ArchiveError:
        from obstore import exceptions

        text = str(error)
        what = f"cannot {verb} {self.url}/{key}".rstrip("/")
        if isinstance(error, _BadVariable):
            return ArchiveError(f"{what}: {error}")
        if "NoSuchBucket" in text or "ContainerNotFound" in text:
            return ArchiveError(f"{what}: the bucket does not exist; create it, or correct the address")
        if isinstance(error, FileNotFoundError):
            return Missing(f"{what}: there is no such object; check the address, and that the version is still kept")
        if isinstance(error, exceptions.AlreadyExistsError):
            return Exists(f"{what}: it exists already; give each trainer an archive of its own")
        if re.search(r"\b416\b|StartTooLarge", text):
            return ArchiveError(f"{what}: it is truncated; use another version, or write this one again")
        if self.is_local:
            remedy = "check that it is a folder, its permissions, and the disk's free space"
        elif isinstance(error, exceptions.PermissionDeniedError | exceptions.UnauthenticatedError) or re.search(
            r"\b40[13] [A-Z]", text
        ):
            remedy = f"access was refused: check the bucket's permissions, and {_CREDENTIALS[self._scheme]}"
        else:
            remedy = f"check that the store can be reached, and {_CREDENTIALS[self._scheme]}"
        return ArchiveError(f"{what}: {_scrub(text)}; {remedy}")


def _check_variables(scheme: str) -> None:
    """With these mistakes obstore panics at every request, and prints that."""
    for name in _ENDPOINTS[scheme]:
        if (value := os.environ.get(name)) and not re.fullmatch(r"https?://\S+", value, re.I):
            raise _BadVariable(f"{name} is no URL; start it with https:// or http://, and leave out any spaces")
    for name in _HEADERS.get(scheme, ()):
        if not os.environ.get(name, "").isprintable():
            raise _BadVariable(f"{name} has a line break or another control character; remove that")


def _scrub(text: str) -> str:
    """The gist of one of obstore's messages, which quote URLs, configuration and whatever the server answered."""
    causes = re.findall(r"Connection refused|TimedOut|dns error|No space left on device", text)
    text = text.partition("\n\nDebug source")[0]
    secrets = [value for name, value in os.environ.items() if _SECRET_VARIABLE.match(name) and len(value) > 3]
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "…")
    # S3 answers a bad signature with the key's id, the session's token and the signature. Only its code is kept.
    code = re.search(r"<Code>([\w.]+)</Code>", text)
    text = re.split(r"<\?xml|<Error|<html|<!DOCTYPE|\{", text)[0] + (code[1] if code else "")
    text = re.sub(r"://\S*@", "://", text)
    text = re.sub(r"\?\S+", "", text)
    text = " ".join(text.split()).rstrip(": ")[:400]
    return f"{text} ({causes[0]})" if causes and causes[0] not in text else text
