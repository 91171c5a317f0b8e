"""An `s3://` URI that behaves enough like a `Path` for finding the files of a checkpoint."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import PurePosixPath

from ._errors import NotFoundError
from ._native import Runtime, Target

SCHEME = "s3://"


@dataclass
class _Bucket:
    """What the paths of one checkpoint have learned, so that each request is made once."""

    runtime: Runtime
    targets: dict[str, Target] = field(default_factory=dict)
    listings: dict[str, set[str]] = field(default_factory=dict)
    """The rest of each object's URI, for each directory that was listed."""


@dataclass(frozen=True, order=True)
class BucketPath:
    """An object, or a directory: the objects whose URIs start with this one and a slash."""

    uri: str
    _bucket: _Bucket = field(compare=False, repr=False)

    @classmethod
    def parse(cls, runtime: Runtime, uri: str) -> BucketPath:
        path = cls(SCHEME + uri[len(SCHEME) :].removesuffix("/"), _Bucket(runtime))
        if uri.endswith("/"):
            path._listing()
        return path

    def __str__(self) -> str:
        return self.uri

    def __truediv__(self, name: str) -> BucketPath:
        return BucketPath(f"{self.uri}/{PurePosixPath(name)}", self._bucket)

    @property
    def parent(self) -> BucketPath:
        return BucketPath(self.uri.rpartition("/")[0], self._bucket)

    @property
    def name(self) -> str:
        return self.uri.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    def open(self) -> Target:
        if self.uri not in self._bucket.targets:
            self._bucket.targets[self.uri] = self._bucket.runtime.open(self.uri)
        return self._bucket.targets[self.uri]

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_file(self) -> bool:
        if "/" not in self.uri[len(SCHEME) :]:
            return False
        if (siblings := self._bucket.listings.get(self.parent.uri)) is not None:
            return self.name in siblings
        try:
            # Some servers answer for a directory as they would for an empty object.
            return self.open().size() > 0 or not self._listing()
        except NotFoundError:
            return False

    def is_dir(self) -> bool:
        # Try the object first, because reading one needs no permission to list its bucket.
        return (self.uri in self._bucket.listings or not self.is_file()) and bool(self._listing())

    def file_names(self) -> list[str]:
        return [name for name in self._listing() if "/" not in name]

    def _listing(self) -> set[str]:
        if self.uri not in self._bucket.listings:
            prefix = f"{self.uri}/"
            uris = self._bucket.runtime.list(prefix)
            self._bucket.listings[self.uri] = {uri.removeprefix(prefix) for uri in uris}
        return self._bucket.listings[self.uri]
