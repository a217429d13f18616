"""Fetches the files of a Hugging Face repository that the user names as hf://ORG/NAME[@REVISION][/FILE]."""

import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeGuard, TypeVar
from urllib.parse import unquote

from google.protobuf.message import DecodeError

from halfstep import progress
from halfstep.errors import HalfstepError, ModelError, UsageError, how_to_install
from halfstep.ir.onnx import wire
from halfstep.ir.onnx.mapped import leaving_weights_in_files
from halfstep.ir.onnx.stored import external_files
from halfstep.overwrites import FilePath

_Model = TypeVar("_Model")

_REVISION = r"refs/(?:pr|convert)/[^/]+|[^/]+"
_NAME = re.compile(
    rf"hf:/+(?P<repository>[\w.-]+/[\w.-]+)(?:@(?P<revision>{_REVISION}))?"
    rf"(?:/(?P<file>[^@]*)(?:@(?P<last>{_REVISION}))?)?",
    re.ASCII,
)
_PLAIN_MODELS = ("model.onnx", "onnx/model.onnx")
_VARIANT = re.compile(r"quant|int8|[bf]p?16|q4|bnb4|_O\d", re.IGNORECASE)
_MOST_LISTED = 12


def is_hub_name(name: object) -> TypeGuard[FilePath]:
    """A `Path` keeps only one of the slashes."""
    return isinstance(name, str | os.PathLike) and str(os.fspath(name)).startswith("hf:/")


def local_model(model: _Model) -> _Model | str:
    """For a hub name, the path of its model in the hub's cache, with any external data beside it."""
    if not is_hub_name(model):
        return model
    repository = Repository(model, ModelError)
    file = _model_file(repository)
    path = repository.fetch(file)
    for location in map(posixpath.normpath, _external_files(path)):
        if not location.startswith(("/", "..")):  # Reading the model refuses those.
            repository.fetch(posixpath.join(posixpath.dirname(file), location))
    return os.fspath(path)


class Repository:
    """Where the hub does not answer, its cache stands in for it. Problems are raised as `failure`."""

    def __init__(self, name: FilePath, failure: type[HalfstepError]) -> None:
        match = _NAME.fullmatch(os.fspath(name))
        if not match or ".." in os.fspath(name).split("/"):
            raise UsageError(f"{name} is not a name on the hub. Write hf://ORG/NAME[@REVISION][/FILE].")
        self._id, self._failure = match["repository"], failure
        self._revision = unquote(match["revision"] or match["last"] or "") or None
        self.name = f"hf://{self._id}" + (f"@{self._revision}" if self._revision else "")
        self.file = (match["file"] or "").strip("/")
        """The file or folder that the name gives, if any."""
        try:
            import huggingface_hub.constants
        except ImportError as error:
            raise failure(f"{self.name} needs the package huggingface_hub. {how_to_install('hub')}") from error
        self._hub = huggingface_hub
        self.outage: Exception | None = None
        """Why `files` are only those in the cache."""
        try:
            timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
            listed = huggingface_hub.HfApi().model_info(self._id, revision=self._revision, timeout=timeout).siblings
            self.files = sorted(each.rfilename for each in listed or ())
        except Exception as error:  # The errors of its HTTP library differ from release to release.
            self.outage, self.files = error, self._cached_files()

    def fetch(self, file: str) -> Path:
        if file not in self.files:
            raise self.lacks(f"no file {file}. Check the name.", file)
        try:
            with progress.step(f"Fetching {self.name}/{file}"), self._without_bars():
                cached = bool(self.outage)
                return Path(self._hub.hf_hub_download(self._id, file, revision=self._revision, local_files_only=cached))
        except Exception as error:
            raise self._explained(error, file) from error

    def lacks(self, what: str, file: str = "") -> HalfstepError:
        """Only the hub can say that a file does not exist."""
        return self._explained(self.outage, file) if self.outage else self._failure(f"{self.name} has {what}")

    def _cached_files(self) -> list[str]:
        folder = Path(self._hub.constants.HF_HUB_CACHE, f"models--{self._id.replace('/', '--')}")
        commit = self._revision or "main"
        with suppress(OSError, ValueError):
            commit = (folder / "refs" / commit).read_text().strip()
        snapshot = folder / "snapshots" / commit
        return sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file())

    @contextmanager
    def _without_bars(self) -> Iterator[None]:
        from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

        if are_progress_bars_disabled() or self._hub.constants.HF_HUB_DISABLE_PROGRESS_BARS is not None:
            yield
            return
        disable_progress_bars()
        try:
            yield
        finally:
            enable_progress_bars()

    def _explained(self, error: Exception, file: str) -> HalfstepError:
        from huggingface_hub import errors

        wanted, cause = f"{self.name}/{file}".rstrip("/"), str(error).strip().partition("\n")[0].rstrip(".")
        log_in = "log in with `hf auth login`, or set HF_TOKEN"
        match error:
            case errors.GatedRepoError():
                message = f"{self.name} is gated. Accept its terms on its page on the hub, and {log_in}."
            case errors.RepositoryNotFoundError():
                message = f"There is no repository hf://{self._id}. Check the name. If it is private, {log_in}."
            case errors.RevisionNotFoundError():
                message = f"hf://{self._id} has no revision '{self._revision}'. Give a branch, a tag or a commit."
            case errors.HFValidationError():
                message = f"{self.name} is not a name on the hub: {cause}."
            case errors.OfflineModeIsEnabled():
                message = f"{wanted} is not in the hub's cache, and HF_HUB_OFFLINE is set. Unset it, or give a file."
            case errors.HfHubHTTPError():
                status = error.response.status_code
                message = f"The hub refused {wanted} with HTTP status {status}. Check the name, or try again later."
            case OSError(filename=str()):
                message = f"Cannot keep {wanted} in the hub's cache: {cause}. Make room, or set HF_HUB_CACHE."
            case _:
                message = (
                    f"{wanted} is not in the hub's cache, and the hub cannot be reached ({cause}). "
                    "Check the network, or give a local file."
                )
        return self._failure(message)


def _model_file(repository: Repository) -> str:
    if repository.file in repository.files:
        return repository.file
    folder = f"{repository.file}/" if repository.file else ""
    models = [file for file in repository.files if file.lower().endswith(".onnx")]
    inside = [file for file in models if file.startswith(folder)]
    if plain := next((folder + name for name in _PLAIN_MODELS if folder + name in inside), None):
        return plain
    if len(inside) == 1 and not (repository.outage and _VARIANT.search(inside[0])):  # The cache may lack the plain one.
        return inside[0]
    if not models:
        raise repository.lacks("no ONNX file. Export the model to ONNX, or name a repository that holds one.")
    listed = ", ".join((inside or models)[:_MOST_LISTED]) + (", ..." if len(inside or models) > _MOST_LISTED else "")
    if not inside:
        raise repository.lacks(f"no file {repository.file}. Its ONNX files are {listed}.", repository.file)
    where = " in the hub's cache" if repository.outage else ""
    raise ModelError(
        f"{repository.name} has no model.onnx{where}, but {listed}. Name one, as in {repository.name}/{inside[0]}."
    )


def _external_files(path: Path) -> list[str]:
    try:
        with path.open("rb") as file, leaving_weights_in_files():
            model, _ = wire.read_model(file, path.stat().st_size)
    except (OSError, EOFError, DecodeError):  # Reading the model says what is wrong with it.
        return []
    return external_files(model)
