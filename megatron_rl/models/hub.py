"""Files of a Hugging Face model, from a local folder or the hub."""

from pathlib import Path

import transformers

from megatron_rl.errors import InputError, require


def hub_file(model: str, name: str, where: str) -> Path | None:
    """A file of a local folder or a hub repository; None if that has no such file."""
    if Path(model).expanduser().is_dir():
        path = Path(model).expanduser() / name
        return path if path.is_file() else None
    require(
        not model.startswith(("/", ".", "~")) and model.count("/") <= 1,
        f"{where}: the folder {model} does not exist. Give a Hugging Face folder, or a hub name like org/model.",
    )
    try:
        found = transformers.utils.cached_file(model, name, _raise_exceptions_for_missing_entries=False)
    except Exception as error:
        raise InputError(
            f"{where}: '{model}' is no folder here, and the hub did not give it ({str(error).splitlines()[0]}). "
            "Check the name, the network and your access, or give a local folder."
        ) from None
    return Path(found) if found else None
