"""Where a model's external data may lie."""

import os
from collections.abc import Sequence
from pathlib import Path

from halfstep.errors import ModelError

_SHARED_STORE_MARK = ".huggingface-shared-blobs"


def data_folders(model: Path) -> list[Path]:
    """The model's folder, and those that it links into, as a Hugging Face download is all links.

    They lead to the repository's folder `blobs`, and some from there to a store that repositories share.
    """
    folders = [model.parent, model.resolve().parent]
    if model.is_symlink() and (blobs := (model.parent / model.readlink()).parent.resolve()).name == "blobs":
        store = blobs.parent.parent / "blobs"
        folders += [blobs, store] if (store / _SHARED_STORE_MARK).is_file() else []
    return folders


def locate(tensor: str, location: str, folders: Sequence[Path]) -> Path:
    """The name must stay inside a folder, and so must the file that it links to."""
    if not folders:
        raise ModelError(f"Tensor {tensor!r} is in the external data file {location!r}. Pass the model's path instead.")
    if not location or "\0" in location:
        raise ModelError(f"Tensor {tensor!r} is external, but names no valid file. Export the model again.")
    allowed = [Path(os.path.realpath(folder)) for folder in folders]
    for folder, real_folder in zip(folders[:2], allowed, strict=False):
        named, target = Path(os.path.normpath(real_folder / location)), Path(os.path.realpath(folder / location))
        if not named.is_relative_to(real_folder) or not any(target.is_relative_to(root) for root in allowed):
            raise ModelError(
                f"The external data file {location!r} lies outside the model's folder, so it is not read. "
                "Keep it beside the model, under a relative name."
            )
        if target.is_file():
            return folder / location
    raise ModelError(f"The external data file {folders[0] / location} is missing. Put it beside the model.")
