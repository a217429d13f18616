"""Finds and reads the tokenizer: the one that was named, or else the one that came with the model."""

import json
from importlib.util import find_spec
from pathlib import Path, PurePath, PurePosixPath

from halfstep.arguments.hub import Repository, is_hub_name
from halfstep.data.tokenizer import Tokenizer
from halfstep.errors import DataError, how_to_install
from halfstep.overwrites import models_read
from halfstep.text import read_bytes

_FILE = "tokenizer.json"
_HOW_TO_SAVE = f"A fast tokenizer of transformers writes {_FILE} with save_pretrained."
_NAME_ONE = f"Give --tokenizer with the model's {_FILE}, or with hf://ORG/NAME."


def load_tokenizer(name: str | None) -> Tokenizer:
    if not find_spec("tokenizers"):
        raise DataError(f"Text data needs the package tokenizers. {how_to_install('hub')}")
    path = _of_the_models() if name is None else _named(name)
    content = read_bytes(path)  # As text it would lose U+FEFF, which some vocabularies hold.
    try:
        return Tokenizer(json.loads(content))
    except Exception as error:  # The library raises no narrower kind.
        raise DataError(f"{path} is not a tokenizer's JSON file ({error}). {_HOW_TO_SAVE}") from error


def _named(name: str) -> Path:
    if is_hub_name(name):
        repository = Repository(name, DataError)
        file = PurePosixPath(repository.file)
        wanted = str(file if file.suffix == ".json" else file / _FILE)
        if wanted not in repository.files:
            raise repository.lacks(f"no {wanted}. Name a repository that has a tokenizer.", wanted)
        return repository.fetch(wanted)
    path = Path(name)
    if not path.exists():
        raise DataError(f"The tokenizer {name} does not exist. Check the path. One on the hub is named hf://ORG/NAME.")
    if path.is_dir() and not (path / _FILE).is_file():
        raise DataError(f"The folder {name} holds no {_FILE}. {_HOW_TO_SAVE}")
    return path / _FILE if path.is_dir() else path


def _of_the_models() -> Path:
    for model in models_read():
        if not is_hub_name(model):
            if found := next(filter(Path.is_file, map(Path, _places(Path(model).absolute()))), None):
                return found
            continue
        repository = Repository(model, DataError)
        file = PurePosixPath(repository.file)
        places = [*_places(file if repository.file in repository.files else file / "model.onnx"), _FILE]
        if listed := next((place for place in places if place in repository.files), None):
            return repository.fetch(listed)
        if repository.outage:
            raise repository.lacks(_FILE, _FILE)
    looked = f", and there is no {_FILE} with {' or '.join(models_read())}" if models_read() else ""
    raise DataError(f"Text needs a tokenizer{looked}. {_NAME_ONE}")


def _places(model: PurePath) -> list[str]:
    folders = [model.parent, model.parent.parent] if model.parent.name.lower() == "onnx" else [model.parent]
    return [str(folder / _FILE) for folder in folders]
